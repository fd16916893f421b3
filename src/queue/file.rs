//! Ranges of a file to or from device memory.

use std::fmt;
use std::fs::File;
use std::sync::Arc;

use super::Batch;
use crate::Result;
use crate::copy::{
    BackgroundCopy, Destination, Direction, FileCopy, Queue, Source, Tracked, unified_among,
};
use crate::gpu::{ByteRange, Call, Fence, Fences, Inspector};
use crate::heap::Scope;

impl Queue {
    /// Begins a list of ranges to load from `file`. Several threads read it while the GPU takes what
    /// they have read. The file's position is neither used nor moved. For a load that returns at once, see
    /// [`Batch::load`].
    ///
    /// What is not in the page cache is read past it the first time, which is the quickest way from a disk,
    /// and into it the second time. A file that was opened with `O_DIRECT` is always read past it, at any
    /// offset.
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
    /// the GPU sends more. The file's position is neither used nor moved. For a save that returns at once,
    /// see [`Batch::save`].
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

impl<'a> Batch<'a> {
    /// Adds a load of the bytes at `offset` of `file` that fill `dst`, which must be a `Device` box or a
    /// view of one.
    ///
    /// Another thread reads the file, as [`Queue::load_file`] does, and the errors of that come from the
    /// [`Transfer`](crate::Transfer). A stream cannot wait for a disk, so a call that uses `dst` before the
    /// load has ended waits for it. If the load fails, so does that call, until `dst` is loaded again.
    /// Work that reaches `dst` by a bare address is not held back, so await the `Transfer` before that.
    /// Once the box's address has been given out, to cudarc too, the load follows the queue's earlier work.
    ///
    /// ```no_run
    /// # async fn run(queue: &cuheap::Queue) -> Result<(), Box<dyn std::error::Error>> {
    /// let file = std::sync::Arc::new(std::fs::File::open("model.bin")?);
    /// let mut weights = cuheap::Device::<[f32]>::unwritten(queue, 1 << 20)?;
    /// let mut batch = queue.batch();
    /// batch.load(&file, 8, &mut weights);
    /// batch.submit()?.await?;
    /// # Ok(()) }
    /// ```
    ///
    /// A file may hold any bytes, so it cannot fill `bool`s:
    ///
    /// ```compile_fail,E0277
    /// # use {std::{fs::File, sync::Arc}, cuheap::{Device, Queue}};
    /// # fn load(queue: &Queue, file: &Arc<File>, mask: &mut Device<[bool]>) {
    /// queue.batch().load(file, 0, mask);
    /// # }
    /// ```
    pub fn load<D>(&mut self, file: &'a Arc<File>, offset: u64, dst: D) -> &mut Self
    where
        D: Tracked + Destination<Elem: bytemuck::Pod> + Send + 'a,
    {
        let end = Box::new(Erased(dst, D::byte_range_mut));
        self.files.0.push((file, Direction::Up, offset, end));
        self
    }

    /// Adds a save of `src`, which must be a `Device` box or a view of one, to `offset` of `file`.
    ///
    /// Another thread writes the file, as [`Queue::save_file`] does, and the errors of that come from the
    /// [`Transfer`](crate::Transfer). A call that writes `src` before the save has ended waits for it, and
    /// so does the process's exit. It follows the queue's earlier work where a load would.
    pub fn save<S>(&mut self, file: &'a Arc<File>, offset: u64, src: S) -> &mut Self
    where
        S: Tracked + Send + 'a,
    {
        let end = Box::new(Erased(src, |src, inspector| S::byte_range(src, inspector)));
        self.files.0.push((file, Direction::Down, offset, end));
        self
    }
}

/// The ranges of files in a [`Batch`].
#[derive(Default)]
pub(super) struct BatchedRanges<'a>(Vec<BatchedRange<'a>>);

/// The number is its offset in the file.
type BatchedRange<'a> = (&'a Arc<File>, Direction, u64, Box<dyn DeviceEnd + 'a>);

/// An end that a batch owns, with its type erased.
trait DeviceEnd: Send {
    fn range(&mut self, inspector: &'static Inspector) -> ByteRange<'_>;
}

struct Erased<T>(
    T,
    for<'t> fn(&'t mut T, &'static Inspector) -> ByteRange<'t>,
);

impl<T: Send> DeviceEnd for Erased<T> {
    fn range(&mut self, inspector: &'static Inspector) -> ByteRange<'_> {
        self.1(&mut self.0, inspector)
    }
}

impl BatchedRanges<'_> {
    /// Checks the ends. What it gives starts the copies, and joins them to the fence of the batch's others.
    pub(super) fn prepare<'s>(
        &'s mut self,
        queue: &'s Queue,
        call: &'s Call,
    ) -> Result<impl FnOnce(Option<Fence>) -> Option<Fence> + 's> {
        let mut copies = Vec::<BackgroundCopy>::new();
        for (index, (file, direction, offset, end)) in self.0.iter_mut().enumerate() {
            // Joining any earlier copy would take the range ahead of those in between.
            let is_same = |copy: &BackgroundCopy| {
                Arc::ptr_eq(copy.file, file) && copy.direction == *direction
            };
            if !copies.last().is_some_and(is_same) {
                copies.push(BackgroundCopy::new(file, *direction));
            }
            let copy = copies.last_mut().expect("there is one by now");
            (copy.add(queue, *offset, end.range(queue.inspector()?)))
                .map_err(|error| error.context(format_args!("file range {index}")))?;
        }
        let so_far = (!copies.is_empty())
            .then(|| call.stream().fence())
            .transpose()?;
        Ok(move |others: Option<Fence>| {
            let Some(so_far) = so_far else {
                return others;
            };
            let mut started = Fences::default();
            (copies.into_iter()).for_each(|copy| started.insert(&copy.start(queue, call, &so_far)));
            Some(others.unwrap_or_else(Fence::passed).and(started))
        })
    }
}
