//! Scattered pieces cross the link side by side, by DMA.
//!
//! The copy engine takes microseconds for each piece, and a kernel that read across the link would hold
//! the multiprocessors for the whole copy. So pieces that are scattered on the GPU pass through one block
//! there, and a short kernel moves them between that block and their places. A cudarc slice is then
//! finished with sooner too, which matters where other work on its stream must wait for ours. Pieces
//! that are scattered on the host are packed by the CPU, as the plan of the crossing decides.

use std::borrow::Cow;
use std::iter;
use std::ops::Range;

use super::dma::{self, Scratch};
use super::queue::Queue;
use super::ranges::Ranges;
use super::shape::{Direction, Run, Seams, Shape, Tape};
use super::snapshot;
use super::strategy::{SMALLEST_BLOCK, Timing, is_scattered};
use crate::gpu::watcher::{self, Retired};
use crate::gpu::{Access, ByteRange, Call, DeviceMemory, Ending, Fence, Fences, Stream};
use crate::{Error, ErrorKind, Kind, Result};

impl Queue {
    /// As [`copy_between`](Self::copy_between), for `runs` that cross the link in `direction`, in a call
    /// on the queue's own stream.
    ///
    /// # Safety
    /// As for [`copy_shape`](Self::copy_shape).
    #[inline(never)]
    pub(super) unsafe fn copy_packed(
        &self,
        call: &Call,
        ends: Ranges,
        runs: &[Run],
        direction: Direction,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        let (home, size) = (self.home(), runs.iter().map(|run| run.len).sum());
        let holds_up_others = (direction, timing) == (Direction::Down, Timing::Queued)
            && size >= SMALLEST_BLOCK
            && (ends.sources().iter()).any(|range| range.holds_up_others_than(home));
        let seams = ends.seams(home.gpu());
        let (runs, smallest_block) = if !is_scattered(runs.len(), size) {
            (runs.into(), holds_up_others.then_some(size))
        } else {
            let on_gpu = direction.reversed();
            let by_host = side_by_side(runs, direction, ends.on_host(direction), &Seams::default());
            let by_gpu = (by_host.is_none() && !holds_up_others)
                .then(|| side_by_side(runs, on_gpu, ends.on_host(on_gpu), &seams));
            match by_gpu.flatten() {
                Some(runs) => (runs, None),
                None => (
                    by_host.unwrap_or(runs.into()),
                    dma::has_kernel(home.gpu()).then_some(size.min(SMALLEST_BLOCK)),
                ),
            }
        };
        let block = smallest_block.map(|smallest| self.spare_block(smallest, size));
        let shape = Shape::Runs(runs.into_owned().into());
        let Some(block) = block.transpose()?.flatten() else {
            // SAFETY: these are the caller's runs, in another order at most.
            return unsafe { self.copy_unpacked(call, ends, shape, timing) };
        };
        let packed = Packed {
            queue: self,
            ends,
            tape: Tape::new(shape),
            seams,
            block,
            direction,
        };
        // SAFETY: the tape holds the caller's runs.
        unsafe { packed.run(call, timing) }
    }

    /// A block of `wanted` bytes, or a smaller one if the GPU is short of room, down to `smallest`.
    fn spare_block(&self, smallest: usize, wanted: usize) -> Result<Option<DeviceMemory>> {
        let most = wanted.min(snapshot::most_spare(self.home().gpu())?);
        let smaller = |&size: &usize| (size > smallest).then(|| smallest.max(size / 4));
        for size in iter::successors((most >= smallest).then_some(most), smaller) {
            match DeviceMemory::without_evicting(self.home(), size) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                block => return block.map(Some),
            }
        }
        Ok(None)
    }
}

/// `runs` in an order in which few DMAs would cover one of their sides, if there is such an order. That
/// side is the host's in a copy in `direction`, and lies in `ranges`.
fn side_by_side<'a>(
    runs: &'a [Run],
    direction: Direction,
    ranges: &[ByteRange],
    seams: &Seams,
) -> Option<Cow<'a, [Run]>> {
    let size = runs.iter().map(|run| run.len).sum();
    let is_in_order = |runs: &[Run]| !is_scattered(seams.stretches(runs, direction), size);
    if is_in_order(runs) {
        return Some(runs.into());
    }
    // Sorting short pieces takes a sixth as long as the link needs for them, so it is not tried on
    // those that fill little of the room in which they lie.
    let start = runs.iter().map(|run| run.host(direction)).min()?;
    let end = (runs.iter().map(|run| run.host(direction) + run.len as u64)).max()?;
    let in_ranges: usize = ranges.iter().map(|range| range.size).sum();
    if end - start > 2 * size as u64 && !(size..=2 * size).contains(&in_ranges) {
        return None;
    }
    let mut sorted = runs.to_vec();
    sorted.sort_unstable_by_key(|run| run.host(direction));
    is_in_order(&sorted).then_some(sorted.into())
}

/// A copy, cut in two at a block on the GPU.
struct Packed<'a> {
    queue: &'a Queue,
    ends: Ranges<'a>,
    tape: Tape,
    seams: Seams,
    block: DeviceMemory,
    direction: Direction,
}

impl Packed<'_> {
    /// Passes the tape through the block, as much at a time as that holds.
    ///
    /// # Safety
    /// The tape meets the terms of [`Queue::copy_shape`] for the ends.
    unsafe fn run(self, call: &Call, timing: Timing) -> Result<Option<Fence>> {
        let (size, bytes) = (self.tape.len(), self.block.bytes());
        let room = (bytes.end - bytes.start) as usize;
        let block = self.block.range::<u8>(0, room);
        let (mut earlier, mut crossed) = (Fences::default(), None);
        let mut pass_all = || {
            for start in (0..size).step_by(room) {
                crossed.take().inspect(|fence| earlier.insert(fence));
                let part = start..size.min(start + room);
                // SAFETY: the caller keeps the tape's memory, and the part fits in the block.
                crossed = unsafe { self.pass(call, part, block, timing) }?;
            }
            // With its last use on the queue's own stream, the block is freed in that stream's order.
            call.submit(&[block.with(Access::Write)], |_| Ok(Ending::Fenced.into()))
        };
        let last = pass_all();
        // The caller takes an error to mean that nothing is still running.
        let outlast = |_: &Error| {
            drop((call.stream().synchronize(), earlier.wait()));
            drop(crossed.as_ref().map(Fence::wait));
        };
        let last = last.inspect_err(outlast)?;
        // The block and its kernel fill the driver's queue as much as a copy does.
        if let Some(last) = last.as_ref().filter(|_| timing == Timing::Queued) {
            self.queue.pace(last, 0, false);
        }
        Ok(match self.direction {
            Direction::Up => last,
            Direction::Down if earlier.is_empty() => crossed,
            // A download can end on the host, after the stream has passed it.
            Direction::Down => {
                crossed.inspect(|fence| earlier.insert(fence));
                last.map(|last| last.and(earlier))
            }
        })
    }

    /// Queues both halves of `part` of the tape, and gives the fence of the one that crosses the link.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `block` has room for the part.
    unsafe fn pass(
        &self,
        call: &Call,
        part: Range<usize>,
        block: ByteRange,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        let (queue, direction) = (self.queue, self.direction);
        let (mut across_link, mut within_gpu) = (Vec::new(), Vec::new());
        self.tape.for_each_run(part, |offset, run| {
            let in_block = block.address + offset as u64;
            across_link.push(run.with_host(direction.reversed(), in_block));
            within_gpu.push(run.with_host(direction, in_block));
        });
        let (across_link, within_gpu) = (Shape::of_runs(across_link), self.seams.join(within_gpu));
        let filling = [self.ends.sources(), &[block.with(Access::Write)]].concat();
        let emptying = [&[block], self.ends.destinations()].concat();
        // SAFETY: each half lies within the block and one side of the ends, which the caller keeps.
        unsafe {
            match direction {
                Direction::Down => {
                    copy_urgently(queue, &filling, &within_gpu)?;
                    queue.copy_unpacked(call, Ranges::new(&emptying, 1), across_link, timing)
                }
                Direction::Up => {
                    let filling = Ranges::new(&filling, filling.len() - 1);
                    let crossed = queue.copy_unpacked(call, filling, across_link, timing)?;
                    copy_urgently(queue, &emptying, &within_gpu).map(|()| crossed)
                }
            }
        }
    }
}

/// Copies within the GPU in the order of `queue`, ahead of other streams' waiting kernels.
///
/// # Safety
/// `shape` lies within `ranges`, which are device memory, and borrowed as they say.
unsafe fn copy_urgently(queue: &Queue, ranges: &[ByteRange], shape: &Shape) -> Result<()> {
    let (home, urgent, mut scratch) = (queue.home(), queue.urgent_stream()?, Scratch::default());
    urgent.wait_for(&home.fence()?)?;
    let copy = |stream: &Stream| {
        // SAFETY: the ranges' trackers keep their memory, and the scratch is kept until the fence.
        unsafe { dma::within_gpu(stream, shape, &mut scratch) }.map(|()| Ending::Fenced.into())
    };
    let Some(fence) = Call::begin(urgent)?.submit(ranges, copy)? else {
        return Ok(());
    };
    if let size @ 1.. = scratch.size() {
        watcher::release_after(&fence, Retired::host(scratch, Kind::Pinned, size));
    }
    home.wait_for(&fence).inspect_err(|_| drop(fence.wait()))
}
