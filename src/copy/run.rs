//! Carries out a copy's plan.

use std::ptr;

use super::dma::{self, Scratch};
use super::plan::{Leg, Plan, Sides};
use super::queue::Queue;
use super::ranges::Ranges;
use super::shape::{Direction, Shape, Tape};
use super::snapshot::Snapshot;
use super::staging;
use super::strategy::{SMALLEST_BLOCK, Strategy, Timing, WORTH_SHARING};
use crate::counters::TRANSFERS;
use crate::gpu::watcher::{self, Retired};
use crate::gpu::{ByteRange, Call, Clock, Ending, Epilogue, Fence, Note, Stream, Work};
use crate::profile::Activity;
use crate::{Error, ErrorKind, Kind, Path, Result, Route, driver};

/// Smaller managed ranges are not worth a prefetch, which rounds out to their neighbours' pages.
const SMALLEST_PREFETCH: usize = 64 << 10;

impl Queue {
    /// Copies all of `src` to `dst`, which must be as long, as [`Timing::Blocking`] says.
    #[inline]
    pub(crate) fn copy_whole(&self, call: &Call, src: ByteRange, dst: ByteRange) -> Result<()> {
        // SAFETY: the shape is the two ends themselves.
        unsafe { self.copy_shape(call, [src, dst], Shape::whole(&src, &dst), Timing::Blocking) }
            .map(drop)
    }

    /// Copies `shape` from the first of `ends` to the second. A queued copy gives its fence, unless
    /// it has ended. After an error, nothing is still running.
    ///
    /// # Safety
    /// The runs of `shape` lie in memory that is borrowed as the ends say, and within the ends unless
    /// they are borrowed host memory. For a queued copy, that stays borrowed until the fence has ended.
    #[inline]
    pub(crate) unsafe fn copy_shape(
        &self,
        call: &Call,
        ends: [ByteRange; 2],
        shape: Shape,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        // SAFETY: both ways copy just the shape, whose memory the caller keeps.
        unsafe {
            match super::unified_among(&ends) {
                Some(unified) => unified.copy(self, call, ends, shape, timing),
                None => self.copy_between(call, Ranges::new(&ends, 1), shape, timing),
            }
        }
    }

    /// As [`copy_shape`](Self::copy_shape), between any number of ranges that have addresses.
    ///
    /// # Safety
    /// As for `copy_shape`.
    #[inline]
    pub(super) unsafe fn copy_between(
        &self,
        call: &Call,
        ends: Ranges,
        shape: Shape,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        if let Shape::Runs(runs) = &shape
            && (runs.len() > 1 || shape.size() >= SMALLEST_BLOCK)
            && let Sides::Link(direction) = ends.sides(call)?
            && ptr::eq(call.stream(), &**self.home())
        {
            // SAFETY: the runs are the shape, whose memory the caller keeps.
            return unsafe { self.copy_packed(call, ends, runs, direction, timing) };
        }
        // SAFETY: the caller keeps the shape's memory.
        unsafe { self.copy_unpacked(call, ends, shape, timing) }
    }

    /// As [`copy_between`](Self::copy_between), in one submission.
    ///
    /// # Safety
    /// As for [`copy_shape`](Self::copy_shape).
    pub(super) unsafe fn copy_unpacked(
        &self,
        call: &Call,
        ends: Ranges,
        shape: Shape,
        mut timing: Timing,
    ) -> Result<Option<Fence>> {
        let (gpu, sides, mut ranges) = (call.stream().gpu(), ends.sides(call)?, ends.all);
        if let Sides::Hosts = sides {
            // Queueing a small copy would take longer than doing it.
            if timing == Timing::Queued
                && shape.size() < WORTH_SHARING
                && !ranges.iter().any(ByteRange::may_be_in_use)
                && call.stream().is_idle()?
            {
                timing = Timing::Blocking;
            }
            // The CPU then copies outside the stream's order, so the stream need not wait.
            if timing == Timing::Blocking {
                ranges.iter().try_for_each(ByteRange::wait)?;
                ranges = &[];
            }
        }
        let mut copy = Copying::new(self, sides, timing, ends);
        let mut leases = Vec::new();
        let fence = call.submit(ranges, |stream| {
            // A lease holds up `fork`, so the plan is made only once the waits are queued.
            let is_busy = || self.home().is_busy();
            let mut plan = Plan::new(gpu, sides, shape, (timing, copy.is_borrowed()), is_busy);
            leases = std::mem::take(&mut plan.leases);
            let mut ending = Ending::Ended;
            for leg in &mut plan.legs {
                // SAFETY: the caller vouches for the shape. Memory that the ends' trackers do not
                // keep is kept by the ending, by `copy` until the fence, or by the caller.
                ending = ending.max(unsafe { copy.run(stream, leg) }?);
            }
            if ending == Ending::Tracked
                && (timing == Timing::Queued || copy.scratch.size() > 0 || !leases.is_empty())
            {
                ending = Ending::Fenced;
            }
            let note = copy.note(&plan);
            Ok(Work { ending, note })
        })?;
        if let Some(fence) = fence.as_ref().filter(|_| !leases.is_empty()) {
            // Not a release, which a failure would leak: every later fork would wait for it.
            watcher::after(fence, move || drop(leases));
        }
        // SAFETY: the submission has succeeded, and the caller keeps borrowed memory.
        Ok(unsafe { copy.finish(fence) })
    }

    /// The path that a blocking copy of all of `src` to `dst` would take on an idle stream.
    pub(crate) fn path_between(&self, src: ByteRange, dst: ByteRange) -> Result<Path> {
        Ok(self.plan_whole(src, dst, Timing::Blocking)?.path())
    }

    /// Puts one DMA on the stream, whose context must be current, outside the ordering core.
    ///
    /// # Safety
    /// Whenever it runs, both ends are alive, and nothing else conflicts with it.
    pub(crate) unsafe fn enqueue_bare(&self, src: ByteRange, dst: ByteRange) -> Result<()> {
        let plan = self.plan_whole(src, dst, Timing::Queued)?;
        let path = plan.path();
        let is_bare = matches!(path.route(), Route::Direct | Route::DeviceToDevice);
        // A twin-mapped heap block stops being one at a fork, which a graph would not know.
        if !plan.legs.is_empty() && (!is_bare || path == Path::TwinMapped) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "a bare copy needs pinned or device memory at both ends, but {}; \
                     use a `Pinned` box",
                    path.reason()
                ),
            ));
        }
        // SAFETY: the legs cover the two ends, which the caller keeps.
        (plan.legs.iter())
            .try_for_each(|leg| unsafe { dma::by_copy_engine(self.home(), &leg.shape) })
    }

    fn plan_whole(&self, src: ByteRange, dst: ByteRange, timing: Timing) -> Result<Plan> {
        let (gpu, shape) = (self.home().gpu(), Shape::whole(&src, &dst));
        let sides = Sides::of(gpu, &src, &dst)?;
        Ok(Plan::new(gpu, sides, shape, (timing, true), || false))
    }

    /// Counts a copy, and describes it for the profile.
    pub(super) fn note_copy(&self, activity: Activity, path: Path, bytes: usize) -> Option<Note> {
        self.note_path(path);
        (path != Path::Empty).then(|| Note {
            path: Some(path),
            ..Note::new(activity, bytes)
        })
    }
}

/// One copy, while its legs are being queued.
struct Copying<'a> {
    queue: &'a Queue,
    sides: Sides,
    timing: Timing,
    ends: Ranges<'a>,
    /// The host's side of a copy across the link. Only a lone range may be borrowed.
    hosts: &'a [ByteRange<'a>],
    has_lane: bool,
    scratch: Scratch,
    /// Empties a download's slot.
    epilogue: Option<Epilogue>,
    snapshot: Option<Snapshot>,
}

impl<'a> Copying<'a> {
    #[inline]
    fn new(queue: &'a Queue, sides: Sides, timing: Timing, ends: Ranges<'a>) -> Self {
        Self {
            queue,
            sides,
            timing,
            ends,
            hosts: match sides {
                Sides::Link(direction) => ends.on_host(direction),
                _ => ends.sources(),
            },
            has_lane: false,
            scratch: Scratch::default(),
            epilogue: None,
            snapshot: None,
        }
    }

    #[inline]
    fn is_borrowed(&self) -> bool {
        self.hosts[0].is_borrowed()
    }

    /// Queues `leg`, or carries it out, and tells how the submission must end for it.
    ///
    /// # Safety
    /// The leg's memory stays valid, and `self` alive, until the stream has passed this point.
    unsafe fn run(&mut self, stream: &Stream, leg: &mut Leg) -> Result<Ending> {
        let shape = &leg.shape;
        match self.sides {
            Sides::Link(direction) => {
                // SAFETY: the caller keeps the leg's memory and the scratch until the stream has passed.
                return unsafe { self.cross_link(stream, leg, direction) };
            }
            Sides::Hosts if leg.strategy == Strategy::Memcpy => {
                // SAFETY: both ends are borrowed, and their queued work has been waited for.
                unsafe { staging::copy_on_host(&Tape::new(shape.clone())) };
                return Ok(Ending::Ended);
            }
            // SAFETY: the caller keeps both ends until the stream has passed the callback.
            Sides::Hosts => unsafe { staging::queue_on_host(stream, Tape::new(shape.clone())) }?,
            Sides::Devices { src, dst } if leg.strategy == Strategy::Peer => {
                // SAFETY: the caller keeps both ends until the stream has passed the copy.
                unsafe { dma::between_gpus(stream, shape, src, dst) }?;
            }
            // SAFETY: the caller keeps both ends, and the scratch, until the stream has passed.
            Sides::Devices { .. } => unsafe { dma::within_gpu(stream, shape, &mut self.scratch) }?,
        }
        Ok(Ending::Tracked)
    }

    /// As [`run`](Self::run). A strategy whose memory cannot be had gives way to a simpler one.
    ///
    /// # Safety
    /// As for `run`.
    unsafe fn cross_link(
        &mut self,
        stream: &Stream,
        leg: &mut Leg,
        direction: Direction,
    ) -> Result<Ending> {
        let (shape, is_blocking) = (&leg.shape, self.timing == Timing::Blocking);
        let ends = self.ends;
        let tape = || Tape::across(shape.clone(), ends.seams(stream.gpu()));
        // The CPU touches the host end outside the stream's order in these.
        if matches!(leg.strategy, Strategy::Driver | Strategy::Slot) {
            self.hosts.iter().try_for_each(ByteRange::wait)?;
        }
        let is_finished_with = match leg.strategy {
            Strategy::Driver | Strategy::Slot => true,
            _ => !self.is_borrowed(),
        };
        let ending = match is_blocking && (direction == Direction::Down || !is_finished_with) {
            true => Ending::Awaited,
            false => Ending::Tracked,
        };
        let (queue, scratch) = (self.queue, &mut self.scratch);
        // SAFETY: each arm queues work on the leg's memory and the scratch, which the caller keeps
        // until the stream has passed. The CPU's part of a slot is ordered by the wait above.
        let is_queued = unsafe {
            match leg.strategy {
                Strategy::Dma => dma::direct(stream, shape).map(|()| true),
                Strategy::Managed => copy_managed(stream, shape, direction).map(|()| true),
                Strategy::Driver => dma::pageable(stream, shape, direction).map(|()| true),
                Strategy::Slot => {
                    let epilogue = &mut self.epilogue;
                    staging::through_slot(stream, tape(), direction, scratch, is_blocking, epilogue)
                }
                Strategy::SlotInOrder => {
                    staging::through_slot_in_order(stream, tape(), direction, scratch)
                }
                Strategy::Snapshot => {
                    self.snapshot = Snapshot::take(queue.home(), shape)?;
                    match self.snapshot {
                        Some(_) => Ok(true),
                        None => staging::stream(queue, tape(), direction),
                    }
                }
                Strategy::Streamed => staging::stream(queue, tape(), direction),
                Strategy::Pipeline => Ok(false),
                Strategy::Memcpy | Strategy::MemcpyInOrder | Strategy::Peer => {
                    unreachable!("these do not cross the link")
                }
            }
        }?;
        if is_queued {
            let is_streamed = matches!(leg.strategy, Strategy::Streamed | Strategy::Snapshot);
            self.has_lane |= is_streamed && self.snapshot.is_none();
            return Ok(ending);
        }
        // SAFETY: the leg's memory is valid, and the copy has ended when this returns.
        let path = unsafe { staging::copy_and_wait(stream, &tape(), direction) }?;
        if (leg.path, path) != (Path::Packed, Path::Pageable) {
            leg.path = path;
        }
        Ok(Ending::Ended)
    }

    #[inline]
    fn note(&self, plan: &Plan) -> Option<Note> {
        let mut bytes = 0;
        for leg in &plan.legs {
            bytes += leg.shape.size();
            TRANSFERS.record(leg.path.route(), leg.shape.size());
        }
        let activity = match self.sides {
            Sides::Link(Direction::Up) => Activity::Upload,
            Sides::Link(Direction::Down) => Activity::Download,
            Sides::Hosts | Sides::Devices { .. } => Activity::Copy,
        };
        let mut note = self.queue.note_copy(activity, plan.path(), bytes)?;
        let is_whole_upload = activity == Activity::Upload && self.hosts[0].size == bytes;
        note.source = is_whole_upload.then_some(self.hosts[0].address);
        note.clock = match (&self.snapshot, self.sides, self.timing) {
            (Some(snapshot), ..) => Clock::Background(snapshot.downloaded().clone()),
            (_, Sides::Hosts, Timing::Blocking) => Clock::Caller,
            _ => Clock::Stream,
        };
        Some(note)
    }

    /// Sees to what outlasts the submission, and gives the fence of the whole copy.
    ///
    /// # Safety
    /// `submitted` is what the submission gave. Borrowed memory is kept until the result has ended.
    #[inline]
    unsafe fn finish(self, submitted: Option<Fence>) -> Option<Fence> {
        let (size, scratch) = (self.scratch.size(), self.scratch);
        let mut fence = submitted;
        match (&fence, self.epilogue) {
            (None, epilogue) => epilogue.into_iter().for_each(|epilogue| epilogue()),
            (Some(queued), Some(epilogue)) => {
                fence = Some(queued.clone().then(Box::new(move || {
                    epilogue();
                    drop(scratch);
                })));
            }
            (Some(queued), None) if size > 0 => {
                watcher::release_after(queued, Retired::host(scratch, Kind::Pinned, size));
            }
            (Some(_), None) => {}
        }
        // The fence that frees the memory, so that waiting for it also runs any epilogue.
        if let Some(fence) = fence
            .as_ref()
            .filter(|_| size > 0 || self.timing == Timing::Queued)
        {
            self.queue.pace(fence, size, self.has_lane);
        }
        let Some(snapshot) = self.snapshot else {
            return fence;
        };
        // SAFETY: the caller keeps a borrowed destination, and a box is told of the fence below.
        let fence = unsafe { snapshot.download(fence.unwrap_or_else(Fence::passed)) };
        for host in self.hosts {
            (host.uses()).inspect(|uses| uses.add(host.bytes(), host.access, &fence));
        }
        self.queue.off_stream().add(&fence);
        Some(fence)
    }
}

/// A download ends by moving its pages to the host in bulk, rather than fault by fault. An upload
/// leaves its source where it is: on the GPU, it would take the same room again.
///
/// # Safety
/// As for [`dma::direct`].
unsafe fn copy_managed(stream: &Stream, shape: &Shape, direction: Direction) -> Result<()> {
    // SAFETY: the caller keeps the memory until the stream has passed.
    unsafe {
        match direction {
            // Only this call names its source as the host's.
            Direction::Up => dma::pageable(stream, shape, direction),
            Direction::Down => dma::direct(stream, shape),
        }
    }?;
    if let (Direction::Down, Shape::Runs(runs)) = (direction, shape) {
        for run in runs.iter().filter(|run| run.len >= SMALLEST_PREFETCH) {
            // Only a hint: the copy is right without it.
            let _ = driver::prefetch(run.dst as usize, run.len, None, stream.raw());
        }
    }
    Ok(())
}
