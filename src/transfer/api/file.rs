//! Ranges of a file to device slices, in one pipeline.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::order::{Bound, Stream};
use crate::transfer::call::Call;
use crate::transfer::end::{Destination, End};
use crate::transfer::path::{Path, Timing};
use crate::transfer::plan::{Leg, Plan, Span, require_own};
use crate::transfer::queue::Queue;
use crate::transfer::shape::{Direction, Run, Shape, Tape};
use crate::transfer::staging::{self, Flow};
use crate::transfer::{dma, observe};
use crate::{Error, ErrorKind, Result};

impl Queue {
    /// Begins a list of ranges to load from `file`. Several threads read it while the GPU takes what
    /// they have read. The file's position is neither used nor moved.
    ///
    /// ```no_run
    /// # let queue = cuheap::Queue::open(0)?;
    /// let file = std::fs::File::open("model.bin")?;
    /// let (mut weights, mut biases) = (queue.zeros::<f32>(1 << 20)?, queue.zeros::<u16>(1024)?);
    /// let mut load = queue.load_file(&file);
    /// load.range(8, &mut weights).range(8 + (4 << 20), &mut biases);
    /// load.run_with_progress(|done, total| println!("{done} of {total} bytes"))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load_file<'a>(&'a self, file: &'a File) -> FileLoad<'a> {
        FileLoad {
            queue: self,
            file,
            ranges: Vec::new(),
        }
    }
}

/// The ranges of a file that [`Queue::load_file`] is to load.
#[must_use = "nothing is loaded until `run` is called"]
pub struct FileLoad<'a> {
    queue: &'a Queue,
    file: &'a File,
    ranges: Vec<(u64, Box<dyn FnOnce() -> End<'a> + 'a>)>,
}

impl<'a> FileLoad<'a> {
    /// Adds the bytes at `offset` that fill `dst`, which must be device memory.
    pub fn range<D: ?Sized + Destination>(&mut self, offset: u64, dst: &'a mut D) -> &mut Self {
        let stream = self.queue.stream();
        self.ranges
            .push((offset, Box::new(move || dst.as_end_mut(stream))));
        self
    }

    /// Loads the ranges, and waits. If the file is too short for one, none is touched.
    #[track_caller]
    pub fn run(self) -> Result<()> {
        self.run_with_progress(|_, _| ())
    }

    /// As [`run`](Self::run). `progress` is called on this thread, with the bytes that have reached
    /// the GPU and their total.
    #[track_caller]
    pub fn run_with_progress(self, mut progress: impl FnMut(u64, u64)) -> Result<()> {
        let call = Call::begin(self.queue)?;
        let (stream, gpu) = (call.stream(), call.stream().gpu());
        let metadata = self.file.metadata().map_err(staging::unreadable)?;
        let ranges = self.ranges.into_iter().map(|(offset, end)| (offset, end()));
        let ranges: Vec<_> = ranges.collect();
        let mut runs = Vec::with_capacity(ranges.len());
        for (index, (offset, end)) in ranges.iter().enumerate() {
            let Some(holder) = end.gpu(gpu) else {
                let message = format_args!("the destination of range {index} is not device memory");
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            };
            require_own(gpu, holder)?;
            // A device's length is not in its metadata; there, the read itself finds the end.
            let available = if metadata.is_file() {
                metadata.len()
            } else {
                i64::MAX as u64
            };
            if offset.saturating_add(end.size as u64) > available {
                return Err(Error::new(
                    ErrorKind::Io(io::ErrorKind::UnexpectedEof),
                    format_args!(
                        "range {index} needs {} bytes at offset {offset}, but the file has only \
                         {available}",
                        end.size
                    ),
                ));
            }
            runs.push(Run {
                src: *offset,
                dst: end.address,
                len: end.size,
            });
        }
        // In file order, so that the kernel's read-ahead works.
        runs.sort_unstable_by_key(|run| run.src);
        runs.retain(|run| run.len > 0);
        let tape = Tape::new(Shape::Runs(runs.into()));
        let mut report = |done: usize| {
            // The callback may make another context current, and the guard undoes that.
            let _bound = Bound::keep_current();
            progress(done as u64, tape.len() as u64);
        };

        call.order(ranges.iter().map(|(_, end)| end), Timing::Blocking)?;
        let (mut path, watch) = (Path::Pageable, observe::start(&call));
        // SAFETY: the destinations are borrowed exclusively, and both ways wait for their copies.
        unsafe {
            if !staging::run(stream, &tape, Flow::File(self.file), &mut report)? {
                path = Path::NoStagingMemory;
                load_unstaged(stream, &tape, self.file, &mut report)?;
            }
        }
        let leg = Leg {
            path,
            shape: tape.shape().clone(),
        };
        let (span, leases) = (Span::Link(Direction::Up), Vec::new());
        let plan = Plan {
            span,
            legs: [leg].into(),
            leases,
        };
        observe::note(&call, watch, None, &plan, None);
        Ok(())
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
            // SAFETY: by the caller's promise, and the wait outlasts the copy.
            unsafe { dma::pageable(stream, &shape, Direction::Up) }.and(stream.synchronize())?;
        }
        progress(end);
    }
    Ok(())
}
