//! The counters behind [`stats`](crate::stats).

mod snapshot;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use crate::base::{Fallback, Kind, Route};

pub use snapshot::{KindStats, Stats, TransferStats, UnifiedStats};

impl Kind {
    #[inline]
    pub(crate) fn counters(self) -> &'static KindCounters {
        static KINDS: [CachePadded<KindCounters>; 4] =
            [const { CachePadded::new(KindCounters::new()) }; 4];
        &KINDS[self as usize]
    }
}

/// A number of bytes, and the most that it has been.
#[derive(Debug)]
pub(crate) struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Gauge {
    pub const fn new() -> Self {
        Self {
            now: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
        }
    }

    pub fn add(&self, bytes: usize) {
        self.reached(self.now.fetch_add(bytes, Relaxed) + bytes);
    }

    /// Adds unless that would pass `limit`, and gives the sum; the error is the present value. The
    /// attempt that the bytes are for may yet fail, so the peak waits for [`reached`](Self::reached).
    pub fn add_within(&self, bytes: usize, limit: usize) -> Result<usize, usize> {
        let grow = |now: usize| now.checked_add(bytes).filter(|&sum| sum <= limit);
        Ok(self.now.fetch_update(Relaxed, Relaxed, grow)? + bytes)
    }

    pub fn sub(&self, bytes: usize) {
        self.now.fetch_sub(bytes, Relaxed);
    }

    pub fn now(&self) -> usize {
        self.now.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub fn reached(&self, value: usize) {
        if value > self.peak() {
            self.peak.fetch_max(value, Relaxed);
        }
    }
}

pub(crate) struct KindCounters {
    /// Bytes taken from the system or the driver. The kind's limit applies to this.
    pub reserved: Gauge,
    /// The part of those that is in slabs, large blocks and caches.
    pub in_use: Gauge,
    driver_calls: AtomicU64,
    fallbacks: [AtomicU64; Fallback::ALL.len()],
}

impl KindCounters {
    const fn new() -> Self {
        Self {
            reserved: Gauge::new(),
            in_use: Gauge::new(),
            driver_calls: AtomicU64::new(0),
            fallbacks: [const { AtomicU64::new(0) }; Fallback::ALL.len()],
        }
    }

    pub fn count_driver_call(&self) {
        self.driver_calls.fetch_add(1, Relaxed);
    }

    /// Returns whether this is the first fallback for that reason.
    pub fn count_fallback(&self, reason: Fallback) -> bool {
        self.fallbacks[reason as usize].fetch_add(1, Relaxed) == 0
    }
}

/// How often something happened, and to how many bytes in all.
pub(crate) struct Volume([AtomicU64; 2]);

impl Volume {
    const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; 2])
    }

    #[inline]
    pub fn record(&self, bytes: usize) {
        let [calls, total] = &self.0;
        calls.fetch_add(1, Relaxed);
        total.fetch_add(bytes as u64, Relaxed);
    }

    fn read(&self) -> TransferStats {
        let [calls, bytes] = self.0.each_ref().map(|count| count.load(Relaxed));
        TransferStats { calls, bytes }
    }
}

/// The counters behind [`UnifiedStats`].
pub(crate) struct UnifiedCounters {
    pub resident: Gauge,
    pub uploaded: Volume,
    pub fetched_ahead: Volume,
    pub downloaded: Volume,
    pub written_back: Volume,
    pub evicted: Volume,
}

pub(crate) static UNIFIED: UnifiedCounters = UnifiedCounters {
    resident: Gauge::new(),
    uploaded: Volume::new(),
    fetched_ahead: Volume::new(),
    downloaded: Volume::new(),
    written_back: Volume::new(),
    evicted: Volume::new(),
};

/// The device memory that only the driver can count, on all GPUs.
#[derive(Default)]
pub(crate) struct PoolBytes {
    /// What is still alive of the slices that were handed to cudarc.
    pub in_slices: usize,
    /// All that the pools hold, idle or not.
    pub reserved: usize,
}

/// Set when device memory is first allocated.
pub(crate) static ASK_POOLS: OnceLock<fn() -> PoolBytes> = OnceLock::new();

/// The copies, by route.
pub(crate) struct Transfers([CachePadded<Volume>; Route::ALL.len()]);

pub(crate) static TRANSFERS: Transfers =
    Transfers([const { CachePadded::new(Volume::new()) }; Route::ALL.len()]);

impl Transfers {
    #[inline]
    pub fn record(&self, route: Route, bytes: usize) {
        self.0[route as usize].record(bytes);
    }
}
