//! Peers that are bare driver calls. The calling thread needs a current context.

use std::ffi::{CStr, c_void};
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use anyhow::{Result, ensure};
use cuheap::Piece;
use cuheap::cudarc::driver::{CudaContext, CudaStream, result, sys};
use memmap2::{Advice, MmapMut, MmapRaw};
use rayon::prelude::*;

/// Memory from `cuMemHostAlloc`.
pub struct HostAlloc(*mut [u8]);

impl HostAlloc {
    pub fn new(len: usize) -> Result<Self> {
        // SAFETY: `drop` frees it. Rust sees what the driver returns as initialised.
        let start = unsafe { result::malloc_host(len, sys::CU_MEMHOSTALLOC_PORTABLE) }?;
        Ok(Self(ptr::slice_from_raw_parts_mut(start.cast(), len)))
    }
}

impl Deref for HostAlloc {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it owns these bytes.
        unsafe { &*self.0 }
    }
}

impl DerefMut for HostAlloc {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: it owns these bytes.
        unsafe { &mut *self.0 }
    }
}

impl Drop for HostAlloc {
    fn drop(&mut self) {
        // SAFETY: it came from `malloc_host`, and every copy of it has been waited for.
        _ = unsafe { result::free_host(self.0.cast()) };
    }
}

/// Huge pages that all cores have touched, registered. For many GiB that is far quicker than [`HostAlloc`].
pub struct Registered(MmapRaw);

impl Registered {
    pub fn new(len: usize) -> Result<Self> {
        let mut pages = MmapMut::map_anon(len)?;
        // A kernel with no huge pages refuses the advice, and small ones serve.
        _ = pages.advise(Advice::HugePage);
        pages.par_chunks_mut(4 << 10).for_each(|page| page[0] = 0);
        let pages = MmapRaw::from(pages);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the pages stay mapped until `drop` has unregistered them.
        unsafe { sys::cuMemHostRegister_v2(pages.as_mut_ptr().cast(), len, flags) }.result()?;
        Ok(Self(pages))
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// Where a kernel finds it.
    pub fn device_address(&self) -> Result<u64> {
        let mut address = 0;
        // SAFETY: `address` can be written, and the memory is registered.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, self.start().cast(), 0) }
            .result()?;
        Ok(address)
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: it owns these bytes, and whoever queues work on them waits for it.
        unsafe { slice::from_raw_parts_mut(self.start(), self.0.len()) }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: `new` registered it, and all work on it has been waited for.
        _ = unsafe { sys::cuMemHostUnregister(self.start().cast()) };
    }
}

/// The driver's pool of pinned host memory, set to keep all that it has. It is never destroyed.
pub struct HostPool(sys::CUmemoryPool);

// SAFETY: any thread may use a pool's handle.
unsafe impl Sync for HostPool {}

impl HostPool {
    /// `None` if this driver has no such pools.
    pub fn new() -> Result<Option<Self>> {
        // SAFETY: zeros are the default of every property, and name NUMA node 0.
        let mut properties: sys::CUmemPoolProps = unsafe { mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA;
        let mut pool = ptr::null_mut();
        // SAFETY: the pointers are to live values of the types that the header names.
        unsafe {
            match sys::cuMemPoolCreate(&mut pool, &properties) {
                sys::CUresult::CUDA_ERROR_NOT_SUPPORTED => return Ok(None),
                status => status.result()?,
            }
            never_release(pool)?;
        }
        Ok(Some(Self(pool)))
    }

    pub fn allocate_and_free(&self, size: usize, stream: &CudaStream) -> Result<()> {
        let mut block = 0;
        // SAFETY: the block is freed once, and never used.
        unsafe {
            sys::cuMemAllocFromPoolAsync(&mut block, size, self.0, stream.cu_stream()).result()?;
            Ok(result::free_async(block, stream.cu_stream())?)
        }
    }
}

/// Has cudarc's pool keep freed device memory, as cuheap's does. Otherwise the peer would ask the
/// system for it again after each wait.
pub fn keep_freed_memory(context: &CudaContext) -> Result<()> {
    if context.has_async_alloc() {
        let mut pool = ptr::null_mut();
        // SAFETY: `pool` can be written, and a device's default pool is never destroyed.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
            never_release(pool)?;
        }
    }
    Ok(())
}

/// # Safety
/// `pool` is alive.
unsafe fn never_release(pool: sys::CUmemoryPool) -> Result<()> {
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut threshold = u64::MAX;
    // SAFETY: the caller vouches for the pool, and this attribute is a 64-bit integer.
    Ok(
        unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()) }
            .result()?,
    )
}

/// The base and size of the allocation that holds `address`, or zeros. The driver is asked for what
/// `lookup` tells: kind, base and size.
pub fn pointer_attributes(address: usize) -> Result<(usize, usize)> {
    use sys::CUpointer_attribute::*;
    let mut asked = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut answers = [0usize; 3];
    let mut places = answers
        .each_mut()
        .map(|answer| ptr::from_mut(answer).cast::<c_void>());
    // SAFETY: each place has room for its attribute.
    unsafe {
        sys::cuPointerGetAttributes(3, asked.as_mut_ptr(), places.as_mut_ptr(), address as u64)
    }
    .result()?;
    Ok((answers[1], answers[2]))
}

/// The arguments of a batch of copies, as addresses.
pub struct Batch {
    pub sources: Vec<u64>,
    pub destinations: Vec<u64>,
    pub sizes: Vec<usize>,
}

/// `CUmemcpyAttributes`, with no location hints or flags.
#[repr(C)]
struct CopyAttributes {
    source_access_order: u32,
    rest: [u32; 5],
}

type BatchCall = unsafe extern "C" fn(
    *mut u64,
    *mut u64,
    *mut usize,
    usize,
    *mut CopyAttributes,
    *mut usize,
    usize,
    sys::CUstream,
) -> u32;

impl Batch {
    /// `pieces` of bytes, between the buffers at two addresses.
    pub fn of_pieces(from: u64, to: u64, pieces: &[Piece]) -> Self {
        Self {
            sources: pieces.iter().map(|piece| from + piece.src as u64).collect(),
            destinations: pieces.iter().map(|piece| to + piece.dst as u64).collect(),
            sizes: pieces.iter().map(|piece| piece.len).collect(),
        }
    }

    /// The CUDA 13 call. The one without `_v2` has another argument, and cudarc binds whichever
    /// its build found.
    fn call() -> Option<BatchCall> {
        const SYMBOL: &CStr = c"cuMemcpyBatchAsync_v2";
        static CALL: OnceLock<Option<BatchCall>> = OnceLock::new();
        // SAFETY: only a library that is loaded already is opened, and the type is the header's.
        *CALL.get_or_init(|| unsafe {
            let library = libc::dlopen(
                c"libcuda.so.1".as_ptr(),
                libc::RTLD_LAZY | libc::RTLD_NOLOAD,
            );
            mem::transmute(libc::dlsym(library, SYMBOL.as_ptr()))
        })
    }

    pub fn has_batch_call() -> bool {
        Self::call().is_some()
    }

    /// One `cuMemcpyBatchAsync`, and a wait. `stream` must not be the default one.
    ///
    /// # Safety
    /// The sources can be read, and the destinations written, for as long as this takes.
    pub unsafe fn copy_at_once(&mut self, stream: &CudaStream) -> Result<()> {
        const IN_STREAM_ORDER: u32 = 1;
        let call = Self::call().expect("the caller asked `has_batch_call`");
        let mut attributes = CopyAttributes {
            source_access_order: IN_STREAM_ORDER,
            rest: [0; 5],
        };
        let (to, from) = (self.destinations.as_mut_ptr(), self.sources.as_mut_ptr());
        let (sizes, count, mut first) = (self.sizes.as_mut_ptr(), self.sizes.len(), 0);
        // SAFETY: the caller keeps the pieces until the wait below. One set of attributes serves every
        // copy. The header promises no array to be constant, so all can be written.
        let status = unsafe {
            call(
                to,
                from,
                sizes,
                count,
                &mut attributes,
                &mut first,
                1,
                stream.cu_stream(),
            )
        };
        ensure!(status == 0, "cuMemcpyBatchAsync gave error {status}");
        Ok(stream.synchronize()?)
    }

    /// One copy after another, and a wait.
    ///
    /// # Safety
    /// As for [`copy_at_once`](Self::copy_at_once). The sources are on the host if `upward`, and
    /// otherwise the destinations are.
    pub unsafe fn copy_in_loop(&self, upward: bool, stream: &CudaStream) -> Result<()> {
        for ((&from, &to), &size) in self.sources.iter().zip(&self.destinations).zip(&self.sizes) {
            // SAFETY: the caller keeps the pieces until the wait below, and has said which way they go.
            unsafe {
                match upward {
                    true => result::memcpy_htod_async(
                        to,
                        slice::from_raw_parts(from as *const u8, size),
                        stream.cu_stream(),
                    ),
                    false => result::memcpy_dtoh_async(
                        slice::from_raw_parts_mut(to as *mut u8, size),
                        from,
                        stream.cu_stream(),
                    ),
                }
            }?;
        }
        Ok(stream.synchronize()?)
    }
}

/// One `cuMemcpy2DAsync` of `rows` of `width` bytes, and a wait. Each end is an address and a pitch.
///
/// # Safety
/// As for [`Batch::copy_in_loop`].
pub unsafe fn copy_2d(
    from: (u64, usize),
    to: (u64, usize),
    (rows, width): (usize, usize),
    upward: bool,
    stream: &CudaStream,
) -> Result<()> {
    use sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE as DEVICE, CU_MEMORYTYPE_HOST as HOST};
    let copy = sys::CUDA_MEMCPY2D {
        srcMemoryType: if upward { HOST } else { DEVICE },
        srcHost: from.0 as _,
        srcDevice: from.0,
        srcArray: ptr::null_mut(),
        srcPitch: from.1,
        srcXInBytes: 0,
        srcY: 0,
        dstMemoryType: if upward { DEVICE } else { HOST },
        dstHost: to.0 as _,
        dstDevice: to.0,
        dstArray: ptr::null_mut(),
        dstPitch: to.1,
        dstXInBytes: 0,
        dstY: 0,
        WidthInBytes: width,
        Height: rows,
    };
    // SAFETY: the caller keeps both blocks until the wait below.
    unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream.cu_stream()) }.result()?;
    Ok(stream.synchronize()?)
}
