//! The counters at one moment.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use super::{ASK_POOLS, PoolBytes, TRANSFERS, UNIFIED};
use crate::base::{Bytes, Fallback, Kind, Route};

/// The counters, as [`stats`](crate::stats) read them. `Display` gives a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    kinds: [KindStats; Kind::ALL.len()],
    transfers: [TransferStats; Route::ALL.len()],
    unified: UnifiedStats,
}

/// The counters of all [`Unified`](crate::Unified) buffers, on all GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnifiedStats {
    /// The bytes of device memory that they hold now.
    pub resident: usize,
    /// The copies from the host to a GPU.
    pub uploaded: TransferStats,
    /// Those of `uploaded` that were started before the program named their bytes.
    pub fetched_ahead: TransferStats,
    /// The copies from a GPU to the host.
    pub downloaded: TransferStats,
    /// Those of `downloaded` that an eviction needed.
    pub written_back: TransferStats,
    /// The ranges that gave up their device memory, changed or not.
    pub evicted: TransferStats,
}

/// The counters of one kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KindStats {
    /// Bytes in blocks that the program holds, each at its rounded size. Device memory includes the
    /// cudarc slices that a queue made.
    pub live: usize,
    /// Bytes taken from the system or the driver; limits apply to this. For plain memory it is
    /// address space, of which only the touched part is resident. For device memory it includes what
    /// lies idle in the pools.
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

/// A number of copies or evictions, and their size.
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
    pub(crate) fn read(mut live: [usize; Kind::ALL.len()]) -> Self {
        let pools = ASK_POOLS.get().map_or_else(PoolBytes::default, |ask| ask());
        live[Kind::Device as usize] += pools.in_slices;
        let kinds = Kind::ALL.map(|kind| {
            let counters = kind.counters();
            let reasons = counters.fallbacks.each_ref().map(|n| n.load(Relaxed));
            let reserved = match kind {
                Kind::Device => pools.reserved.max(live[kind as usize]),
                _ => counters.reserved.now(),
            };
            KindStats {
                live: live[kind as usize],
                reserved,
                peak: counters.in_use.peak().max(live[kind as usize]),
                peak_reserved: counters.reserved.peak().max(reserved),
                driver_calls: counters.driver_calls.load(Relaxed),
                fallbacks: reasons.iter().sum(),
                reasons,
            }
        });
        let transfers = TRANSFERS.0.each_ref().map(|route| route.read());
        let unified = UnifiedStats {
            resident: UNIFIED.resident.now(),
            uploaded: UNIFIED.uploaded.read(),
            fetched_ahead: UNIFIED.fetched_ahead.read(),
            downloaded: UNIFIED.downloaded.read(),
            written_back: UNIFIED.written_back.read(),
            evicted: UNIFIED.evicted.read(),
        };
        Self {
            kinds,
            transfers,
            unified,
        }
    }

    /// What [`Unified`](crate::Unified) buffers hold, and what they have moved.
    pub fn unified(&self) -> UnifiedStats {
        self.unified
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
        let unified = self.unified;
        if unified != UnifiedStats::default() {
            write!(f, "\nunified: {} resident", Bytes(unified.resident))?;
        }
        for (what, TransferStats { calls, bytes }) in [
            ("uploads", unified.uploaded),
            ("uploads ahead of need", unified.fetched_ahead),
            ("downloads", unified.downloaded),
            ("downloads for eviction", unified.written_back),
            ("evictions", unified.evicted),
        ] {
            if calls > 0 {
                write!(f, "\nunified {what}: {calls}, {}", Bytes(bytes as usize))?;
            }
        }
        Ok(())
    }
}
