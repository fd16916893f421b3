//! Untyped device memory, from a driver pool that keeps what is freed.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex, Once};
use std::{mem, ptr};

use cudarc::driver::{CudaSlice, result, sys};

use super::call::{Call, Ending};
use super::context::Gpu;
use super::per_gpu::PerGpu;
use super::range::{Access, ByteRange, Tracker};
use super::slice::{self, Inspector};
use super::stream::{self, Stream};
use super::uses::{Outstanding, Uses};
use super::watcher::{self, Retired};
use crate::base::lock;
use crate::base::reclaim::{self, Depth, Request};
use crate::error::Named;
use crate::{Error, ErrorKind, Kind, Result, driver, registry};

/// What the driver's allocations are aligned to.
const ALIGNMENT: usize = 256;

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
fn pool(gpu: &'static Gpu) -> Result<sys::CUmemoryPool> {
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
    let is_asked = |gpu: &Gpu| {
        request.kind.is_none_or(|kind| kind == Kind::Device)
            && request.gpu.is_none_or(|ordinal| ordinal == gpu.ordinal())
    };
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

/// Allocates `len` elements in the order of `stream`, whose context must be current. It never waits
/// for queued work.
fn allocate<T>(stream: &Stream, len: usize) -> Result<(u64, usize)> {
    static CACHE: Once = Once::new();

    let element_size = size_of::<T>();
    let size = len.checked_mul(element_size);
    let Some(size) = size.filter(|&size| size <= isize::MAX as usize) else {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format_args!("{len} elements of {element_size} bytes overflow the address space"),
        ));
    };
    if align_of::<T>() > ALIGNMENT {
        return Err(Error::new(
            ErrorKind::Unsupported,
            format_args!("device memory is aligned to {ALIGNMENT} bytes, and the type needs more"),
        ));
    }
    if size == 0 {
        return Ok((0, 0));
    }
    CACHE.call_once(|| watcher::add_cache(trim_pools));
    watcher::note_cache_use();
    let gpu = stream.gpu();
    let pool = (gpu.context().has_async_alloc().then(|| pool(gpu))).transpose()?;
    let attempt = || {
        let mut address = 0;
        let outcome = match pool {
            // SAFETY: `address` is valid for writing, and pools are never destroyed.
            Some(pool) => unsafe {
                sys::cuMemAllocFromPoolAsync(&mut address, size, pool, stream.raw())
                    .named("cuMemAllocFromPoolAsync")
            },
            None => {
                free_unpooled(gpu);
                // SAFETY: `address` is valid for writing.
                unsafe { sys::cuMemAlloc_v2(&mut address, size) }.named("cuMemAlloc")
            }
        };
        outcome.map(|()| (address, size))
    };
    let request = |depth| Request {
        kind: Some(Kind::Device),
        gpu: Some(gpu.ordinal()),
        bytes: size,
        depth,
    };
    let mut depths = [Depth::Finished, Depth::Caches].into_iter();
    loop {
        let refusal = match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
            outcome => return outcome,
        };
        let (free, total) = result::mem_get_info().unwrap_or_default();
        if let Some(depth) = depths.next().filter(|_| size <= total) {
            reclaim::run(request(depth));
        } else if size > total || pool.is_none() || !take_over(stream, &request(Depth::Finished))? {
            return Err(refusal.context(format_args!(
                "GPU {} has no room for {size} bytes: {free} of its {total} are free",
                gpu.ordinal()
            )));
        }
    }
}

/// Frees one dropped block that queued work still uses, in the order of `stream`, which can then
/// have its memory. It is the stream that waits for that work, as under cudarc, and not the caller.
fn take_over(stream: &Stream, request: &Request) -> Result<bool> {
    let Some((fences, memory)) = watcher::take_unfinished(request) else {
        return Ok(false);
    };
    let block = memory.owner.downcast::<Unused>();
    // If a call below fails, the block is leaked.
    let block = mem::ManuallyDrop::new(*block.expect("dropped device memory is a block"));
    fences.iter().try_for_each(|fence| stream.wait_for(fence))?;
    // SAFETY: all that uses the block is now earlier on this stream.
    unsafe { result::free_async(block.1, stream.raw()) }.named("cuMemFreeAsync")?;
    Ok(true)
}

/// A cudarc slice of `len` elements, made for the queue of `home` by a `call` on any stream of its
/// GPU. `fill` must submit work on the range in that call, which also orders the allocation.
pub(crate) fn new_slice<T>(
    call: &Call,
    home: &Arc<Stream>,
    len: usize,
    fill: impl FnOnce(ByteRange) -> Result<()>,
) -> Result<CudaSlice<T>> {
    let (address, size) = allocate::<T>(call.stream(), len)?;
    // SAFETY: `allocate` makes blocks as cudarc does.
    let slice = unsafe { slice::adopt(home.slice_owner().cudarc(), address, len) };
    // Until work on it is submitted, the owner is not ordered after the allocation.
    let outlast = |_: &Error| drop(call.stream().synchronize());
    let slice = (slice.inspect_err(outlast)).inspect_err(|_| drop(Unused(home.gpu(), address)))?;
    let filled = range_of_new(call, &slice, size).and_then(fill);
    filled.inspect_err(outlast).map(|()| slice)
}

fn range_of_new<'a, T>(call: &Call, slice: &'a CudaSlice<T>, size: usize) -> Result<ByteRange<'a>> {
    // SAFETY: any memory can be viewed as bytes.
    let view = unsafe { slice.transmute(size) }.expect("that is the slice's size");
    let (address, mut uses) = Inspector::get(call.stream().gpu())?.inspect(view, slice.stream());
    uses.is_new = true;
    Ok(ByteRange::new::<T>(address, slice.len(), Tracker::Cudarc(uses)).with(Access::Write))
}

/// A block that no queued work uses. Dropping it frees it.
struct Unused(&'static Gpu, u64);

impl Drop for Unused {
    fn drop(&mut self) {
        let Self(gpu, address) = *self;
        if !gpu.context().has_async_alloc() {
            lock(UNPOOLED.get_or_init(gpu, Mutex::default)).push(address);
        } else if let Ok(_bound) = gpu.bind()
            && let Ok(stream) = Stream::idle(gpu)
        {
            // SAFETY: nothing uses the block.
            let _ = unsafe { result::free_async(address, stream.raw()) };
        }
    }
}

/// An owned block of device memory that `lookup` knows. Dropping it never blocks.
pub(crate) struct DeviceMemory {
    /// 0 exactly when `size` is.
    address: u64,
    size: usize,
    home: Arc<Stream>,
    uses: Uses,
}

impl DeviceMemory {
    /// Room for `len` elements that nothing has written. The context must be current.
    pub(crate) fn new<T>(home: &Arc<Stream>, len: usize) -> Result<Self> {
        let (address, size) = allocate::<T>(home, len)?;
        let memory = Self {
            address,
            size,
            home: home.clone(),
            uses: Uses::default(),
        };
        if size > 0 {
            registry::insert_device(address, size, home.gpu().ordinal());
            // The block exists only from this point of its stream on.
            (memory.uses).add(memory.bytes(), Access::Write, &home.fence()?);
        }
        Ok(memory)
    }

    pub(crate) fn bytes(&self) -> Range<u64> {
        self.address..self.address + self.size as u64
    }

    pub(crate) fn home(&self) -> &Arc<Stream> {
        &self.home
    }

    pub(crate) fn uses(&self) -> &Uses {
        &self.uses
    }

    /// `len` elements from `offset` bytes in, which must lie within the block, for reading.
    #[inline]
    pub(crate) fn range<T>(&self, offset: usize, len: usize) -> ByteRange<'_> {
        debug_assert!(offset + len * size_of::<T>() <= self.size);
        let tracker = Tracker::DeviceBox(&self.uses, &self.home);
        ByteRange::new::<T>(self.address + offset as u64, len, tracker)
    }

    /// Hands the block to cudarc, whose uses of it come after the work that is queued on it.
    pub(crate) fn into_slice<T>(mut self, len: usize) -> Result<CudaSlice<T>> {
        let owner = self.home.slice_owner().clone();
        let call = Call::begin(&owner)?;
        // SAFETY: `allocate` makes blocks as cudarc does, and only one of the two frees this one.
        let slice = unsafe { slice::adopt(owner.cudarc(), self.address, len) }?;
        let handed = range_of_new(&call, &slice, self.size).and_then(|new| {
            let old = self.range::<u8>(0, self.size).with(Access::Write);
            call.submit(&[old, new], |_| Ok(Ending::Tracked.into()))
        });
        match handed {
            Ok(_) => _ = self.unregister(),
            Err(error) => return Err(error).inspect_err(|_| _ = slice.leak()),
        }
        Ok(slice)
    }

    /// Gives up the block, if there is one.
    fn unregister(&mut self) -> Option<(u64, usize)> {
        let (address, size) = (mem::take(&mut self.address), mem::take(&mut self.size));
        (size > 0).then(|| {
            registry::remove_device(address, size);
            (address, size)
        })
    }

    /// Frees `address` behind `work` by the order of the home stream, if that adds no wait to it.
    fn free_in_order(&self, address: u64, work: &mut Outstanding) -> Result<bool> {
        let (home, gpu) = (&self.home, self.home.gpu());
        let _bound = gpu.bind()?;
        work.fence_the_rest()?;
        let mut in_order = gpu.context().has_async_alloc() && !stream::is_capturing(home.raw())?;
        for fence in work.fences.iter().filter(|fence| !home.is_behind(fence)) {
            in_order = in_order && fence.poll()?;
        }
        if in_order {
            // SAFETY: what still uses the block is earlier on this stream.
            unsafe { result::free_async(address, home.raw()) }.named("cuMemFreeAsync")?;
        }
        Ok(in_order)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if driver::usable()
            && let Some((address, bytes)) = self.unregister()
        {
            let (gpu, mut work) = (self.home.gpu(), self.uses.take());
            if self.free_in_order(address, &mut work) != Ok(true) {
                let memory = Retired {
                    owner: Box::new(Unused(gpu, address)),
                    kind: Kind::Device,
                    gpu: Some(gpu.ordinal()),
                    bytes,
                };
                watcher::release_after(work, memory);
            }
        }
    }
}
