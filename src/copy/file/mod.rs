//! Ranges of a file to or from device memory, in one pipeline.

mod background;
mod saves;

pub(crate) use background::BackgroundCopy;

use std::fs::File;
use std::io;
use std::ops::Range;

use super::dma;
use super::plan::require_own;
use super::queue::Queue;
use super::shape::{Direction, Run, Seams, Shape, Tape};
use super::staging::{self, Flow, Reader, Sink};
use crate::counters::TRANSFERS;
use crate::gpu::{Bound, ByteRange, Call, Ending, Gpu, Note, Stream, Work};
use crate::profile::Activity;
use crate::{Error, ErrorKind, Path, Result};

/// A copy between a file and device memory.
pub(crate) struct FileCopy<'a> {
    pub(crate) file: &'a File,
    pub(crate) direction: Direction,
    /// Where each range lies in the file.
    pub(crate) offsets: &'a [u64],
    /// It gets the bytes that have arrived, and their total.
    pub(crate) progress: &'a mut dyn FnMut(u64, u64),
}

impl FileCopy<'_> {
    /// Copies `ranges`, and waits.
    pub(crate) fn run(&mut self, queue: &Queue, call: &Call, ranges: &[ByteRange]) -> Result<()> {
        queue.off_stream().wait_before_file_copy();
        self.copy(call, ranges).map(|path| queue.note_path(path))
    }

    /// The same on any stream. It tells which path that took.
    fn copy(&mut self, call: &Call, ranges: &[ByteRange]) -> Result<Path> {
        let runs = self.runs(call.stream().gpu(), ranges)?;
        let sink = (self.direction == Direction::Down)
            .then(|| Sink::new(self.file, &written_ranges(&runs)?).map_err(staging::unwritable))
            .transpose()?;
        let seams = Seams::of(call.stream().gpu(), ranges);
        let tape = Tape::across(Shape::Runs(runs.into()), seams);
        let reader;
        let (flow, activity) = match &sink {
            Some(sink) => (Flow::Save(sink), Activity::Download),
            None => {
                reader = Reader::new(self.file, &tape);
                (Flow::Load(&reader), Activity::Upload)
            }
        };
        let mut report = |done: usize| {
            // The callback may make another context current, and the guard undoes that.
            let _bound = Bound::keep_current();
            (self.progress)(done as u64, tape.len() as u64);
        };
        let mut path = Path::Pageable;
        let copy = |stream: &Stream| {
            // SAFETY: the ranges are borrowed for this direction, and both ways wait for their copies.
            unsafe {
                if !staging::drive(stream, &tape, flow, &mut report)? {
                    path = Path::NoStagingMemory;
                    // A direct read into private memory can be lost if the program forks meanwhile.
                    let as_opened = Reader::as_opened(self.file);
                    let flow = sink.as_ref().map_or(Flow::Load(&as_opened), Flow::Save);
                    copy_unstaged(stream, &tape, flow, &mut report)?;
                }
            }
            TRANSFERS.record(path.route(), tape.len());
            let note = Some(Note {
                path: Some(path),
                ..Note::new(activity, tape.len())
            });
            let ending = Ending::Ended;
            Ok(Work { ending, note })
        };
        call.submit(ranges, copy).map(|_| path)
    }

    /// The runs of `ranges`, with offsets for host addresses. They are in the file's order, so that the
    /// kernel's read-ahead works.
    fn runs(&self, gpu: &'static Gpu, ranges: &[ByteRange]) -> Result<Vec<Run>> {
        let metadata = self.file.metadata()?;
        // A device's length is not in its metadata; there, the read itself finds the end.
        let (available, kind, holds) = match self.direction {
            Direction::Up if metadata.is_file() => {
                (metadata.len(), io::ErrorKind::UnexpectedEof, "the file has")
            }
            _ => (
                i64::MAX as u64,
                io::ErrorKind::FileTooLarge,
                "a file can have",
            ),
        };
        let mut runs = Vec::with_capacity(ranges.len());
        for (index, (&offset, range)) in self.offsets.iter().zip(ranges).enumerate() {
            let Some(holder) = range.gpu(gpu) else {
                let message = format!("range {index} is not device memory");
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            };
            require_own(gpu, holder)?;
            let (src, dst, len) = (range.address, range.address, range.size);
            if offset.saturating_add(len as u64) > available {
                return Err(Error::new(
                    ErrorKind::Io(kind),
                    format_args!(
                        "range {index} needs {len} bytes at offset {offset}, but {holds} only \
                         {available}"
                    ),
                ));
            }
            runs.extend((len > 0).then(|| Run { src, dst, len }.with_host(self.direction, offset)));
        }
        runs.sort_unstable_by_key(|run| run.host(self.direction));
        Ok(runs)
    }
}

/// The parts of the file that `runs` write, with neighbours joined. They must not overlap.
fn written_ranges(runs: &[Run]) -> Result<Vec<Range<u64>>> {
    let mut ranges = Vec::<Range<u64>>::new();
    for &Run { dst, len, .. } in runs {
        match ranges.last_mut() {
            Some(last) if last.end > dst => {
                let message = format!("two ranges write byte {dst} of the file");
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            }
            Some(last) if last.end == dst => last.end += len as u64,
            _ => ranges.push(dst..dst + len as u64),
        }
    }
    Ok(ranges)
}

/// # Safety
/// The tape's device memory is borrowed for the direction of `flow`.
unsafe fn copy_unstaged(
    stream: &Stream,
    tape: &Tape,
    flow: Flow,
    progress: &mut dyn FnMut(usize),
) -> Result<()> {
    let (mut buffer, direction) = (vec![0; tape.len().min(4 << 20)], flow.direction());
    for start in (0..tape.len()).step_by(buffer.len()) {
        let end = tape.len().min(start + buffer.len());
        let mut runs = Vec::new();
        tape.for_each_run(start..end, |_, run| runs.push(run));
        for run in runs {
            let bytes = &mut buffer[..run.len];
            if direction == Direction::Up {
                flow.transfer(bytes, run.src)?;
            }
            let shape = run.with_host(direction, bytes.as_mut_ptr() as u64).into();
            // SAFETY: the caller has borrowed the device's side, and the wait outlasts the copy.
            unsafe { dma::pageable(stream, &shape, direction) }.and(stream.synchronize())?;
            if direction == Direction::Down {
                flow.transfer(bytes, run.dst)?;
            }
        }
        progress(end);
    }
    Ok(())
}
