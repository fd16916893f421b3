//! Ranges of a file to or from device memory.

use std::fmt;
use std::fs::File;

use crate::Result;
use crate::copy::{Destination, Direction, FileCopy, Queue, Source, unified_among};
use crate::gpu::{ByteRange, Inspector};
use crate::heap::Scope;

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
        FileLoad(FileRanges::new(self, file))
    }

    /// Begins a list of ranges to save to `file`, which grows as needed. Several threads write it while
    /// the GPU sends more. The file's position is neither used nor moved.
    ///
    /// ```no_run
    /// # let queue = cuheap::Queue::open(0)?;
    /// let file = std::fs::File::create("model.bin")?;
    /// let (weights, biases) = (queue.zeros::<f32>(1 << 20)?, queue.zeros::<u16>(1024)?);
    /// let mut save = queue.save_file(&file);
    /// save.range(8, &weights).range(8 + (4 << 20), &biases);
    /// save.run()?;
    /// file.sync_data()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save_file<'a>(&'a self, file: &'a File) -> FileSave<'a> {
        FileSave(FileRanges::new(self, file))
    }
}

/// The ranges of a file that [`Queue::load_file`] is to load.
#[derive(Debug)]
#[must_use = "nothing is loaded until `run` is called"]
pub struct FileLoad<'a>(FileRanges<'a>);

impl<'a> FileLoad<'a> {
    /// Adds the bytes at `offset` that fill `dst`, which must be device memory or `Unified`.
    pub fn range<D>(&mut self, offset: u64, dst: &'a mut D) -> &mut Self
    where
        D: ?Sized + Destination<Elem: bytemuck::Pod>,
    {
        self.0
            .push(offset, |inspector| dst.byte_range_mut(inspector));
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
        self.0.run(Direction::Up, &mut progress)
    }
}

/// The ranges of a file that [`Queue::save_file`] is to write.
#[derive(Debug)]
#[must_use = "nothing is saved until `run` is called"]
pub struct FileSave<'a>(FileRanges<'a>);

impl<'a> FileSave<'a> {
    /// Adds `src`, which must be device memory or `Unified`, to be written at `offset`.
    pub fn range<S: ?Sized + Source>(&mut self, offset: u64, src: &'a S) -> &mut Self {
        self.0.push(offset, |inspector| src.byte_range(inspector));
        self
    }

    /// Writes the ranges, and waits. As after any write, the bytes are sure to be on the disk only once
    /// [`File::sync_data`] has returned.
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io) if the file cannot be written or is open for appending. Where the
    /// file system can reserve space, a full disk is found before any byte changes.
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if two ranges overlap in the file, or a
    /// source is not on the queue's GPU.
    #[track_caller]
    pub fn run(self) -> Result<()> {
        self.run_with_progress(|_, _| ())
    }

    /// As [`run`](Self::run). `progress` is called on this thread, with the bytes that have been
    /// written and their total.
    ///
    /// # Errors
    /// Those of [`run`](Self::run).
    #[track_caller]
    pub fn run_with_progress(self, mut progress: impl FnMut(u64, u64)) -> Result<()> {
        self.0.run(Direction::Down, &mut progress)
    }
}

struct FileRanges<'a> {
    queue: &'a Queue,
    file: &'a File,
    offsets: Vec<u64>,
    ends: Vec<End<'a>>,
}

type End<'a> = Box<dyn FnOnce(&'static Inspector) -> ByteRange<'a> + 'a>;

impl<'a> FileRanges<'a> {
    fn new(queue: &'a Queue, file: &'a File) -> Self {
        let (offsets, ends) = Default::default();
        Self {
            queue,
            file,
            offsets,
            ends,
        }
    }

    fn push(&mut self, offset: u64, end: impl FnOnce(&'static Inspector) -> ByteRange<'a> + 'a) {
        self.offsets.push(offset);
        self.ends.push(Box::new(end));
    }

    #[track_caller]
    fn run(self, direction: Direction, progress: &mut dyn FnMut(u64, u64)) -> Result<()> {
        let (queue, file, offsets) = (self.queue, self.file, &self.offsets);
        let as_before = Scope::saved();
        let progress = &mut |done, total| {
            let _programs = as_before();
            progress(done, total);
        };
        let (call, inspector) = (queue.call()?, queue.inspector()?);
        let ranges: Vec<_> = self.ends.into_iter().map(|end| end(inspector)).collect();
        let mut copy = FileCopy {
            file,
            direction,
            offsets,
            progress,
        };
        let mut run = |ranges: &[ByteRange]| copy.run(queue, &call, ranges);
        match unified_among(&ranges) {
            Some(unified) => unified.on_gpu(queue, &call, &ranges, &mut run),
            None => run(&ranges),
        }
    }
}

impl fmt::Debug for FileRanges<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ranges of {:?}", self.ends.len(), self.file)
    }
}
