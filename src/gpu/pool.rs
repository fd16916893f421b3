//! Where device memory comes from: a driver pool that keeps what is freed, if the GPU has pools.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, Once};
use std::time::Duration;
use std::{mem, ptr};

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};

use super::context::Gpu;
use super::per_gpu::PerGpu;
use super::stream::{self, Stream};
use super::watcher;
use crate::base::reclaim::{self, Depth, Request};
use crate::base::{lock, wait_until};
use crate::error::Named;
use crate::{Kind, Result, driver};

const THRESHOLD: Attribute = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
/// The most that has been in use since it was last set to 0.
const PEAK: Attribute = Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH;
/// How long `trim()` gives the streams to reach the frees that have just been queued on them.
const SETTLING: Duration = Duration::from_millis(100);
/// With the driver's threshold of 0, a pool returns its memory at every wait, which makes the next
/// allocation a hundred times slower. Programs that keep all write `u64::MAX`, so this is known as ours.
const KEEP_ALL: u64 = u64::MAX - 1;

static POOLS: PerGpu<Pools> = PerGpu::new();
/// Unused blocks of GPUs that have no pools, as sizes and addresses. Their free waits for running
/// kernels, so they are used again, and freed only at `trim()` or when room is short.
static UNPOOLED: PerGpu<Mutex<BTreeSet<(usize, u64)>>> = PerGpu::new();
/// Room is short once those blocks take more than one part in this many of what is free.
const UNPOOLED_SHARE: usize = 8;

/// The head of `CUmemPoolProps`, whose Rust fields vary with the CUDA version.
#[repr(C)]
struct PoolProperties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    ordinal: i32,
}

/// How one context allocates in stream order.
struct Pools {
    /// cuheap's own pool. Without one, blocks come from the program's pool, as cudarc's do.
    own: Option<usize>,
    /// Whether `own` has ever given a block.
    own_works: AtomicBool,
    has_used_default: AtomicBool,
    /// Whether the default pool's threshold has been seen to since the last trim.
    default_is_tuned: AtomicBool,
}

impl Pools {
    /// The context must be current.
    #[cold]
    fn new(gpu: &Gpu) -> Result<Self> {
        // A program grants peer access pool by pool, at any time, and cannot name ours. Granting it
        // unasked would route copies over peer links, which some machines offer but have broken.
        let own = match has_peer(gpu)? {
            true => None,
            false => create(gpu).ok().map(|pool| pool as usize),
        };
        Ok(Self {
            own,
            own_works: AtomicBool::new(false),
            has_used_default: AtomicBool::new(false),
            default_is_tuned: AtomicBool::new(false),
        })
    }

    #[inline]
    fn allocate(&self, stream: &Stream, size: usize) -> Result<u64> {
        if let Some(pool) = self.own {
            let (pool, mut address) = (pool as sys::CUmemoryPool, 0);
            // SAFETY: `address` is valid for writing, and pools are never destroyed.
            match unsafe { sys::cuMemAllocFromPoolAsync(&mut address, size, pool, stream.raw()) }
                .named("cuMemAllocFromPoolAsync")
            {
                Ok(()) => {
                    self.own_works.store(true, Relaxed);
                    return Ok(address);
                }
                Err(error) if self.own_works.load(Relaxed) => return Err(error),
                // The driver may not have room for a second pool, and find that out only now.
                Err(_) => {}
            }
        }
        // SAFETY: the stream is alive.
        let address =
            unsafe { result::malloc_async(stream.raw(), size) }.named("cuMemAllocAsync")?;
        if !self.default_is_tuned.swap(true, Relaxed) {
            self.has_used_default.store(true, Relaxed);
            replace_default_threshold(stream.gpu(), 0, KEEP_ALL);
        }
        Ok(address)
    }

    /// The pools that hold on to memory because cuheap has told them to.
    fn keeping(&self, gpu: &Gpu) -> impl Iterator<Item = sys::CUmemoryPool> {
        let default = (self.default_is_tuned.load(Relaxed))
            .then(|| replace_default_threshold(gpu, KEEP_ALL, KEEP_ALL));
        let own = self.own.map(|pool| pool as sys::CUmemoryPool);
        own.into_iter().chain(default.flatten())
    }

    fn trim(&self, gpu: &Gpu) {
        // Asking for the default pool may make it, so that is left alone if it was never used.
        let default = (self.has_used_default.load(Relaxed))
            .then(|| replace_default_threshold(gpu, KEEP_ALL, 0));
        self.default_is_tuned.store(false, Relaxed);
        let own = self.own.map(|pool| pool as sys::CUmemoryPool);
        for pool in own.into_iter().chain(default.flatten()) {
            let _ = trim_to(pool, 0);
        }
    }
}

/// Whether any other GPU could be given access to the memory of `gpu`.
fn has_peer(gpu: &Gpu) -> Result<bool> {
    let count = result::device::get_count().named("cuDeviceGetCount")?;
    for ordinal in (0..count).filter(|&ordinal| ordinal as usize != gpu.ordinal()) {
        let (other, mut can) = (result::device::get(ordinal).named("cuDeviceGet")?, 0);
        // SAFETY: `can` is valid for writing.
        unsafe { sys::cuDeviceCanAccessPeer(&mut can, other, gpu.context().cu_device()) }
            .named("cuDeviceCanAccessPeer")?;
        if can != 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

fn create(gpu: &Gpu) -> Result<sys::CUmemoryPool> {
    let mut properties = mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
    let head = PoolProperties {
        allocation_type: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
        handle_types: 0,
        location_type: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32,
        ordinal: gpu.ordinal() as i32,
    };
    // SAFETY: every version of the struct begins with these fields.
    unsafe { properties.as_mut_ptr().cast::<PoolProperties>().write(head) };
    let mut pool = ptr::null_mut();
    // SAFETY: both pointers are valid, and zero is right for the other fields.
    unsafe { sys::cuMemPoolCreate(&mut pool, properties.as_ptr()) }.named("cuMemPoolCreate")?;
    set(pool, THRESHOLD, KEEP_ALL).map(|()| pool)
}

/// Reads an attribute that is a number of bytes.
pub(super) fn get(pool: sys::CUmemoryPool, attribute: Attribute) -> Result<u64> {
    let mut bytes = 0u64;
    // SAFETY: no attribute is wider than 64 bits, and the driver checks the handle.
    unsafe { sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast()) }
        .named("cuMemPoolGetAttribute")
        .map(|()| bytes)
}

fn set(pool: sys::CUmemoryPool, attribute: Attribute, mut bytes: u64) -> Result<()> {
    // SAFETY: no attribute is wider than 64 bits, and the driver checks the handle.
    unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut bytes).cast::<c_void>()) }
        .named("cuMemPoolSetAttribute")
}

/// Has `pool` release its idle memory, down to `bytes` in all. It waits for no kernel.
pub(super) fn trim_to(pool: sys::CUmemoryPool, bytes: usize) -> Result<()> {
    // SAFETY: the driver checks the handle, and releases only idle memory.
    unsafe { sys::cuMemPoolTrimTo(pool, bytes) }.named("cuMemPoolTrimTo")
}

/// Changes the threshold of the GPU's default pool only if it is `old`, so that one which the
/// program has chosen stays. Gives the pool if it did.
#[cold]
fn replace_default_threshold(gpu: &Gpu, old: u64, new: u64) -> Option<sys::CUmemoryPool> {
    let mut pool = ptr::null_mut();
    // SAFETY: `pool` is valid for writing.
    let found = unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, gpu.context().cu_device()) };
    let is_old = found.result().is_ok() && get(pool, THRESHOLD) == Ok(old);
    (is_old && set(pool, THRESHOLD, new).is_ok()).then_some(pool)
}

/// The driver takes what lies idle in a pool when it runs short, so this is only for other users of
/// the GPU, and it counts no bytes as freed.
fn trim_pools(request: &Request) -> usize {
    let is_asked = |gpu: &Gpu| request.wants(Kind::Device, Some(gpu.ordinal()));
    for (gpu, pools) in POOLS.all().filter(|(gpu, _)| is_asked(gpu)) {
        if let Ok(_bound) = gpu.bind() {
            if request.kind.is_none() && !watcher::is_this_thread() {
                see_frees_on_queues(gpu);
            }
            see_own_frees(gpu);
            pools.trim(gpu);
        }
    }
    if !watcher::is_this_thread() {
        (UNPOOLED.all().filter(|(gpu, _)| is_asked(gpu))).for_each(|(gpu, _)| free_unpooled(gpu));
    }
    0
}

/// A pool hands back only the frees that the host has seen to be complete.
fn see_own_frees(gpu: &'static Gpu) {
    let _ = Stream::idle(gpu).and_then(Stream::synchronize);
}

/// The same, for the streams of the program's queues. One that stays busy is left alone. Asking could
/// ruin a capture that begins at this very moment, so it is for the program's own threads to do.
fn see_frees_on_queues(gpu: &Gpu) {
    let mut busy = Stream::all_wrapped(gpu);
    wait_until(Some(SETTLING), || {
        busy.retain(|stream| {
            let may_ask = stream::is_capturing(stream.raw()) == Ok(false);
            match may_ask.then(|| stream.is_idle()) {
                Some(Ok(true)) => drop(stream.synchronize()),
                answer => return answer == Some(Ok(false)),
            }
            false
        });
        busy.is_empty()
    });
}

/// Shrinks the pools to about the most that was in use since the last call.
pub(super) fn age() {
    for (gpu, pools) in POOLS.all() {
        let Ok(_bound) = gpu.bind() else { continue };
        see_own_frees(gpu);
        for pool in pools.keeping(gpu) {
            // The gaps between blocks need room too.
            let needed = get(pool, PEAK).map(|peak| (peak + peak / 8) as usize);
            let _ = needed.and_then(|bytes| trim_to(pool, bytes));
            let _ = set(pool, PEAK, 0);
        }
    }
}

fn allocate_unpooled(gpu: &'static Gpu, size: usize) -> Result<u64> {
    // Boxes that were dropped a moment ago may still be with the watcher.
    reclaim::run(Request {
        kind: Some(Kind::Device),
        gpu: Some(gpu.ordinal()),
        bytes: size,
        depth: Depth::Finished,
    });
    let mut blocks = lock(UNPOOLED.get_or_init(gpu, Mutex::default));
    if let Some(&block) = blocks.range((size, 0)..=(size + size / 4, u64::MAX)).next() {
        blocks.remove(&block);
        return Ok(block.1);
    }
    let unused: usize = blocks.iter().map(|(size, _)| size).sum();
    drop(blocks);
    if unused > 0 && unused > result::mem_get_info().named("cuMemGetInfo")?.0 / UNPOOLED_SHARE {
        free_unpooled(gpu);
    }
    // SAFETY: the block is new, and nothing reads it here.
    unsafe { result::malloc_sync(size) }.named("cuMemAlloc")
}

fn free_unpooled(gpu: &Gpu) {
    if let (Some(blocks), Ok(_bound)) = (UNPOOLED.get(gpu), gpu.bind()) {
        let blocks = mem::take(&mut *lock(blocks));
        // SAFETY: only blocks that nothing uses are put on the list.
        (blocks.into_iter()).for_each(|(_, address)| _ = unsafe { result::free_sync(address) });
    }
}

/// The pool that the blocks of `gpu`, which has pools, come from.
pub(super) fn in_use(gpu: &Gpu) -> Result<sys::CUmemoryPool> {
    let own = POOLS.get(gpu).filter(|pools| pools.own_works.load(Relaxed));
    if let Some(own) = own.and_then(|pools| pools.own) {
        return Ok(own as sys::CUmemoryPool);
    }
    let mut pool = ptr::null_mut();
    // SAFETY: `pool` is valid for writing.
    unsafe { sys::cuDeviceGetMemPool(&mut pool, gpu.context().cu_device()) }
        .named("cuDeviceGetMemPool")
        .map(|()| pool)
}

/// Whether blocks of `gpu` are allocated and freed in the order of a stream.
pub(super) fn is_stream_ordered(gpu: &Gpu) -> bool {
    gpu.context().has_async_alloc()
}

/// Asks the driver for `size` bytes, in the order of `stream`, whose context must be current.
/// cudarc can free the block as one of its own.
pub(super) fn allocate(stream: &Stream, size: usize) -> Result<u64> {
    static CACHE: Once = Once::new();

    CACHE.call_once(|| watcher::add_cache(trim_pools));
    watcher::note_cache_use();
    let gpu = stream.gpu();
    if is_stream_ordered(gpu) {
        return (POOLS.get_or_try_init(gpu, || Pools::new(gpu))?).allocate(stream, size);
    }
    allocate_unpooled(gpu, size)
}

/// A block that no queued work uses. Dropping it frees it.
pub(super) struct Unused(pub(super) &'static Gpu, pub(super) u64);

impl Drop for Unused {
    fn drop(&mut self) {
        let Self(gpu, address) = *self;
        if !is_stream_ordered(gpu) {
            // A block of unknown size fits no request, and is freed with the others.
            let size = driver::describe(address as usize).map_or(0, |block| block.range.len());
            lock(UNPOOLED.get_or_init(gpu, Mutex::default)).insert((size, address));
        } else if let Ok(_bound) = gpu.bind()
            && let Ok(stream) = Stream::idle(gpu)
        {
            // SAFETY: nothing uses the block.
            let _ = unsafe { result::free_async(address, stream.raw()) };
        }
    }
}
