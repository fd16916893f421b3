//! Copies across the link that pass through one contiguous block on the GPU.
//!
//! A kernel that reads across the link holds the multiprocessors for the whole copy, and within the GPU
//! it is fifty times quicker. So scattered pieces cross the link side by side, by DMA, and a short
//! kernel moves them between that block and their places. A cudarc slice is then finished with sooner
//! too, which matters where other work on its stream must wait for ours.

use super::dma::{self, Scratch};
use super::queue::Queue;
use super::run::Ranges;
use super::shape::{Direction, Run, Shape, host_stretches};
use super::snapshot;
use super::strategy::Timing;
use crate::gpu::watcher::{self, Retired};
use crate::gpu::{Access, ByteRange, Call, DeviceMemory, Ending, Fence, Stream};
use crate::{Error, ErrorKind, Kind, Result};

/// A copy, cut in two at the block.
pub(super) struct Packed {
    block: DeviceMemory,
    direction: Direction,
    across_link: Shape,
    within_gpu: Shape,
}

impl Packed {
    /// None if the copy has nothing to gain, or the GPU no room to spare.
    pub(super) fn new(
        queue: &Queue,
        ends: Ranges,
        shape: &Shape,
        direction: Direction,
        timing: Timing,
    ) -> Result<Option<Self>> {
        let (Shape::Runs(runs), home) = (shape, queue.home()) else {
            return Ok(None);
        };
        let size = shape.size();
        // Packing both sides takes longer than one kernel across the link, and this caller is waiting.
        if timing == Timing::Blocking && !is_dense(runs, direction, size) {
            return Ok(None);
        }
        // In the host's order, neighbours there become one DMA.
        let (given, mut runs) = (runs, runs.to_vec());
        runs.sort_unstable_by_key(|run| run.host(direction));
        let is_scattered = |count| dma::is_scattered(count, size);
        // Where only the host's side is scattered, it is for the CPU to pack.
        let is_for_cpu = !is_scattered(host_stretches(given, direction.reversed()))
            && is_scattered(host_stretches(&runs, direction));
        let holds_up_others = (direction, timing) == (Direction::Down, Timing::Queued)
            && (ends.sources().iter()).any(|range| range.holds_up_others_than(home));
        let gains = match is_scattered(runs.len()) {
            true => (!is_for_cpu || holds_up_others) && dma::has_kernel(home.gpu()),
            false => holds_up_others,
        };
        if !gains || size > snapshot::most_spare(home.gpu())? {
            return Ok(None);
        }
        let block = match DeviceMemory::without_evicting(home, size) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(None),
            block => block?,
        };
        let (mut address, mut within_gpu) = (block.bytes().start, Vec::with_capacity(runs.len()));
        for run in &mut runs {
            within_gpu.push(run.with_host(direction, address));
            *run = run.with_host(direction.reversed(), address);
            address += run.len as u64;
        }
        Ok(Some(Self {
            block,
            direction,
            across_link: Shape::of_runs(runs),
            within_gpu: ends.seams(home.gpu()).join(within_gpu),
        }))
    }

    /// # Safety
    /// As for [`Queue::copy_shape`], with the shape that this was made from.
    pub(super) unsafe fn run(
        self,
        queue: &Queue,
        call: &Call,
        ends: Ranges,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        let block = self.block.range::<u8>(0, self.within_gpu.size());
        let first = [ends.sources(), &[block.with(Access::Write)]].concat();
        let second = [&[block], ends.destinations()].concat();
        let (across_link, within_gpu) = (self.across_link, &self.within_gpu);
        // SAFETY: each half lies within the block and one side of `ends`, which the caller keeps.
        let crossed = unsafe {
            match self.direction {
                Direction::Down => copy_urgently(queue, &first, within_gpu).and_then(|()| {
                    queue.copy_unpacked(call, Ranges::new(&second, 1), across_link, timing)
                }),
                Direction::Up => {
                    let first = Ranges::new(&first, first.len() - 1);
                    let crossed = queue.copy_unpacked(call, first, across_link, timing);
                    crossed.and_then(|_| copy_urgently(queue, &second, within_gpu).map(|()| None))
                }
            }
        };
        // The caller takes an error to mean that nothing is still running.
        let outlast = |_: &Error| drop(call.stream().synchronize());
        let crossed = crossed.inspect_err(outlast)?;
        // With its last use on the queue's own stream, the block is freed in that stream's order.
        let last = call.submit(&[block.with(Access::Write)], |_| Ok(Ending::Fenced.into()));
        match (self.direction, last) {
            (Direction::Up, last) => last.inspect_err(outlast),
            (Direction::Down, _) => Ok(crossed),
        }
    }
}

/// Whether `runs`, which hold `size` bytes, leave no room between them on the host.
fn is_dense(runs: &[Run], direction: Direction, size: usize) -> bool {
    let first = runs.iter().map(|run| run.host(direction)).min();
    let end = (runs.iter().map(|run| run.host(direction) + run.len as u64)).max();
    (first.zip(end)).is_some_and(|(first, end)| end - first <= size as u64)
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
        unsafe { dma::direct(stream, shape, &mut scratch) }.map(|()| Ending::Fenced.into())
    };
    let Some(fence) = Call::begin(urgent)?.submit(ranges, copy)? else {
        return Ok(());
    };
    if let size @ 1.. = scratch.size() {
        watcher::release_after(&fence, Retired::host(scratch, Kind::Pinned, size));
    }
    home.wait_for(&fence).inspect_err(|_| drop(fence.wait()))
}
