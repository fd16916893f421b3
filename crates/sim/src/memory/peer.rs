//! One GPU's access to another's memory. A pool's blocks follow the pool's grants, and all others
//! follow their context's.

use super::managed::Location;
use super::space::Region;
use crate::abi::{Memory, Place};
use crate::context::Context;
use crate::device::ordinal;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::settings::PLATFORM;
use crate::state::{self, Driver, Handle, Handles};

const NO_ACCESS: u32 = 0;
const READ_WRITE: u32 = 3;

/// A `CUmemAccessDesc`.
#[repr(C)]
struct Grant {
    location: Location,
    flags: u32,
}

fn are_peers(gpu: usize, other: usize) -> bool {
    PLATFORM.has_peers && gpu != other
}

fn gpu_at(location: Option<&Location>) -> Result<usize> {
    match location.map(|location| location.place()).transpose()? {
        Some(Place::Gpu(gpu)) => Ok(gpu),
        _ => Err(Error::INVALID_VALUE),
    }
}

impl Driver {
    /// Whether a kernel of `context` can use `region`.
    pub fn is_reachable(&self, region: &Region, context: &Context) -> bool {
        let is_granted = || match self.pools.get(&region.owner) {
            Some(pool) => pool.peers.contains(&context.gpu),
            None => self.peer_access.contains(&(context.handle, region.owner)),
        };
        region.memory != Memory::Device || region.gpu == context.gpu || is_granted()
    }
}

driver_calls! {
    fn cuDeviceCanAccessPeer(out: Out<i32>, device: i32, peer: i32) {
        out.set(are_peers(ordinal(device)?, ordinal(peer)?).into())
    }

    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) {
        let mut driver = state::lock();
        let context = driver.current()?;
        let peer_gpu = driver.contexts.get(&peer).ok_or(Error::INVALID_CONTEXT)?.gpu;
        require(flags == 0, Error::INVALID_VALUE)?;
        require(are_peers(context.gpu, peer_gpu), Error::PEER_ACCESS_UNSUPPORTED)?;
        let is_new = driver.peer_access.insert((context.handle, peer));
        require(is_new, Error::PEER_ACCESS_ALREADY_ENABLED)
    }

    fn cuCtxDisablePeerAccess(peer: Handle) {
        let mut driver = state::lock();
        let pair = (driver.current()?.handle, peer);
        require(driver.peer_access.remove(&pair), Error::PEER_ACCESS_NOT_ENABLED)
    }

    fn cuMemPoolSetAccess(pool: Handle, grants: *const Grant, count: usize) {
        let mut driver = state::lock();
        let pool = driver.pools.find(pool)?;
        require(!grants.is_null(), Error::INVALID_VALUE)?;
        // SAFETY: the caller gave `count` of them.
        for grant in unsafe { std::slice::from_raw_parts(grants, count) } {
            match (gpu_at(Some(&grant.location))?, grant.flags) {
                (gpu, READ_WRITE) if gpu == pool.gpu => {}
                (gpu, _) if !are_peers(gpu, pool.gpu) => return Err(Error::INVALID_DEVICE),
                (gpu, READ_WRITE) => _ = pool.peers.insert(gpu),
                (gpu, NO_ACCESS) => _ = pool.peers.remove(&gpu),
                _ => return Err(Error::INVALID_VALUE),
            }
        }
        Ok(())
    }

    fn cuMemPoolGetAccess(out: Out<u32>, pool: Handle, location: Option<&Location>) {
        let (mut driver, gpu) = (state::lock(), gpu_at(location)?);
        let pool = driver.pools.find(pool)?;
        let has_access = gpu == pool.gpu || pool.peers.contains(&gpu);
        out.set(if has_access { READ_WRITE } else { NO_ACCESS })
    }
}
