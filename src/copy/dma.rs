//! The driver calls that move bytes. They only queue work, and the context must be current.

use std::alloc::Layout;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUresult};
use smallvec::SmallVec;

use super::shape::{Direction, Rows, Run, Shape};
use super::strategy::is_scattered;
use crate::backing::{self, Ask, Memory};
use crate::error::Named;
use crate::gpu::{Call, Gpu, PerGpu, Stream};
use crate::heap::Allocation;
use crate::{Kind, Result};

/// The most that one block of the copy kernel is given, so that long runs spread over the GPU.
const BLOCK_BYTES: usize = 16 << 10;
/// As in `copy_pieces.cu`.
const BLOCK_THREADS: u32 = 256;

/// The copy kernel of each context that has loaded it, or `None` where it never will.
static KERNELS: PerGpu<Option<usize>> = PerGpu::new();

/// Pinned memory that queued work reads or writes, to be kept until that work has ended.
#[derive(Default)]
pub(super) struct Scratch {
    blocks: SmallVec<[Allocation; 1]>,
    /// A block of which the work uses only a part.
    shared: Option<Arc<Allocation>>,
    size: usize,
}

impl Scratch {
    /// The host and GPU addresses of `size` more pinned bytes, if they can be had.
    pub(super) fn pin(&mut self, size: usize) -> Option<(u64, u64)> {
        let (block, dma) = pin(size)?;
        let host = block.ptr().as_ptr() as u64;
        self.blocks.push(block);
        self.size += size;
        Some((host, dma))
    }

    /// Keeps `block`, of which the work uses `size` bytes. A copy has at most one such block.
    pub(super) fn share(&mut self, block: Arc<Allocation>, size: usize) {
        debug_assert!(self.shared.is_none());
        self.shared = Some(block);
        self.size += size;
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }
}

/// `size` pinned bytes, and the address by which the GPU knows them.
pub(super) fn pin(size: usize) -> Option<(Allocation, u64)> {
    let layout = Layout::from_size_align(size, 64).ok()?;
    let block = Allocation::new(Kind::Pinned, layout, false).ok()?;
    let address = block.ptr().as_ptr() as u64;
    let stretch = backing::classify(address, size, Ask::Registry);
    (stretch.memory == Memory::Pinned).then(|| (block, stretch.driver_address(address)))
}

pub(super) fn has_kernel(gpu: &Gpu) -> bool {
    matches!(KERNELS.get(gpu), Some(Some(_)))
}

/// Copies by the copy engine, between memory that the GPU reaches on both sides. That may be pageable
/// if the GPU shares the host's page tables.
///
/// # Safety
/// The memory stays valid until the stream has passed this point.
#[inline]
pub(super) unsafe fn direct(stream: &Stream, shape: &Shape) -> Result<()> {
    if let Shape::Rows(rows) = shape {
        // SAFETY: the caller keeps the rows' memory until the stream has passed.
        match unsafe { copy_rows(stream, rows) } {
            // The driver refuses some pitches, before it queues anything.
            CUresult::CUDA_ERROR_INVALID_VALUE => {}
            outcome => return outcome.named("cuMemcpy2DAsync"),
        }
    }
    // SAFETY: the caller keeps the shape's memory until the stream has passed.
    unsafe { by_copy_engine(stream, shape) }
}

/// As [`direct`], between device memory, where a kernel moves scattered runs.
///
/// # Safety
/// The memory stays valid, and `scratch` alive, until the stream has passed this point.
#[inline]
pub(super) unsafe fn within_gpu(
    stream: &Stream,
    shape: &Shape,
    scratch: &mut Scratch,
) -> Result<()> {
    // SAFETY: each call copies the whole shape, whose memory and scratch the caller keeps.
    unsafe {
        match shape {
            Shape::Runs(runs) if runs.len() <= 1 => by_copy_engine(stream, shape),
            Shape::Runs(runs) => copy_runs(stream, runs, scratch),
            Shape::Rows(rows) => match copy_rows(stream, rows) {
                CUresult::CUDA_ERROR_INVALID_VALUE => copy_runs(stream, &rows.runs(), scratch),
                outcome => outcome.named("cuMemcpy2DAsync"),
            },
        }
    }
}

/// The kernel reads its table, of 24 bytes a block, from pinned memory. A DMA of the table could have
/// to wait for another stream's long upload.
///
/// # Safety
/// As for [`within_gpu`].
unsafe fn copy_runs(stream: &Stream, runs: &[Run], scratch: &mut Scratch) -> Result<()> {
    if is_scattered(runs.len(), runs.iter().map(|run| run.len).sum()) {
        let blocks = runs
            .iter()
            .map(|run| run.len.div_ceil(BLOCK_BYTES))
            .sum::<usize>();
        if let Some(&Some(kernel)) = KERNELS.get(stream.gpu())
            && let Ok(grid) = i32::try_from(blocks)
            && let Some((table, mut table_on_gpu)) = scratch.pin(blocks * size_of::<Run>())
        {
            let pieces = runs.iter().flat_map(|run| {
                let offsets = (0..run.len).step_by(BLOCK_BYTES);
                offsets.map(|offset| run.part(offset, BLOCK_BYTES.min(run.len - offset)))
            });
            for (index, piece) in pieces.enumerate() {
                // SAFETY: the table is new, aligned, and has room for every piece.
                unsafe { (table as *mut Run).add(index).write(piece) };
            }
            let (grid, block) = ((grid as u32, 1, 1), (BLOCK_THREADS, 1, 1));
            let arguments = &mut [(&raw mut table_on_gpu).cast::<c_void>()];
            // SAFETY: the kernel touches only the table and the runs in it.
            return unsafe {
                result::launch_kernel(kernel as _, grid, block, 0, stream.raw(), arguments)
            }
            .named("cuLaunchKernel");
        }
    }
    // SAFETY: the caller keeps the runs' memory until the stream has passed.
    unsafe { by_copy_engine(stream, &Shape::Runs(runs.into())) }
}

/// As [`direct`], with one DMA for each run.
///
/// # Safety
/// The memory stays valid until the stream has passed this point.
#[inline]
pub(super) unsafe fn by_copy_engine(stream: &Stream, shape: &Shape) -> Result<()> {
    // SAFETY: each run is a part of the shape, whose memory the caller keeps.
    for_each_run(shape, "cuMemcpyAsync", |run| unsafe {
        sys::cuMemcpyAsync(run.dst, run.src, run.len, stream.raw())
    })
}

/// Loads the copy kernel, if it is still missing and no work is to be seen on the GPU.
///
/// Loading a module waits for every running kernel, so no copy may do it. Without the kernel, pieces
/// go by the copy engine, which is slower but as right.
pub(super) fn load_kernel_if_idle(stream: &Stream) {
    const PTX: &str = concat!(include_str!("copy_pieces.ptx"), "\0");
    /// No code for this GPU, bad PTX, no compiler, too new a PTX version, and a disabled compiler.
    const NO_JIT: [u32; 5] = [209, 218, 221, 222, 223];

    let load = || {
        // SAFETY: the text ends with a NUL.
        let module = match unsafe { result::module::load_data(PTX.as_ptr().cast()) } {
            Err(error) if NO_JIT.contains(&(error.0 as u32)) => return Ok(None),
            module => module?,
        };
        // SAFETY: the module is never unloaded.
        let kernel = unsafe { result::module::get_function(module, c"cuheap_copy_pieces".into()) }?;
        Ok(Some(kernel as usize))
    };
    if KERNELS.get(stream.gpu()).is_none()
        && let Ok(_call) = Call::begin(stream)
        && !stream.is_busy()
        && Stream::defaults_are_idle()
    {
        let _ = KERNELS.get_or_try_init(stream.gpu(), load);
    }
}

/// # Safety
/// As for [`direct`].
unsafe fn copy_rows(stream: &Stream, rows: &Rows) -> CUresult {
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: ptr::null(),
        srcDevice: rows.first.src,
        srcArray: ptr::null_mut(),
        srcPitch: rows.src_pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: ptr::null_mut(),
        dstDevice: rows.first.dst,
        dstArray: ptr::null_mut(),
        dstPitch: rows.dst_pitch,
        WidthInBytes: rows.first.len,
        Height: rows.count,
    };
    // SAFETY: the caller keeps the rows' memory until the stream has passed.
    unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream.raw()) }
}

#[inline]
fn for_each_run(
    shape: &Shape,
    call: &'static str,
    mut copy: impl FnMut(Run) -> CUresult,
) -> Result<()> {
    let copied = match shape {
        Shape::Runs(runs) => runs.iter().try_for_each(|&run| copy(run).result()),
        Shape::Rows(rows) => (0..rows.count).try_for_each(|row| copy(rows.row(row)).result()),
    };
    copied.named(call)
}

/// Leaves pageable memory to the driver, which may read it before the stream gets this far.
///
/// # Safety
/// The memory stays valid until the stream has passed this point.
pub(super) unsafe fn pageable(stream: &Stream, shape: &Shape, direction: Direction) -> Result<()> {
    let call = match direction {
        Direction::Up => "cuMemcpyHtoDAsync",
        Direction::Down => "cuMemcpyDtoHAsync",
    };
    // SAFETY: each run is a part of the shape, whose memory the caller keeps.
    for_each_run(shape, call, |Run { src, dst, len }| unsafe {
        match direction {
            Direction::Up => sys::cuMemcpyHtoDAsync_v2(dst, src as _, len, stream.raw()),
            Direction::Down => sys::cuMemcpyDtoHAsync_v2(dst as _, src, len, stream.raw()),
        }
    })
}

/// # Safety
/// The memory stays valid until the stream has passed this point.
pub(super) unsafe fn between_gpus(
    stream: &Stream,
    shape: &Shape,
    src: &Gpu,
    dst: &Gpu,
) -> Result<()> {
    // SAFETY: each run is a part of the shape, whose memory the caller keeps.
    for_each_run(shape, "cuMemcpyPeerAsync", |run| unsafe {
        sys::cuMemcpyPeerAsync(
            run.dst,
            dst.raw(),
            run.src,
            src.raw(),
            run.len,
            stream.raw(),
        )
    })
}
