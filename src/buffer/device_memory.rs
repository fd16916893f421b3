//! Untyped device memory, from a driver pool that keeps what is freed.

use std::ffi::c_void;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};
use std::{mem, ptr};

use cudarc::driver::{CudaSlice, result, sys};

use super::Region;
use crate::order::{Access, Gpu, PerGpu, Stream, Uses, Work, watcher};
use crate::{Error, ErrorKind, Result, driver, registry};

/// What the driver's allocations are aligned to.
const ALIGNMENT: usize = 256;

/// Each has a pool of its own. cudarc may free a slice under a kernel that left no events, and only
/// the calls that make slices wait for such kernels before they write.
#[derive(Clone, Copy)]
enum Holder {
    Box,
    CudarcSlice,
}

static POOLS: [PerGpu<usize>; 2] = [const { PerGpu::new() }; 2];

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
fn pool(gpu: &'static Gpu, holder: Holder) -> Result<sys::CUmemoryPool> {
    static CACHE: Once = Once::new();
    CACHE.call_once(|| watcher::add_cache(trim_pools));
    watcher::note_cache_use();

    let pool = POOLS[holder as usize].get_or_try_init(gpu, || {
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
        unsafe { sys::cuMemPoolCreate(&mut pool, properties.as_ptr()) }.result()?;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut keep = u64::MAX;
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast::<c_void>()) }
            .result()?;
        Ok(pool as usize)
    })?;
    Ok(*pool as sys::CUmemoryPool)
}

fn trim_pools() {
    for (gpu, &pool) in POOLS.iter().flat_map(PerGpu::all) {
        if let Ok(_bound) = gpu.bind() {
            // The pool hands back only the frees that the host has seen to be complete.
            let _ = Stream::idle(gpu).and_then(Stream::synchronize);
            // SAFETY: pools are never destroyed.
            let _ = unsafe { sys::cuMemPoolTrimTo(pool as sys::CUmemoryPool, 0) };
        }
    }
}

/// Allocates `len` elements in the order of `stream`, whose context must be current.
fn allocate<T>(stream: &Stream, len: usize, holder: Holder) -> Result<(u64, usize)> {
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
    let gpu = stream.gpu();
    let pool = (gpu.context().has_async_alloc().then(|| pool(gpu, holder))).transpose()?;
    let attempt = || {
        let mut address = 0;
        // SAFETY: the out-pointer and the handles are valid.
        let outcome = unsafe {
            match pool {
                Some(pool) => sys::cuMemAllocFromPoolAsync(&mut address, size, pool, stream.raw()),
                None => sys::cuMemAlloc_v2(&mut address, size),
            }
        };
        match outcome {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            _ => outcome.result().map(|()| Some((address, size))),
        }
    };
    if let Some(block) = attempt()? {
        return Ok(block);
    }
    watcher::reclaim(true);
    attempt()?.ok_or_else(|| {
        let (free, total) = result::mem_get_info().unwrap_or_default();
        Error::new(
            ErrorKind::OutOfMemory,
            format_args!(
                "GPU {} has no room for {size} bytes: {free} of its {total} are free",
                gpu.ordinal()
            ),
        )
    })
}

/// A cudarc slice of `len` elements that nothing has written. The context must be current.
pub(crate) fn allocate_slice<T>(stream: &Stream, len: usize) -> Result<CudaSlice<T>> {
    stream.cudarc().context().check_err()?;
    let (address, _) = allocate::<T>(stream, len, Holder::CudarcSlice)?;
    into_slice(stream, address, len).inspect_err(|_| {
        let _ = stream.synchronize();
        drop(Unused(stream.gpu(), address));
    })
}

/// Hands `address` to cudarc, unless this fails.
fn into_slice<T>(stream: &Stream, address: u64, len: usize) -> Result<CudaSlice<T>> {
    // SAFETY: the block holds `len` elements, and was allocated as cudarc's drop expects.
    let upgrade = || unsafe { stream.cudarc().upgrade_device_ptr(address, len) };
    // cudarc unwraps the creation of the slice's events.
    panic::catch_unwind(AssertUnwindSafe(upgrade)).map_err(|_| {
        let unknown = sys::CUresult::CUDA_ERROR_UNKNOWN as u32;
        Error::new(
            ErrorKind::Driver(unknown),
            "the CUDA driver would not create the events of a new slice",
        )
    })
}

/// A block that no queued work uses. Dropping it frees it.
struct Unused(&'static Gpu, u64);

impl Drop for Unused {
    fn drop(&mut self) {
        let Self(gpu, address) = *self;
        let Ok(_bound) = gpu.bind() else { return };
        if !gpu.context().has_async_alloc() {
            // SAFETY: nothing uses the block.
            let _ = unsafe { result::free_sync(address) };
        } else if let Ok(stream) = Stream::idle(gpu) {
            // SAFETY: as above.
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
        let (address, size) = allocate::<T>(home, len, Holder::Box)?;
        let memory = Self {
            address,
            size,
            home: home.clone(),
            uses: Uses::default(),
        };
        if size > 0 {
            registry::insert_device(address, size, home.gpu().ordinal());
            // The block exists only from this point of its stream on.
            let allocated = Work::Fenced(home.fence()?);
            memory.uses.add(memory.bytes(), Access::Write, allocated);
        }
        Ok(memory)
    }

    pub(crate) fn bytes(&self) -> Range<u64> {
        self.address..self.address + self.size as u64
    }

    pub(crate) fn home(&self) -> &Arc<Stream> {
        &self.home
    }

    /// `len` elements from `offset` bytes in, which must lie within the block.
    pub(crate) fn region<T>(&self, offset: usize, len: usize) -> Region<'_> {
        debug_assert!(offset + len * size_of::<T>() <= self.size);
        Region {
            address: self.address + offset as u64,
            len,
            element_size: size_of::<T>(),
            uses: &self.uses,
            home: Some(&self.home),
        }
    }

    /// Hands the block to cudarc, once its queued work has ended.
    pub(super) fn into_slice<T>(mut self, len: usize) -> Result<CudaSlice<T>> {
        let _bound = self.home.gpu().bind()?;
        self.home.refuse_capture()?;
        self.uses.wait(self.bytes(), Access::Write)?;
        let slice = into_slice(&self.home, self.address, len)?;
        self.unregister();
        Ok(slice)
    }

    /// Gives up the block, if there is one.
    fn unregister(&mut self) -> Option<u64> {
        let (address, size) = (mem::take(&mut self.address), mem::take(&mut self.size));
        (size > 0).then(|| {
            registry::remove_device(address, size);
            address
        })
    }

    /// Frees `address` behind `work` by the order of the home stream, if that adds no wait to it.
    fn free_in_order(&self, address: u64, work: &mut [Work]) -> Result<bool> {
        let gpu = self.home.gpu();
        let _bound = gpu.bind()?;
        let mut in_order = gpu.context().has_async_alloc() && !self.home.is_capturing()?;
        for work in work.iter_mut().filter(|work| !work.is_on(&self.home)) {
            work.pin_down()?;
            in_order &= matches!(work, Work::Fenced(fence) if fence.poll()?);
        }
        if in_order {
            // SAFETY: what still uses the block is earlier on this stream.
            unsafe { result::free_async(address, self.home.raw()) }?;
        }
        Ok(in_order)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if driver::usable()
            && let Some(address) = self.unregister()
        {
            let mut work = self.uses.take();
            if self.free_in_order(address, &mut work) != Ok(true) {
                watcher::release_after(work, Unused(self.home.gpu(), address));
            }
        }
    }
}
