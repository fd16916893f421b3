//! A share of the heap with a limit and counters of its own.

use std::alloc::Layout;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::allocation::{self, Allocation, Charge};
use super::idle;
use super::scope::Scope;
use crate::backing::Backing;
use crate::base::reclaim::Depth;
use crate::base::{Bytes, Kind};
use crate::counters::Gauge;
use crate::{Error, ErrorKind, Result};

/// Memory of one kind with its own limit and counters, for a library that does not own the global
/// allocator.
///
/// Its blocks come from the heap's warm memory and count against the process's limit as well. It
/// never falls back to another kind, and a full pool refuses at once. Clones share the pool, and its
/// blocks may outlive them all.
///
/// ```
/// use cuheap::allocator_api2::vec::Vec;
/// use cuheap::{Kind, Pool};
///
/// let pool = Pool::new(Kind::Plain, 1 << 20)?;
/// let mut frame = Vec::<u8, _>::with_capacity_in(1000, pool.clone());
/// assert_eq!(pool.stats().live, 1000);
/// assert!(frame.try_reserve(2 << 20).is_err());
/// # Ok::<(), cuheap::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pool(Arc<PoolState>);

#[derive(Debug)]
struct PoolState {
    backing: Backing,
    limit: usize,
    live: Arc<Gauge>,
    allocations: AtomicU64,
    refusals: AtomicU64,
}

/// The counters of a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The bytes asked for by the blocks that are live. The limit applies to this.
    pub live: usize,
    /// The most that `live` has been.
    pub peak: usize,
    /// Requests that were met.
    pub allocations: u64,
    /// Requests that were not.
    pub refusals: u64,
}

impl Pool {
    /// A pool of plain or pinned memory that holds `limit` bytes at most. It takes no memory until it
    /// is used. Pinned blocks are twin-mapped, like those of [`PinnedAlloc`](struct@crate::PinnedAlloc).
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for any other kind. Managed memory needs
    /// [`driver_visible`](Self::driver_visible).
    pub fn new(kind: Kind, limit: usize) -> Result<Self> {
        match allocation::backing_of(kind)? {
            Backing::Managed => Err(Error::new(
                ErrorKind::InvalidArgument,
                "cudarc's safe copies do not wait for managed memory, so a pool of it is made by \
                 `unsafe { Pool::driver_visible(Kind::Managed, limit) }`; keep its contract",
            )),
            backing => Ok(Self::of(backing, limit)),
        }
    }

    /// A pool whose collections the driver sees as pinned or managed, at their own addresses. A
    /// [`Pinned`](crate::Pinned) box in it is twin-mapped all the same.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for device memory.
    ///
    /// # Safety
    /// The contract of [`Heap::driver_visible`](crate::Heap::driver_visible) holds for the blocks of
    /// this pool and its clones. So a reset of the primary context unmaps managed ones, and `O_DIRECT`,
    /// io_uring and RDMA cannot use those.
    pub unsafe fn driver_visible(kind: Kind, limit: usize) -> Result<Self> {
        match allocation::backing_of(kind)? {
            Backing::Pinned => Ok(Self::of(Backing::Visible, limit)),
            backing => Ok(Self::of(backing, limit)),
        }
    }

    fn of(backing: Backing, limit: usize) -> Self {
        let _own = Scope::for_own_state();
        Self(Arc::new(PoolState {
            backing,
            limit,
            live: Arc::new(Gauge::new()),
            allocations: AtomicU64::new(0),
            refusals: AtomicU64::new(0),
        }))
    }

    pub(super) fn backing(&self) -> Backing {
        self.0.backing
    }

    /// The kind of all its blocks.
    pub fn kind(&self) -> Kind {
        self.0.backing.kind()
    }

    /// The most bytes that it holds at once.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// Its counters.
    pub fn stats(&self) -> PoolStats {
        PoolStats {
            live: self.0.live.now(),
            peak: self.0.live.peak(),
            allocations: self.0.allocations.load(Relaxed),
            refusals: self.0.refusals.load(Relaxed),
        }
    }

    pub(crate) fn allocation(&self, layout: Layout, zeroed: bool) -> Result<Allocation> {
        let size = layout.size();
        let mut block = self.charged(size, || Allocation::new(self.kind(), layout, zeroed))?;
        let _own = Scope::for_own_state();
        block._charge = Some(Box::new(Charge(self.0.live.clone(), size)));
        Ok(block)
    }

    /// Runs `allocate` with `size` more bytes counted. They stay counted if it succeeds.
    pub(super) fn charged<T>(
        &self,
        size: usize,
        allocate: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let charge = || self.0.live.add_within(size, self.0.limit);
        let outcome = charge()
            .or_else(|_| {
                // What is freed may be another pool's, so no number of bytes is enough.
                idle::reclaim(Some(self.kind()), Depth::Finished, usize::MAX);
                charge()
            })
            .map_err(|held| self.full(size, held))
            .and_then(|sum| {
                let made = allocate().inspect_err(|_| self.refund(size))?;
                self.0.live.reached(sum);
                Ok(made)
            });
        match outcome {
            Ok(_) => self.0.allocations.fetch_add(1, Relaxed),
            Err(_) => self.0.refusals.fetch_add(1, Relaxed),
        };
        outcome
    }

    pub(super) fn refund(&self, size: usize) {
        self.0.live.sub(size);
    }

    #[cold]
    fn full(&self, size: usize, held: usize) -> Error {
        let (size, held, limit) = (Bytes(size), Bytes(held), Bytes(self.0.limit));
        Error::new(
            ErrorKind::LimitReached,
            format_args!(
                "cannot get {size} of {} memory: the pool's limit of {limit} would be passed, \
                 with {held} held already; free some or make a larger pool",
                self.kind()
            ),
        )
    }
}
