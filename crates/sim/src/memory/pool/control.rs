//! Making, choosing and tuning pools.

use super::Pool;
use crate::abi::Place;
use crate::device::ordinal;
use crate::entry::{AnyOut, Out};
use crate::error::{Error, Result, require};
use crate::memory::managed::Location;
use crate::settings::PLATFORM;
use crate::state::{self, Handle, Handles};

const RELEASE_THRESHOLD: u32 = 4;
const MAX_POOL_SIZE: u32 = 13;
/// The CUDA version that gave pools a maximum size. Before it, those bytes had to be zero.
const MAX_SIZE_SINCE: i32 = 12020;
const MAX_SIZE_TOLD_SINCE: i32 = 13020;

/// The start of a `CUmemPoolProps`.
#[repr(C)]
struct Properties {
    allocation_type: u32,
    handle_types: u32,
    location: Location,
    security_attributes: usize,
    max_size: usize,
}

fn gpu_with_pools(device: i32) -> Result<usize> {
    require(PLATFORM.has_pools, Error::NOT_SUPPORTED).and(ordinal(device))
}

driver_calls! {
    fn cuDeviceGetDefaultMemPool(out: Out<Handle>, device: i32) {
        out.set(state::lock().default_pool(gpu_with_pools(device)?))
    }

    fn cuDeviceGetMemPool(out: Out<Handle>, device: i32) {
        out.set(state::lock().current_pool(gpu_with_pools(device)?))
    }

    fn cuDeviceSetMemPool(device: i32, chosen: Handle) {
        let (gpu, pools) = (gpu_with_pools(device)?, &mut state::lock().pools);
        require(pools.find(chosen)?.gpu == gpu, Error::INVALID_VALUE)?;
        for (&handle, pool) in pools.iter_mut().filter(|(_, pool)| pool.gpu == gpu) {
            pool.is_current = handle == chosen;
        }
        Ok(())
    }

    fn cuMemPoolCreate(out: Out<Handle>, properties: Option<&Properties>) {
        let properties = properties
            .filter(|it| it.allocation_type == 1)
            .ok_or(Error::INVALID_VALUE)?;
        let Place::Gpu(gpu) = properties.location.place()? else {
            return Err(Error::NOT_SUPPORTED);
        };
        require(PLATFORM.has_pools, Error::NOT_SUPPORTED)?;
        let max_size = Some(properties.max_size).filter(|&size| size > 0);
        let knows_max_size = PLATFORM.release.cuda_version >= MAX_SIZE_SINCE;
        require(max_size.is_none() || knows_max_size, Error::INVALID_VALUE)?;
        out.set(state::lock().pools.add(Pool {
            gpu,
            max_size,
            ..Pool::default()
        }))
    }

    // The entry stays, since blocks may outlive their pool, but it keeps none from now on.
    fn cuMemPoolDestroy(pool: Handle) {
        let mut driver = state::lock();
        let pool = driver.pools.find(pool)?;
        require(!pool.is_default, Error::INVALID_VALUE)?;
        (pool.is_current, pool.release_threshold) = (false, 0);
        driver.shrink_pools();
        Ok(())
    }

    fn cuMemPoolTrimTo(pool: Handle, keep: usize) {
        let mut driver = state::lock();
        driver.pools.find(pool)?;
        driver.trim_pools(|handle, _| if handle == pool { keep } else { usize::MAX });
        Ok(())
    }

    fn cuMemPoolSetAttribute(pool: Handle, id: u32, value: *const usize) {
        let mut driver = state::lock();
        let pool = driver.pools.find(pool)?;
        require(!value.is_null(), Error::INVALID_VALUE)?;
        match id {
            // The reuse policies only permit; no program may count on their effect.
            1..=3 => {}
            // SAFETY: this attribute's value has 64 bits.
            RELEASE_THRESHOLD => pool.release_threshold = unsafe { value.read_unaligned() },
            6 => pool.reserved.high = pool.reserved.now,
            8 => pool.used.high = pool.used.now,
            _ => return Err(Error::INVALID_VALUE),
        }
        Ok(())
    }

    fn cuMemPoolGetAttribute(pool: Handle, id: u32, out: AnyOut) {
        let mut driver = state::lock();
        let pool = driver.pools.find(pool)?;
        match id {
            1..=3 => out.set(1i32),
            RELEASE_THRESHOLD => out.set(pool.release_threshold),
            5 => out.set(pool.reserved.now),
            6 => out.set(pool.reserved.high),
            7 => out.set(pool.used.now),
            8 => out.set(pool.used.high),
            MAX_POOL_SIZE if PLATFORM.release.cuda_version >= MAX_SIZE_TOLD_SINCE => {
                out.set(pool.max_size.unwrap_or(0))
            }
            _ => Err(Error::INVALID_VALUE),
        }
    }
}
