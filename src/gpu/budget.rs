//! Counts the device memory of each GPU against `CUHEAP_DEVICE_LIMIT`.
//!
//! cuheap sees its own blocks come and go. It does not see cudarc free a slice, so it keeps an upper
//! bound on the slices that are alive, and lowers that to what the pool says is in use.

use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use cudarc::driver::result;
use cudarc::driver::sys::CUmemPool_attribute::{
    self, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as RESERVED,
    CU_MEMPOOL_ATTR_USED_MEM_CURRENT as USED,
};

use super::context::Gpu;
use super::per_gpu::PerGpu;
use super::pool::{self, Unused};
use super::stream::Stream;
use super::uses::Outstanding;
use super::watcher::{self, Retired};
use crate::base::lock;
use crate::config::{Key, settings};
use crate::counters::{ASK_POOLS, PoolBytes};
use crate::error::Named;
use crate::heap::Charge;
use crate::{Error, ErrorKind, Kind, Result};

static ACCOUNTS: PerGpu<Account> = PerGpu::new();

#[derive(Default)]
struct Account {
    /// The bytes of the blocks that cuheap has yet to free.
    own: AtomicUsize,
    /// No less than the bytes of the slices that cudarc has yet to free.
    handed: AtomicUsize,
    changing: Mutex<()>,
}

impl Account {
    fn of(gpu: &'static Gpu) -> &'static Self {
        ACCOUNTS.get_or_init(gpu, || {
            ASK_POOLS.get_or_init(|| ask_pools);
            Self::default()
        })
    }

    /// Under a limit, keeps the counts in step with the pool's while the guard lives. A GPU with no
    /// pools needs no guard, and could not have one: an allocation there frees other blocks.
    fn alone(&self, gpu: &Gpu) -> Option<MutexGuard<'_, ()>> {
        (limit().is_some() && pool::is_stream_ordered(gpu)).then(|| lock(&self.changing))
    }

    /// The bytes of the live slices. The context must be current.
    fn in_slices(&self, gpu: &'static Gpu) -> Result<usize> {
        match self.handed.load(Relaxed) {
            0 => Ok(0),
            most => Ok(most.min(ask(gpu, USED)?.saturating_sub(self.own.load(Relaxed)))),
        }
    }
}

pub(super) fn limit() -> Option<usize> {
    settings().fix(Key::DeviceLimit).device_limit()
}

/// The most that cuheap could ever hold on `gpu`, which must be current.
pub(crate) fn ceiling(gpu: &'static Gpu) -> Result<usize> {
    static TOTALS: PerGpu<usize> = PerGpu::new();
    let total = || Ok(result::mem_get_info().named("cuMemGetInfo")?.1);
    let total = *TOTALS.get_or_try_init(gpu, total)?;
    Ok(limit().map_or(total, |limit| limit.min(total)))
}

/// The bytes that count against the limit of `gpu`, as last seen.
pub(super) fn held(gpu: &'static Gpu) -> usize {
    let account = Account::of(gpu);
    account.own.load(Relaxed) + account.handed.load(Relaxed)
}

fn ask(gpu: &'static Gpu, attribute: CUmemPool_attribute) -> Result<usize> {
    pool::get(pool::in_use(gpu)?, attribute).map(|bytes| bytes as usize)
}

fn ask_pools() -> PoolBytes {
    let mut all = PoolBytes::default();
    for (gpu, account) in ACCOUNTS.all() {
        if pool::is_stream_ordered(gpu)
            && let Ok(_bound) = gpu.bind()
        {
            all.in_slices += account.in_slices(gpu).unwrap_or(0);
            all.reserved += ask(gpu, RESERVED).unwrap_or(0);
        }
    }
    all
}

/// Asks the pool once for `size` bytes in the order of `stream`, whose context must be current, if the
/// limit allows. They count until they are freed as a [`CountedBlock`], or are handed over.
pub(super) fn allocate(stream: &Stream, size: usize) -> Result<u64> {
    let (gpu, limit) = (stream.gpu(), limit());
    let account = Account::of(gpu);
    let _alone = account.alone(gpu);
    let charge = || {
        let room = limit.map_or(usize::MAX, |limit| {
            limit.saturating_sub(account.handed.load(Relaxed))
        });
        let grow = |own: usize| own.checked_add(size).filter(|&sum| sum <= room);
        account.own.fetch_update(Relaxed, Relaxed, grow).is_ok()
    };
    if !charge() {
        account.handed.store(account.in_slices(gpu)?, Relaxed);
        if !charge() {
            let message = "that would pass CUHEAP_DEVICE_LIMIT";
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
    }
    let refund = |_: &Error| _ = account.own.fetch_sub(size, Relaxed);
    let address = pool::allocate(stream, size).inspect_err(refund)?;
    if let Some(limit) = limit.filter(|_| pool::is_stream_ordered(gpu)) {
        let _ = trim_to(gpu, limit);
    }
    Ok(address)
}

/// The pool grows where none of its idle blocks fits, and must then let those go.
fn trim_to(gpu: &'static Gpu, limit: usize) -> Result<()> {
    let reserved = ask(gpu, RESERVED)?;
    // The pool may be the program's, whose own blocks do not count.
    if reserved > limit
        && let most = limit + ask(gpu, USED)?.saturating_sub(held(gpu))
        && reserved > most
    {
        pool::trim_to(pool::in_use(gpu)?, most)?;
    }
    Ok(())
}

/// Notes that a block of `size` bytes now belongs to cudarc. Without a pool, nothing would tell of its
/// end, so there it counts no more.
pub(super) fn hand_over(gpu: &'static Gpu, size: usize) {
    let account = Account::of(gpu);
    let _alone = account.alone(gpu);
    if pool::is_stream_ordered(gpu) {
        account.handed.fetch_add(size, Relaxed);
    }
    account.own.fetch_sub(size, Relaxed);
}

/// A block from [`allocate`]. Dropping it frees it, so by then no queued work may use it.
pub(super) struct CountedBlock {
    gpu: &'static Gpu,
    address: u64,
    /// 0 once it is no longer this value's to free.
    size: usize,
    /// Its box's share of a pool, which is held for as long as the block is.
    pub(super) charge: Option<Charge>,
}

impl CountedBlock {
    pub(super) fn new(gpu: &'static Gpu, address: u64, size: usize) -> Self {
        Self {
            gpu,
            address,
            size,
            charge: None,
        }
    }

    /// Leaves the block to another owner, and gives its size.
    pub(super) fn disown(mut self) -> usize {
        mem::take(&mut self.size)
    }

    /// Frees it in the order of `stream`, whose context must be current.
    ///
    /// # Safety
    /// All that uses the block is earlier on that stream.
    pub(super) unsafe fn free_on(&mut self, stream: &Stream) -> Result<()> {
        let account = Account::of(self.gpu);
        let _alone = account.alone(self.gpu);
        // SAFETY: the caller has ordered the stream, and the block is not freed again.
        unsafe { result::free_async(self.address, stream.raw()) }.named("cuMemFreeAsync")?;
        account.own.fetch_sub(mem::take(&mut self.size), Relaxed);
        Ok(())
    }

    /// Frees it once `work` has ended, without waiting.
    pub(super) fn free_after(self, work: Outstanding) {
        let memory = Retired {
            kind: Kind::Device,
            gpu: Some(self.gpu.ordinal()),
            bytes: self.size,
            owner: Box::new(self),
        };
        watcher::release_after(work, memory);
    }
}

impl Drop for CountedBlock {
    fn drop(&mut self) {
        if self.size > 0 {
            let account = Account::of(self.gpu);
            let _alone = account.alone(self.gpu);
            drop(Unused(self.gpu, self.address));
            account.own.fetch_sub(self.size, Relaxed);
        }
    }
}
