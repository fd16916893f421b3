//! Stream-ordered allocation. A stream gets a block back as soon as it has queued the free, and the
//! free dirties the block when it runs, so a use that is not ordered before it reads wrong data.

mod control;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::device;
use super::space::Region;
use crate::abi::Memory;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::settings::PLATFORM;
use crate::state::{self, Driver, Handle, Handles};
use crate::work::{Mark, Op};

/// Blocks are reused whole, so a pool that has this much lying idle lets some go before it grows.
const MOST_IDLE_BYTES: usize = 1 << 30;

struct FreeBlock {
    region: Arc<Region>,
    /// Where its free stands in a stream.
    free: Option<Mark>,
}

impl FreeBlock {
    fn is_idle(&self) -> bool {
        self.free.as_ref().is_none_or(Mark::is_done)
    }
}

#[derive(Default)]
pub struct Pool {
    pub(super) gpu: usize,
    /// The other GPUs that may use its blocks.
    pub(super) peers: BTreeSet<usize>,
    is_default: bool,
    /// Whether `cuMemAllocAsync` on its GPU draws from it.
    is_current: bool,
    release_threshold: usize,
    /// The most that it may reserve, if there is a limit.
    max_size: Option<usize>,
    /// Oldest first.
    free: Vec<FreeBlock>,
    /// The addresses of the blocks in `free`.
    free_starts: BTreeSet<usize>,
    /// The bytes of the blocks in use, and of those with the free ones.
    used: Gauge,
    reserved: Gauge,
}

#[derive(Default)]
struct Gauge {
    now: usize,
    high: usize,
}

impl Gauge {
    fn add(&mut self, bytes: usize) {
        self.now += bytes;
        self.high = self.high.max(self.now);
    }
}

impl Driver {
    fn default_pool(&mut self, gpu: usize) -> Handle {
        let found = self
            .pools
            .iter()
            .find(|(_, pool)| pool.gpu == gpu && pool.is_default);
        let found = found.map(|(&handle, _)| handle);
        found.unwrap_or_else(|| {
            self.pools.add(Pool {
                gpu,
                is_default: true,
                ..Pool::default()
            })
        })
    }

    fn current_pool(&mut self, gpu: usize) -> Handle {
        let found = self
            .pools
            .iter()
            .find(|(_, pool)| pool.gpu == gpu && pool.is_current);
        found
            .map(|(&handle, _)| handle)
            .unwrap_or_else(|| self.default_pool(gpu))
    }

    /// Releases idle blocks, oldest first, until each pool reserves no more than `keep` gives.
    fn trim_pools(&mut self, keep: impl Fn(Handle, &Pool) -> usize) {
        for (&handle, pool) in &mut self.pools {
            let keep = keep(handle, pool);
            if pool.reserved.now <= keep {
                continue;
            }
            pool.free.retain(|block| {
                let release = pool.reserved.now > keep && block.is_idle();
                if release {
                    pool.reserved.now -= block.region.len;
                    pool.free_starts.remove(&block.region.start);
                    self.memory.forget(&block.region);
                }
                !release
            });
        }
    }

    /// What every synchronisation does.
    pub fn shrink_pools(&mut self) {
        self.trim_pools(|_, pool| pool.release_threshold);
    }

    pub(super) fn empty_pools(&mut self) {
        self.trim_pools(|_, _| 0);
    }

    pub(super) fn pending_pool_frees(&self) -> Vec<Mark> {
        let blocks = self.pools.values().flat_map(|pool| &pool.free);
        blocks.filter_map(|block| block.free.clone()).collect()
    }

    pub(super) fn pool_block(&self, address: usize) -> Option<Arc<Region>> {
        self.memory
            .starting_at(address)
            .filter(|region| self.pools.contains_key(&region.owner))
    }

    /// A block from `cuMemAlloc` may be freed in stream order too; the default pool takes it in.
    fn adopt_into_pool(&mut self, region: Arc<Region>) -> Result<Arc<Region>> {
        if self.pools.contains_key(&region.owner) {
            return Ok(region);
        }
        let owner = self.default_pool(region.gpu);
        let pool = self.pools.find(owner)?;
        pool.used.add(region.len);
        pool.reserved.add(region.len);
        self.memory.count_free(&region);
        let (pages, queued) = (region.pages.clone(), 0.into());
        Ok(self.memory.insert(Region {
            owner,
            pages,
            queued,
            ..*region
        }))
    }

    fn check_in_use(&mut self, region: &Region) -> Result {
        let pool = self.pools.find(region.owner)?;
        require(
            !pool.free_starts.contains(&region.start),
            Error::INVALID_VALUE,
        )
    }

    pub(super) fn return_to_pool(&mut self, region: Arc<Region>, free: Option<Mark>) -> Result {
        self.check_in_use(&region)?;
        self.memory.count_free(&region);
        let pool = self.pools.find(region.owner)?;
        pool.used.now -= region.len;
        pool.free_starts.insert(region.start);
        pool.free.push(FreeBlock { region, free });
        Ok(())
    }

    /// Outside a capture of their own stream, these calls are among those that a capture forbids.
    fn check_pool_call(&mut self, stream: Handle) -> Result {
        require(PLATFORM.has_pools, Error::NOT_SUPPORTED)?;
        match self.streams.find(stream)?.capture {
            Some(_) => Ok(()),
            None => self.check_safe_during_capture(),
        }
    }
}

fn allocate(out: Out<usize>, len: usize, pool: Option<Handle>, stream: Handle) -> Result {
    let mut driver = state::lock();
    let stream = driver.stream_for_work(stream)?;
    driver.check_pool_call(stream)?;
    if len == 0 {
        return out.set(0);
    }
    let stream = driver.streams.find(stream)?;
    let (context, tail, captured) = (
        stream.context.clone(),
        stream.tail(),
        stream.capture.is_some(),
    );
    let owner = pool.unwrap_or_else(|| driver.current_pool(context.gpu));
    let pool = driver.pools.find(owner)?;
    let gpu = pool.gpu;

    let reusable = pool.free.iter().rposition(|block| {
        let freed_here = !captured
            && block
                .free
                .as_ref()
                .is_some_and(|free| free.shares_line(&tail));
        block.region.len == len && (freed_here || block.is_idle())
    });
    if let Some(index) = reusable {
        let region = pool.free.remove(index).region;
        pool.free_starts.remove(&region.start);
        pool.used.add(len);
        driver.memory.count_allocation(&region);
        return out.set(region.start);
    }

    if let Some(most) = pool.max_size {
        let room = most.checked_sub(len).filter(|&room| pool.used.now <= room);
        let room = room.ok_or(Error::OUT_OF_MEMORY)?;
        // Blocks whose free is still queued stay for now, where the driver would reuse their pages.
        driver.trim_pools(|handle, _| if handle == owner { room } else { usize::MAX });
    }
    driver.trim_pools(|_, pool| pool.used.now + MOST_IDLE_BYTES);
    drop(driver);
    let region = Region {
        owner,
        ..device::allocate(&context, gpu, len)?
    };
    let mut driver = state::lock();
    let pool = driver.pools.find(owner)?;
    pool.used.add(len);
    pool.reserved.add(len);
    out.set(driver.memory.insert(region).start)
}

driver_calls! {
    fn cuMemAllocAsync(out: Out<usize>, len: usize, stream: Handle) {
        allocate(out, len, None, stream)
    }

    fn cuMemAllocFromPoolAsync(out: Out<usize>, len: usize, pool: Handle, stream: Handle) {
        allocate(out, len, Some(pool), stream)
    }

    fn cuMemFreeAsync(address: usize, stream: Handle) {
        let mut driver = state::lock();
        let stream = driver.stream(stream)?;
        driver.check_pool_call(stream)?;
        if address == 0 {
            return Ok(());
        }
        let region = driver.memory.starting_at(address);
        let region = region
            .filter(|region| region.memory == Memory::Device)
            .ok_or(Error::INVALID_VALUE)?;
        let region = driver.adopt_into_pool(region)?;
        driver.check_in_use(&region)?;
        let freed = region.clone();
        let dirty = Op::new([], move || {
            freed.dirty();
            Ok(())
        });
        match driver.submit(stream, dirty)? {
            // A graph keeps the block for its launches.
            None => Ok(()),
            free => driver.return_to_pool(region, free),
        }
    }
}
