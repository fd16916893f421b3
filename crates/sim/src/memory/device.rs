//! Device memory: addresses that fault on the CPU, with the bytes kept elsewhere.

use std::sync::Arc;

use super::mapping::Mapping;
use super::space::{Pages, Region, allocating_context, await_release, release};
use crate::abi::Memory;
use crate::context::Context;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::{settings, state};

const ALIGNMENT: usize = 512;
const SLAB_BYTES: usize = 2 << 20;

/// Small blocks lie side by side and share pages, as on a GPU.
pub struct Slab {
    pages: Arc<Pages>,
    used: usize,
}

fn pages(len: usize) -> Result<Arc<Pages>> {
    let back = Some(Mapping::private(len)?.absent_after_fork());
    Ok(Arc::new(Pages {
        front: Mapping::inaccessible(len)?,
        back,
    }))
}

/// Takes `len` bytes of a GPU's memory, and returns their pages and offset.
fn reserve(gpu: usize, len: usize) -> Result<(Arc<Pages>, usize)> {
    let memory = &mut state::lock().memory;
    let taken = memory.taken.entry(gpu).or_default();
    require(
        len <= settings::device_bytes().saturating_sub(*taken),
        Error::OUT_OF_MEMORY,
    )?;
    let place = if len > SLAB_BYTES / 8 {
        (pages(len + ALIGNMENT)?, ALIGNMENT)
    } else {
        let slab = match &mut memory.slab {
            Some(slab) if slab.used + len <= SLAB_BYTES => slab,
            full => full.insert(Slab {
                pages: pages(SLAB_BYTES)?,
                used: 0,
            }),
        };
        let offset = slab.used;
        slab.used += len.next_multiple_of(ALIGNMENT);
        (slab.pages.clone(), offset)
    };
    *taken += len;
    Ok(place)
}

/// A new block, which the caller must enter in the address space.
pub(super) fn allocate(context: &Context, gpu: usize, len: usize) -> Result<Region> {
    let (pages, offset) = reserve(gpu, len).or_else(|_| {
        // Under pressure the driver takes back what its pools hold.
        let pending = state::lock().pending_pool_frees();
        pending.iter().for_each(crate::work::Mark::wait);
        state::lock().empty_pools();
        reserve(gpu, len)
    })?;
    Ok(Region {
        gpu,
        ..Region::fresh(Memory::Device, context, pages, offset, len)
    })
}

driver_calls! {
    fn cuMemAlloc_v2(out: Out<usize>, len: usize) {
        let context = allocating_context()?;
        require(len > 0, Error::INVALID_VALUE)?;
        let region = allocate(&context, context.gpu, len)?;
        out.set(state::lock().memory.insert(region).start)
    }

    fn cuMemFree_v2(address: usize) {
        let context = allocating_context()?;
        if address == 0 {
            return Ok(());
        }
        let pooled = state::lock().pool_block(address);
        match pooled {
            Some(region) => {
                await_release(&region, &context)?;
                region.dirty();
                state::lock().return_to_pool(region, None)
            }
            None => release(address, &[Memory::Device, Memory::Managed], &context),
        }
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let driver = state::lock();
        let taken = driver
            .memory
            .taken
            .get(&driver.current()?.gpu)
            .copied()
            .unwrap_or(0);
        free.set(settings::device_bytes().saturating_sub(taken))?;
        total.set(settings::device_bytes())
    }
}
