//! Where device memory comes from: a driver pool that keeps what is freed, if the GPU has pools.

use std::ffi::c_void;
use std::sync::{Mutex, Once};
use std::{mem, ptr};

use cudarc::driver::{result, sys};

use super::context::Gpu;
use super::per_gpu::PerGpu;
use super::stream::Stream;
use super::watcher;
use crate::base::lock;
use crate::base::reclaim::Request;
use crate::error::Named;
use crate::{Kind, Result};

static POOLS: PerGpu<usize> = PerGpu::new();
/// Unused blocks of GPUs that have no pools. Their free waits for running kernels, so it is left to
/// the next allocation, or to `trim()`.
static UNPOOLED: PerGpu<Mutex<Vec<u64>>> = PerGpu::new();

/// The head of `CUmemPoolProps`, whose Rust fields vary with the CUDA version.
#[repr(C)]
struct PoolProperties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    ordinal: i32,
}

/// cuheap's pool on `gpu`, which must be current. The driver's default pool returns its memory
/// at every wait, which makes the next allocation a hundred times slower.
pub(super) fn pool(gpu: &'static Gpu) -> Result<sys::CUmemoryPool> {
    let pool = POOLS.get_or_try_init(gpu, || {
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
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut keep = u64::MAX;
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast::<c_void>()) }
            .named("cuMemPoolSetAttribute")?;
        Ok(pool as usize)
    })?;
    Ok(*pool as sys::CUmemoryPool)
}

/// The driver takes what lies idle in a pool when it runs short, so this is only for other users of
/// the GPU, and it counts no bytes as freed.
fn trim_pools(request: &Request) -> usize {
    let is_asked = |gpu: &Gpu| request.wants(Kind::Device, Some(gpu.ordinal()));
    for (gpu, &pool) in POOLS.all().filter(|(gpu, _)| is_asked(gpu)) {
        if let Ok(_bound) = gpu.bind() {
            // The pool hands back only the frees that the host has seen to be complete.
            let _ = Stream::idle(gpu).and_then(Stream::synchronize);
            // SAFETY: pools are never destroyed.
            let _ = unsafe { sys::cuMemPoolTrimTo(pool as sys::CUmemoryPool, 0) };
        }
    }
    if !watcher::is_this_thread() {
        (UNPOOLED.all().filter(|(gpu, _)| is_asked(gpu))).for_each(|(gpu, _)| free_unpooled(gpu));
    }
    0
}

fn free_unpooled(gpu: &Gpu) {
    if let (Some(blocks), Ok(_bound)) = (UNPOOLED.get(gpu), gpu.bind()) {
        let blocks = mem::take(&mut *lock(blocks));
        // SAFETY: only blocks that nothing uses are put on the list.
        (blocks.into_iter()).for_each(|address| _ = unsafe { result::free_sync(address) });
    }
}

/// Whether blocks of `gpu` are allocated and freed in the order of a stream.
pub(super) fn is_stream_ordered(gpu: &Gpu) -> bool {
    gpu.context().has_async_alloc()
}

/// Asks the driver once for `size` bytes, in the order of `stream`, whose context must be current.
/// cudarc can free the block as one of its own.
pub(super) fn allocate(stream: &Stream, size: usize) -> Result<u64> {
    static CACHE: Once = Once::new();

    CACHE.call_once(|| watcher::add_cache(trim_pools));
    watcher::note_cache_use();
    let (gpu, mut address) = (stream.gpu(), 0);
    if is_stream_ordered(gpu) {
        let pool = pool(gpu)?;
        // SAFETY: `address` is valid for writing, and pools are never destroyed.
        unsafe { sys::cuMemAllocFromPoolAsync(&mut address, size, pool, stream.raw()) }
            .named("cuMemAllocFromPoolAsync")?;
    } else {
        free_unpooled(gpu);
        // SAFETY: `address` is valid for writing.
        unsafe { sys::cuMemAlloc_v2(&mut address, size) }.named("cuMemAlloc")?;
    }
    Ok(address)
}

/// A block that no queued work uses. Dropping it frees it.
pub(super) struct Unused(pub(super) &'static Gpu, pub(super) u64);

impl Drop for Unused {
    fn drop(&mut self) {
        let Self(gpu, address) = *self;
        if !is_stream_ordered(gpu) {
            lock(UNPOOLED.get_or_init(gpu, Mutex::default)).push(address);
        } else if let Ok(_bound) = gpu.bind()
            && let Ok(stream) = Stream::idle(gpu)
        {
            // SAFETY: nothing uses the block.
            let _ = unsafe { result::free_async(address, stream.raw()) };
        }
    }
}
