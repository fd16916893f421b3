//! The counters at one moment.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use super::TRANSFERS;
use crate::base::{Bytes, Fallback, Kind, Route};

/// The counters, as [`stats`](crate::stats) read them. `Display` gives a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    kinds: [KindStats; Kind::ALL.len()],
    transfers: [TransferStats; Route::ALL.len()],
}

/// The counters of one kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KindStats {
    /// Bytes in blocks that the program holds, each at its rounded size.
    pub live: usize,
    /// Bytes taken from the system or the driver; limits apply to this. For plain memory it is
    /// address space, of which only the touched part is resident.
    pub reserved: usize,
    /// The most bytes in use at once. Small blocks count by whole slabs, and cached blocks count.
    pub peak: usize,
    /// The most that `reserved` has been.
    pub peak_reserved: usize,
    /// Driver calls that got or returned memory of this kind.
    pub driver_calls: u64,
    /// Times that this kind was wanted and plain memory was served.
    pub fallbacks: u64,
    reasons: [u64; Fallback::ALL.len()],
}

/// The copies that took one [`Route`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferStats {
    /// How many there were.
    pub calls: u64,
    /// The bytes that they moved.
    pub bytes: u64,
}

impl KindStats {
    /// The part of `fallbacks` that had this reason.
    pub fn fallbacks_for(&self, reason: Fallback) -> u64 {
        self.reasons[reason as usize]
    }
}

impl Stats {
    /// Live bytes are not counted as blocks come and go, so the heap works them out.
    pub(crate) fn read(live: [usize; Kind::ALL.len()]) -> Self {
        let kinds = Kind::ALL.map(|kind| {
            let counters = kind.counters();
            let reasons = counters.fallbacks.each_ref().map(|n| n.load(Relaxed));
            KindStats {
                live: live[kind as usize],
                reserved: counters.reserved.now(),
                peak: counters.in_use.peak().max(live[kind as usize]),
                peak_reserved: counters.reserved.peak(),
                driver_calls: counters.driver_calls.load(Relaxed),
                fallbacks: reasons.iter().sum(),
                reasons,
            }
        });
        let transfers = TRANSFERS.0.each_ref().map(|route| TransferStats {
            calls: route[0].load(Relaxed),
            bytes: route[1].load(Relaxed),
        });
        Self { kinds, transfers }
    }

    /// The counters of one kind of memory.
    pub fn kind(&self, kind: Kind) -> KindStats {
        self.kinds[kind as usize]
    }

    /// The copies that took one route.
    pub fn transfers(&self, route: Route) -> TransferStats {
        self.transfers[route as usize]
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("kind            live    reserved        peak  driver calls  fallbacks")?;
        for (kind, stats) in Kind::ALL.iter().zip(&self.kinds) {
            write!(f, "\n{kind:<8}")?;
            for bytes in [stats.live, stats.reserved, stats.peak] {
                write!(f, "{:>12}", Bytes(bytes).to_string())?;
            }
            write!(f, "{:>14}{:>11}", stats.driver_calls, stats.fallbacks)?;
            for (reason, count) in Fallback::ALL.iter().zip(stats.reasons) {
                if count > 0 {
                    write!(f, " ({reason:?}: {count})")?;
                }
            }
        }
        for (route, TransferStats { calls, bytes }) in Route::ALL.iter().zip(self.transfers) {
            if calls > 0 {
                write!(f, "\n{route}: {calls} copies, {}", Bytes(bytes as usize))?;
            }
        }
        Ok(())
    }
}
