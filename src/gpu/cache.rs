//! The blocks of dropped boxes, kept so that the next box of about the same size needs no driver call.
//!
//! Other libraries can have what lies idle in the driver's pool, but not what lies here. So a cache
//! is a sliver of its GPU at most, and it shrinks before the process passes its earlier peak by much.

use std::mem;
use std::sync::{Mutex, Once};

use super::budget::{self, CountedBlock};
use super::context::Gpu;
use super::fence::Fence;
use super::fences::Fences;
use super::per_gpu::PerGpu;
use super::stream::Stream;
use super::{pool, watcher};
use crate::base::lock;
use crate::base::reclaim::Request;
use crate::{Kind, Result, registry};

/// A cache holds at most one part in this many of its GPU's memory.
const GPU_SHARE: usize = 256;
const MOST_BLOCKS: usize = 1024;
/// A block may be larger than its box by one part in this many.
const SLACK: usize = 4;
/// Cached and unused bytes may raise the peak by one part in this many, and by [`LEAST_EXCESS`].
const EXCESS: usize = 16;
const LEAST_EXCESS: usize = 4 << 20;
/// Blocks that other streams are still using are passed over, but no more than this many.
const MOST_TRIES: usize = 8;

static CACHES: PerGpu<Cache> = PerGpu::new();

struct Cache {
    most_bytes: usize,
    blocks: Mutex<Blocks>,
}

struct Blocks {
    /// Smallest first. It never grows, since a drop may run where new memory would be managed.
    by_capacity: Vec<Cached>,
    bytes: usize,
    /// Counts the blocks that have been offered, which is the cache's measure of time.
    now: u64,
    /// What `now` was at the last [`age`].
    last_aged: u64,
}

/// A block that is still counted and registered, with a size of 0.
pub(super) struct Cached {
    pub(super) address: u64,
    pub(super) capacity: usize,
    /// The end of all the queued work that may still use it.
    pub(super) last_use: Option<Fence>,
    since: u64,
}

impl Cached {
    /// Whether work on `stream` can use it without waiting for another stream.
    #[inline]
    fn is_ready_for(&self, stream: &Stream) -> bool {
        (self.last_use.as_ref()).is_none_or(|last| last.has_passed() || stream.is_behind(last))
    }

    /// Frees it without waiting, for the next allocation on `stream` if that can be, and gives the
    /// bytes that are free now. The stream's context must be current.
    fn free(self, gpu: &'static Gpu, stream: Option<&Stream>) -> usize {
        registry::remove_device(self.address, self.capacity, 0);
        let mut block = CountedBlock::new(gpu, self.address, self.capacity);
        let is_freed = stream.filter(|stream| self.is_ready_for(stream));
        // SAFETY: what still uses the block is earlier on that stream.
        let is_freed = is_freed.is_some_and(|stream| unsafe { block.free_on(stream) }.is_ok());
        match &self.last_use {
            Some(last) if !is_freed && last.poll() != Ok(true) => {
                block.free_after(last.into());
                0
            }
            _ => self.capacity,
        }
    }
}

impl Blocks {
    #[inline]
    fn remove(&mut self, index: usize) -> Cached {
        let block = self.by_capacity.remove(index);
        self.bytes -= block.capacity;
        block
    }

    /// Removes the block that has held the most room for the longest, going by its `room`.
    fn remove_worst(&mut self, room: impl Fn(&Cached) -> usize) -> Option<Cached> {
        let waste =
            |block: &Cached| (self.now - block.since + 1).saturating_mul(room(block) as u64);
        let worst = (0..self.by_capacity.len()).max_by_key(|&at| waste(&self.by_capacity[at]))?;
        Some(self.remove(worst))
    }
}

/// A cached block for `size` bytes that `stream` can use at once. No driver call.
#[inline]
pub(super) fn take(stream: &Stream, size: usize) -> Option<Cached> {
    let mut blocks = lock(&CACHES.get(stream.gpu())?.blocks);
    let first = (blocks.by_capacity).partition_point(|block| block.capacity < size);
    let mut fitting = (blocks.by_capacity[first..].iter().take(MOST_TRIES))
        .take_while(|block| block.capacity - size <= size / SLACK);
    let index = first + fitting.position(|block| block.is_ready_for(stream))?;
    watcher::note_cache_use();
    Some(blocks.remove(index))
}

/// Keeps a block of which a box used `size` bytes, if there is room. All of its `work` that has not
/// passed is on `home`. No driver call.
#[inline]
pub(super) fn keep(
    home: &Stream,
    address: u64,
    capacity: usize,
    size: usize,
    work: &Fences,
) -> bool {
    let Some(cache) = CACHES.get(home.gpu()) else {
        return false;
    };
    let on_home = work.iter().filter(|fence| home.is_behind(fence));
    let last_use = on_home.reduce(|one, other| if one.follows(other) { one } else { other });
    let mut blocks = lock(&cache.blocks);
    blocks.now += 1;
    if blocks.bytes + capacity > cache.most_bytes || blocks.by_capacity.len() >= MOST_BLOCKS {
        return false;
    }
    registry::resize_device(address, size, 0);
    // Ahead of its equals, so that a loop reuses one block and lets the others age.
    let index = (blocks.by_capacity).partition_point(|block| block.capacity < capacity);
    let block = Cached {
        address,
        capacity,
        last_use: last_use.cloned(),
        since: blocks.now,
    };
    blocks.by_capacity.insert(index, block);
    blocks.bytes += capacity;
    true
}

/// Frees cached blocks where `size` new bytes on `stream` would otherwise raise the peak, or would
/// find the cache full when they are dropped. The stream's context must be current.
pub(super) fn make_way(stream: &Stream, size: usize) -> Result<()> {
    let (gpu, counters) = (stream.gpu(), Kind::Device.counters());
    let cache = CACHES.get_or_try_init(gpu, || Cache::new(gpu))?;
    let peak = (counters.in_use.peak()).max(counters.in_use.now().saturating_add(size));
    let allowed = peak.saturating_add((peak / EXCESS).max(LEAST_EXCESS));
    // Room is not worth making for a block that would take most of it.
    let wanted = if size <= cache.most_bytes / 4 {
        size
    } else {
        0
    };
    loop {
        let mut blocks = lock(&cache.blocks);
        let worst = if counters.reserved.now().saturating_add(size) > allowed
            || blocks.bytes + wanted > cache.most_bytes
        {
            blocks.remove_worst(|block| block.capacity)
        } else if blocks.by_capacity.len() >= MOST_BLOCKS {
            blocks.remove_worst(|_| 1)
        } else {
            None
        };
        let Some(block) = worst else { return Ok(()) };
        drop(blocks);
        block.free(gpu, Some(stream));
    }
}

impl Cache {
    #[cold]
    fn new(gpu: &'static Gpu) -> Result<Self> {
        static DUTIES: Once = Once::new();

        DUTIES.call_once(|| {
            watcher::add_cache(empty);
            watcher::call_now_and_then(age);
        });
        // Under a limit every byte counts, and a GPU with no pools keeps its own list of blocks.
        let is_wanted = budget::limit().is_none() && pool::is_stream_ordered(gpu);
        Ok(Self {
            most_bytes: if is_wanted {
                budget::ceiling(gpu)? / GPU_SHARE
            } else {
                0
            },
            blocks: Mutex::new(Blocks {
                by_capacity: Vec::with_capacity(MOST_BLOCKS),
                bytes: 0,
                now: 0,
                last_aged: 0,
            }),
        })
    }

    /// Frees the blocks that `goes` picks, and gives the bytes that are free now.
    fn free(&self, gpu: &'static Gpu, goes: impl FnMut(&mut Cached) -> bool) -> usize {
        let mut blocks = lock(&self.blocks);
        let going: Vec<_> = blocks.by_capacity.extract_if(.., goes).collect();
        blocks.bytes -= going.iter().map(|block| block.capacity).sum::<usize>();
        drop(blocks);
        going.into_iter().map(|block| block.free(gpu, None)).sum()
    }
}

/// Frees the blocks on the GPUs of `request`, and gives the bytes that are free now.
pub(super) fn empty(request: &Request) -> usize {
    let asked = (CACHES.all()).filter(|(gpu, _)| request.wants(Kind::Device, Some(gpu.ordinal())));
    asked.map(|(gpu, cache)| cache.free(gpu, |_| true)).sum()
}

/// Gives back the device memory that has gone unused since the last call.
fn age() {
    for (gpu, cache) in CACHES.all() {
        let mut blocks = lock(&cache.blocks);
        let now = blocks.now;
        let before = mem::replace(&mut blocks.last_aged, now);
        drop(blocks);
        cache.free(gpu, |block| block.since <= before);
    }
    pool::age();
}
