//! File copies that another thread carries out.
//!
//! Stream callbacks share one thread, so none may wait for a disk, and a stream can wait for nothing else
//! on the host. A job therefore stays off its queue's stream. Its ranges remember it by a fence on the
//! host, which only those of a box can do.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, Mutex};

use super::FileCopy;
use super::saves::Progress;
use crate::base::lock;
use crate::copy::plan::require_own;
use crate::copy::queue::Queue;
use crate::copy::shape::Direction;
use crate::copy::staging;
use crate::gpu::{Access, ByteRange, Call, Fence, Fences, Stream, Tracker, Uses, watcher};
use crate::heap::Scope;
use crate::profile::Cause;
use crate::{Error, ErrorKind, Path, Result, driver};

/// The jobs that have yet to begin, by the address of their queue's stream. Each entry has a thread, which
/// runs them in order. So a queue takes one thread and one lane, and holds up no other queue.
static WAITING: Mutex<BTreeMap<usize, VecDeque<Job>>> = Mutex::new(BTreeMap::new());

/// Ranges that are to be copied to or from one file, in the background.
pub(crate) struct BackgroundCopy<'a> {
    pub(crate) file: &'a Arc<File>,
    pub(crate) direction: Direction,
    /// Each with its offset in the file, and its box's uses.
    ranges: Vec<(u64, ByteRange<'a>, &'a Uses)>,
}

impl<'a> BackgroundCopy<'a> {
    pub(crate) fn new(file: &'a Arc<File>, direction: Direction) -> Self {
        Self {
            file,
            direction,
            ranges: Vec::new(),
        }
    }

    /// Adds `range`, unless it cannot remember a job of `queue`.
    pub(crate) fn add(&mut self, queue: &Queue, offset: u64, range: ByteRange<'a>) -> Result<()> {
        let Tracker::DeviceBox(uses, home) = range.tracker else {
            let message = "a batch copies a file only to or from a `Device` box or a view of one; pass \
                           through such a box, or use `load_file` or `save_file`, which wait";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        };
        require_own(queue.home().gpu(), home.gpu())?;
        self.ranges.push((offset, range, uses));
        Ok(())
    }

    /// Starts the copy behind the work that conflicts with it, and gives its fence. It waits for nothing.
    /// `so_far` is behind the work on the queue's stream.
    pub(crate) fn start(self, queue: &Queue, call: &Call, so_far: &Fence) -> Fence {
        // Work that was given a bare address has left no trace but its place on the stream.
        let is_exposed = self.ranges.iter().any(|(.., uses)| uses.is_exposed());
        let mut job = Job {
            home: queue.home().clone(),
            site: call.site(),
            file: self.file.clone(),
            direction: self.direction,
            offsets: self.ranges.iter().map(|&(offset, ..)| offset).collect(),
            addresses: self.ranges.iter().map(|it| it.1.bytes()).collect(),
            earlier: Vec::new(),
            on_stream: is_exposed.then(|| so_far.clone()),
            other_files: Fences::default(),
            progress: Progress::new(self.direction == Direction::Down),
            ended: Fence::on_host(),
            let_go: Fence::on_host(),
        };
        for (_, range, uses) in &self.ranges {
            // Asking also gives cudarc's earlier work its fences, which is for the program's threads to do.
            if uses.is_free(range.bytes(), range.access) != Ok(true) {
                (job.earlier).push((uses.of_part(range.bytes()), range.bytes(), range.access));
            }
        }
        for (_, range, uses) in &self.ranges {
            // A failed load leaves wrong bytes, so their later uses fail too. A failed save harms none.
            let fence = match range.access {
                Access::Write => &job.ended,
                Access::Read => &job.let_go,
            };
            uses.add(range.bytes(), range.access, fence);
        }
        let ended = job.ended.clone();
        queue.note_path(Path::Pageable);
        (queue.off_stream())
            .start_file_copy(&ended, |other_files| Job { other_files, ..job }.enqueue());
        ended
    }
}

struct Job {
    home: Arc<Stream>,
    site: &'static Location<'static>,
    file: Arc<File>,
    direction: Direction,
    offsets: Vec<u64>,
    addresses: Vec<Range<u64>>,
    /// The uses that some of the ranges had before this one.
    earlier: Vec<(Uses, Range<u64>, Access)>,
    on_stream: Option<Fence>,
    /// The copies that may be using the same file.
    other_files: Fences,
    progress: Progress,
    /// Opened with the outcome.
    ended: Fence,
    /// Opened at the same time, and never with an error.
    let_go: Fence,
}

impl Job {
    fn enqueue(self) {
        let (key, mut waiting) = (Arc::as_ptr(&self.home).addr(), lock(&WAITING));
        let has_thread = waiting.contains_key(&key);
        waiting.entry(key).or_default().push_back(self);
        drop(waiting);
        let next = move || {
            let mut waiting = lock(&WAITING);
            let job = waiting.get_mut(&key)?.pop_front();
            job.or_else(|| waiting.remove(&key).and(None))
        };
        if !has_thread {
            watcher::in_background(move || {
                let _own = Scope::for_own_state();
                std::iter::from_fn(next).for_each(Self::run);
            });
        }
    }

    fn run(self) {
        let _permit = driver::permit();
        let outcome = self.wait_for_earlier().and_then(|()| self.copy());
        // Closing a file releases the process's locks on it, so that must not come after a wait for this.
        // Nor may the driver calls of the other drops, once the program has gone on to exit.
        drop((self.file, self.home, self.earlier));
        drop((self.on_stream, self.other_files));
        self.let_go.open(Ok(()));
        self.ended.open(outcome);
    }

    /// The ranges remember only this job, so it outlasts all their earlier work even after an error.
    fn wait_for_earlier(&self) -> Result<()> {
        let wait = |(uses, bytes, access): &(Uses, Range<u64>, Access)| {
            match (uses.wait(bytes.clone(), *access), access) {
                // A load replaces what a failed one has left.
                (Err(error), Access::Write) if matches!(error.kind(), ErrorKind::Io(_)) => Ok(()),
                (outcome, _) => outcome,
            }
        };
        // Their failures are for their own handles to report.
        let _ = self.other_files.wait();
        let on_stream = self.on_stream.as_ref().map_or(Ok(()), Fence::wait);
        self.earlier.iter().map(wait).fold(on_stream, Result::and)
    }

    fn copy(&self) -> Result<()> {
        let gpu = self.home.gpu();
        let stream = gpu.bind().and_then(|_bound| Stream::create(gpu))?;
        let call = Call::begin(&stream)?.on_behalf_of(self.site, Cause::Explicit);
        // The boxes keep this memory, and all other work off it, until the job's fences are opened.
        let range = |bytes: &Range<u64>| {
            let size = (bytes.end - bytes.start) as usize;
            ByteRange::new::<u8>(bytes.start, size, Tracker::Raw(gpu))
        };
        let mut copy = FileCopy {
            file: &self.file,
            direction: self.direction,
            offsets: &self.offsets,
            progress: &mut |_, _| self.progress.note_step(),
        };
        let ranges: Vec<_> = self.addresses.iter().map(range).collect();
        let _lane = staging::wait_for_extra_lane();
        copy.copy(&call, &ranges).map(drop)
    }
}
