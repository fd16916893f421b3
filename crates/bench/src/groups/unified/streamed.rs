//! The peers of a sweep, which use only cudarc and pinned memory, and the check that all sweeps share.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cuheap::bytemuck::cast_slice_mut;
use cuheap::cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaSlice, CudaStream, DevicePtr, PushKernelArg, result,
};
use cuheap_support::kernels;
use rayon::prelude::*;

use super::GRID;
use crate::gpu::chunks;
use crate::gpu::raw::Registered;
use crate::harness::timing::{median, timed};

/// One block is uploaded, one is worked on, one is downloaded, and one is spare.
const SLOTS: usize = 4;
const PASSES: usize = 3;

/// A kernel on each `block` of `len` elements in turn.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub len: usize,
    pub block: usize,
    pub writes: bool,
}

impl Sweep {
    pub fn blocks(self) -> impl Iterator<Item = Range<usize>> {
        chunks(self.len, self.block)
    }

    /// What a pass adds to each element.
    pub fn step(self) -> u32 {
        self.writes.into()
    }
}

pub fn count_from(first: usize, elements: &mut [u32]) {
    let elements = elements.par_iter_mut().enumerate();
    elements.for_each(|(index, element)| *element = (first + index) as u32);
}

/// The sweeps' kernel counts the elements that have their due value, so every pass is checked in full.
pub struct Checker {
    pub kernel: CudaFunction,
    pub counter_address: u64,
    counter: CudaSlice<u64>,
}

impl Checker {
    fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let counter = stream.alloc_zeros(1)?;
        let counter_address = counter.device_ptr(stream).0;
        Ok(Self {
            kernel: kernels::load(stream.context(), "count_and_add_u32"),
            counter_address,
            counter,
        })
    }

    fn count(&self) -> Result<u64> {
        let count = self.counter.stream().clone_dtoh(&self.counter)?;
        self.counter.stream().synchronize()?;
        Ok(count[0])
    }

    /// The seconds from the start of `queue_pass` until every stream is idle.
    pub fn time_pass(&self, sweep: Sweep, queue_pass: impl FnOnce() -> Result<()>) -> Result<f64> {
        let before = self.count()?;
        let ((), time) = timed(|| {
            let queued = queue_pass();
            self.counter.context().synchronize()?;
            queued
        })?;
        let (right, len) = (self.count()? - before, sweep.len as u64);
        ensure!(right == len, "WRONG RESULT: {right} of {len} are right");
        Ok(time.as_secs_f64())
    }
}

/// Device memory for one block, and the ends of the three things that are done to it.
struct Slot {
    memory: CudaSlice<u32>,
    filled: CudaEvent,
    used: CudaEvent,
    emptied: CudaEvent,
}

pub struct Peers {
    pub checker: Checker,
    host: Registered,
    /// What has been added to each element of `host` that the sweeps cover.
    added: u32,
    slots: Vec<Slot>,
    up: Arc<CudaStream>,
    compute: Arc<CudaStream>,
    down: Arc<CudaStream>,
}

impl Peers {
    pub fn new(len: usize, block: usize) -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: the slots' own events order their uses, and every pass ends with a wait.
        unsafe { context.disable_event_tracking() };
        let compute = context.new_stream()?;
        let slot = |_| {
            Ok(Slot {
                memory: compute.alloc_zeros(block)?,
                filled: context.new_event(None)?,
                used: context.new_event(None)?,
                emptied: context.new_event(None)?,
            })
        };
        Ok(Self {
            slots: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            checker: Checker::new(&compute)?,
            host: Registered::new(len * size_of::<u32>())?,
            added: 0,
            up: context.new_stream()?,
            down: context.new_stream()?,
            compute,
        })
    }

    /// The seconds for a pass that streams every block, and for one on the pinned memory in place.
    pub fn time(&mut self, sweep: Sweep) -> Result<[f64; 2]> {
        count_from(0, &mut cast_slice_mut(self.host.bytes_mut())[..sweep.len]);
        self.added = 0;
        let mut times = [[0.0; PASSES]; 2];
        for pass in 0..PASSES {
            for (way, times) in [Self::stream, Self::in_place].iter().zip(&mut times) {
                times[pass] = self.checker.time_pass(sweep, || way(self, sweep))?;
                self.added += sweep.step();
            }
        }
        Ok(times.map(median))
    }

    fn stream(&self, sweep: Sweep) -> Result<()> {
        let Self {
            up, compute, down, ..
        } = self;
        for (part, slot) in sweep.blocks().zip(self.slots.iter().cycle()) {
            let address = slot.memory.device_ptr(compute).0;
            let start = self.host.start().cast::<u32>().wrapping_add(part.start);
            let host = std::ptr::slice_from_raw_parts_mut(start, part.len());
            up.wait(&slot.emptied)?;
            // SAFETY: the slot has room for the block, which lies in `host`. Both outlive the pass.
            unsafe { result::memcpy_htod_async(address, &*host, up.cu_stream()) }?;
            slot.filled.record(up)?;
            compute.wait(&slot.filled)?;
            // SAFETY: the slot holds the block.
            unsafe { self.launch(sweep, part, address) }?;
            slot.used.record(compute)?;
            down.wait(&slot.used)?;
            if sweep.writes {
                // SAFETY: the host leaves the block alone until the pass has ended.
                unsafe { result::memcpy_dtoh_async(&mut *host, address, down.cu_stream()) }?;
            }
            slot.emptied.record(down)?;
        }
        Ok(())
    }

    fn in_place(&self, sweep: Sweep) -> Result<()> {
        // SAFETY: `time` has shown that the sweep lies within the pinned memory.
        unsafe { self.launch(sweep, 0..sweep.len, self.host.device_address()?) }
    }

    /// # Safety
    /// A kernel can read and write as many elements at `address` as `part` has, until the pass has ended.
    unsafe fn launch(&self, sweep: Sweep, part: Range<usize>, address: u64) -> Result<()> {
        let (len, step) = (part.len(), sweep.step());
        let first = self.added.wrapping_add(part.start as u32);
        let mut launch = self.compute.launch_builder(&self.checker.kernel);
        launch.arg(&len).arg(&first).arg(&step).arg(&address);
        // SAFETY: the kernel takes these, and the caller vouches for the elements.
        unsafe { launch.arg(&self.checker.counter_address).launch(GRID) }?;
        Ok(())
    }
}
