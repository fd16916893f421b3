//! A share of the heap with a limit and counters of its own.

use std::future::poll_fn;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;

use atomic_waker::AtomicWaker;

use super::allocation;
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
/// never falls back to another kind, and a full pool refuses at once, unless the box is
/// [awaited](crate::Pinned::uninit_in). Clones share the pool, and its blocks may outlive them all.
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
    /// None for device memory, which the heap does not supply.
    backing: Option<Backing>,
    limit: usize,
    live: Gauge,
    allocations: AtomicU64,
    refusals: AtomicU64,
    /// Held by the task that is next to be served, so that small requests cannot starve a large one.
    turn: async_lock::Mutex<()>,
    /// That task.
    next: AtomicWaker,
}

// Its lock guards no data, and a waker that panics leaves it whole.
impl RefUnwindSafe for PoolState {}

/// Bytes that count against a pool until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge(Pool, usize);

impl Charge {
    pub(super) fn pool(&self) -> &Pool {
        &self.0
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.refund(self.1);
    }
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
    /// A pool that holds `limit` bytes at most. It takes no memory until it is used. Pinned blocks are
    /// twin-mapped, like those of [`PinnedAlloc`](struct@crate::PinnedAlloc). A pool of device memory
    /// serves only [`Device`](crate::Device) boxes, on any GPU.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for managed memory, which needs
    /// [`driver_visible`](Self::driver_visible).
    pub fn new(kind: Kind, limit: usize) -> Result<Self> {
        match allocation::backing_of(kind).ok() {
            Some(Backing::Managed) => Err(Error::new(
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
            Backing::Pinned => Ok(Self::of(Some(Backing::Visible), limit)),
            backing => Ok(Self::of(Some(backing), limit)),
        }
    }

    fn of(backing: Option<Backing>, limit: usize) -> Self {
        let _own = Scope::for_own_state();
        Self(Arc::new(PoolState {
            backing,
            limit,
            live: Gauge::new(),
            allocations: AtomicU64::new(0),
            refusals: AtomicU64::new(0),
            turn: async_lock::Mutex::new(()),
            next: AtomicWaker::new(),
        }))
    }

    pub(super) fn backing(&self) -> Option<Backing> {
        self.0.backing
    }

    /// The kind of all its blocks.
    pub fn kind(&self) -> Kind {
        self.0.backing.map_or(Kind::Device, Backing::kind)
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

    /// Fails unless this is a pool for boxes of `kind`.
    pub(crate) fn require(&self, kind: Kind) -> Result<()> {
        match self.kind() {
            own if own == kind => Ok(()),
            own => Err(Error::new(
                ErrorKind::InvalidArgument,
                format_args!("a {kind:?} box cannot live in a {own:?} pool"),
            )),
        }
    }

    /// Runs `allocate` with `size` more bytes counted. They stay counted if it succeeds.
    pub(super) fn charged<T>(
        &self,
        size: usize,
        allocate: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.spend(self.reserve(size), size, allocate)
    }

    /// As [`charged`](Self::charged), until the charge is dropped.
    pub(crate) fn try_charge<T>(
        &self,
        size: usize,
        allocate: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Charge)> {
        let made = self.charged(size, allocate)?;
        Ok((made, Charge(self.clone(), size)))
    }

    /// As [`try_charge`](Self::try_charge), but where the pool is full, it waits its turn for room.
    pub(crate) async fn charge<T>(
        &self,
        size: usize,
        allocate: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Charge)> {
        if size > self.0.limit {
            return self.try_charge(size, allocate);
        }
        let turn = self.0.turn.lock().await;
        let sum = poll_fn(|task| {
            self.0.next.register(task.waker());
            self.reserve(size).map_or(Poll::Pending, Poll::Ready)
        });
        let sum = sum.await;
        drop((self.0.next.take(), turn));
        let made = self.spend(Ok(sum), size, allocate)?;
        Ok((made, Charge(self.clone(), size)))
    }

    /// Counts `size` more bytes if they fit, and gives the sum. The error is what is held already.
    fn reserve(&self, size: usize) -> Result<usize, usize> {
        let add = || self.0.live.add_within(size, self.0.limit);
        add().or_else(|_| {
            // What is freed may be another pool's, so no number of bytes is enough.
            idle::reclaim(Some(self.kind()), Depth::Finished, usize::MAX);
            add()
        })
    }

    /// Runs `allocate` if `size` bytes were [reserved](Self::reserve), and keeps the counters.
    fn spend<T>(
        &self,
        reserved: Result<usize, usize>,
        size: usize,
        allocate: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outcome = (reserved.map_err(|held| self.full(size, held))).and_then(|sum| {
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
        self.wake();
    }

    /// Has the task that is waiting for room look again.
    pub(crate) fn wake(&self) {
        self.0.next.wake();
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
