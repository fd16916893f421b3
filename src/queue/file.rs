//! Ranges of a file to device slices, in one pipeline.

use std::fmt;
use std::fs::File;

use crate::Result;
use crate::copy::{Destination, Queue, unified_among};
use crate::gpu::{ByteRange, Inspector};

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
    ranges: Vec<(u64, Target<'a>)>,
}

type Target<'a> = Box<dyn FnOnce(&'static Inspector) -> ByteRange<'a> + 'a>;

impl<'a> FileLoad<'a> {
    /// Adds the bytes at `offset` that fill `dst`, which must be device memory or `Unified`.
    pub fn range<D: ?Sized + Destination>(&mut self, offset: u64, dst: &'a mut D) -> &mut Self {
        self.ranges.push((
            offset,
            Box::new(move |inspector| dst.byte_range_mut(inspector)),
        ));
        self
    }

    /// Loads the ranges, and waits.
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io) if the file cannot be read; if it is too short for a range, none
    /// is touched. [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a destination is not on
    /// the queue's GPU.
    #[track_caller]
    pub fn run(self) -> Result<()> {
        self.run_with_progress(|_, _| ())
    }

    /// As [`run`](Self::run). `progress` is called on this thread, with the bytes that have reached
    /// the GPU and their total.
    ///
    /// # Errors
    /// Those of [`run`](Self::run).
    #[track_caller]
    pub fn run_with_progress(self, mut progress: impl FnMut(u64, u64)) -> Result<()> {
        let (call, inspector) = (self.queue.call()?, self.queue.inspector()?);
        let ranges = (self.ranges.into_iter()).map(|(offset, range)| (offset, range(inspector)));
        let (offsets, ranges): (Vec<_>, Vec<_>) = ranges.unzip();
        let mut load = |ranges: &[ByteRange]| {
            (self.queue).load_ranges(&call, self.file, (&offsets, ranges), &mut progress)
        };
        match unified_among(&ranges) {
            Some(unified) => unified.overwrite(self.queue, &call, &ranges, &mut load),
            None => load(&ranges),
        }
    }
}

impl fmt::Debug for FileLoad<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "FileLoad({} ranges of {:?})",
            self.ranges.len(),
            self.file
        )
    }
}
