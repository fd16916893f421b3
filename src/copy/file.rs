//! Ranges of a file to device memory, in one pipeline.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::dma;
use super::plan::require_own;
use super::queue::Queue;
use super::shape::{Direction, Run, Shape, Tape};
use super::staging::{self, Flow};
use crate::counters::TRANSFERS;
use crate::gpu::{Bound, ByteRange, Call, Ending, Stream, Work};
use crate::profile::Activity;
use crate::{Error, ErrorKind, Path, Result};

impl Queue {
    /// Fills each of `ranges` from its place in `offsets`, and waits. `progress` gets the bytes that
    /// have arrived and their total.
    pub(crate) fn load_ranges(
        &self,
        call: &Call,
        file: &File,
        (offsets, ranges): (&[u64], &[ByteRange]),
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        let gpu = call.stream().gpu();
        let metadata = file.metadata().map_err(staging::unreadable)?;
        // A device's length is not in its metadata; there, the read itself finds the end.
        let available = match metadata.is_file() {
            true => metadata.len(),
            false => i64::MAX as u64,
        };
        let mut runs = Vec::with_capacity(ranges.len());
        for (index, (&offset, range)) in offsets.iter().zip(ranges).enumerate() {
            let Some(holder) = range.gpu(gpu) else {
                let message = format_args!("the destination of range {index} is not device memory");
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            };
            require_own(gpu, holder)?;
            let (src, dst, len) = (offset, range.address, range.size);
            if offset.saturating_add(len as u64) > available {
                return Err(Error::new(
                    ErrorKind::Io(io::ErrorKind::UnexpectedEof),
                    format_args!(
                        "range {index} needs {len} bytes at offset {offset}, but the file has only \
                         {available}"
                    ),
                ));
            }
            runs.extend((len > 0).then_some(Run { src, dst, len }));
        }
        // In file order, so that the kernel's read-ahead works.
        runs.sort_unstable_by_key(|run| run.src);
        let tape = Tape::new(Shape::Runs(runs.into()));
        let mut report = |done: usize| {
            // The callback may make another context current, and the guard undoes that.
            let _bound = Bound::keep_current();
            progress(done as u64, tape.len() as u64);
        };
        let load = |stream: &Stream| {
            let mut path = Path::Pageable;
            // SAFETY: the destinations are borrowed exclusively, and both ways wait for their copies.
            unsafe {
                if !staging::drive(stream, &tape, Flow::File(file), &mut report)? {
                    path = Path::NoStagingMemory;
                    load_unstaged(stream, &tape, file, &mut report)?;
                }
            }
            TRANSFERS.record(path.route(), tape.len());
            let note = self.note_copy(Activity::Upload, path, tape.len());
            let ending = Ending::Ended;
            Ok(Work { ending, note })
        };
        call.submit(ranges, load).map(drop)
    }
}

/// # Safety
/// The tape's destinations are device memory that is borrowed exclusively.
unsafe fn load_unstaged(
    stream: &Stream,
    tape: &Tape,
    file: &File,
    progress: &mut dyn FnMut(usize),
) -> Result<()> {
    let mut buffer = vec![0; tape.len().min(4 << 20)];
    for start in (0..tape.len()).step_by(buffer.len()) {
        let end = tape.len().min(start + buffer.len());
        let mut runs = Vec::new();
        tape.for_each_run(start..end, |_, run| runs.push(run));
        for run in runs {
            let bytes = &mut buffer[..run.len];
            file.read_exact_at(bytes, run.src)
                .map_err(staging::unreadable)?;
            let shape = Shape::single(bytes.as_ptr() as u64, run.dst, run.len);
            // SAFETY: the caller has borrowed the destination, and the wait outlasts the copy.
            unsafe { dma::pageable(stream, &shape, Direction::Up) }.and(stream.synchronize())?;
        }
        progress(end);
    }
    Ok(())
}
