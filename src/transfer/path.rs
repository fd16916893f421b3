//! The choice of a path: a pure function of what the two ends are.

use std::fmt;

use crate::base::Route;

/// Below this size, the driver's own staging is as quick as waking ours.
pub(super) const STAGING_THRESHOLD: usize = 256 << 10;

/// How a copy travels, and why. [`route`](Self::route) is the how alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// There are no bytes.
    Empty,
    /// Direct: cuheap pinned the host memory.
    Pinned,
    /// Direct: the host memory is on a twin-mapped heap.
    TwinMapped,
    /// Direct: other code pinned the host memory.
    PinnedElsewhere,
    /// Staged: the host memory is pageable.
    Pageable,
    /// Staged where the host memory is pageable, and direct elsewhere.
    PartlyPinned,
    /// Left to the driver: the host memory is pageable, but small.
    Small,
    /// Left to the driver: no memory could be pinned for staging.
    NoStagingMemory,
    /// The host end is managed memory.
    Managed,
    /// Both ends are on one GPU.
    SameGpu,
    /// The ends are on two GPUs, or in two contexts.
    BetweenGpus,
    /// Both ends are on the host.
    HostToHost,
}

impl Path {
    /// The mechanism that moves the bytes.
    pub fn route(self) -> Route {
        match self {
            Self::Pinned | Self::TwinMapped | Self::PinnedElsewhere => Route::Direct,
            Self::Pageable | Self::PartlyPinned => Route::Staged,
            Self::Small | Self::NoStagingMemory => Route::Driver,
            Self::Managed => Route::Managed,
            Self::SameGpu | Self::BetweenGpus => Route::DeviceToDevice,
            Self::HostToHost | Self::Empty => Route::HostToHost,
        }
    }

    /// Why that mechanism was chosen.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Empty => "there are no bytes",
            Self::Pinned => "the host memory is pinned",
            Self::TwinMapped => "the heap is pinned through its twin mapping",
            Self::PinnedElsewhere => "other code pinned the host memory",
            Self::Pageable => "the host memory is pageable",
            Self::PartlyPinned => "only a part of the host memory is pinned",
            Self::Small => "the host memory is pageable, and too small to stage",
            Self::NoStagingMemory => "no memory could be pinned for staging",
            Self::Managed => "the host end is managed memory",
            Self::SameGpu => "both ends are on one GPU",
            Self::BetweenGpus => "the ends are on two GPUs",
            Self::HostToHost => "both ends are on the host",
        }
    }

    /// The path of a copy whose parts took `self` and `other`.
    pub(super) fn joined(self, other: Self) -> Self {
        match (
            self.route() == Route::Direct,
            other.route() == Route::Direct,
        ) {
            _ if self == Self::Empty => other,
            (true, false) | (false, true) => Self::PartlyPinned,
            _ => self,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = match self.route() {
            _ if *self == Self::Empty => "nothing to copy",
            Route::Direct => "direct DMA",
            Route::Staged => "staged",
            Route::Driver => "the driver's copy",
            Route::Managed => "prefetch and copy",
            Route::DeviceToDevice => "device to device",
            Route::HostToHost => "host to host",
        };
        write!(f, "{how} ({})", self.reason())
    }
}

/// What a stretch of host memory is to the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HostKind {
    Pageable,
    Pinned,
    TwinMapped,
    PinnedElsewhere,
    Managed,
}

/// The two ends of a copy, or of a part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ends {
    Hosts,
    Devices { same_context: bool },
    HostAndDevice(HostKind),
}

/// Whether the caller waits for the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timing {
    Blocking,
    Queued,
}

/// The size from which pageable memory is staged by us, and not left to the driver.
pub(super) fn staging_threshold(timing: Timing, source_is_ready: bool) -> usize {
    match timing {
        Timing::Blocking => STAGING_THRESHOLD,
        // The driver reads a source of up to 64 KiB at once, and returns. Otherwise it may block.
        Timing::Queued if source_is_ready => (64 << 10) + 1,
        Timing::Queued => 0,
    }
}

pub(super) fn choose(ends: Ends, size: usize, contiguous: bool, staging_threshold: usize) -> Path {
    // The driver's copy costs microseconds for each run.
    let suits_driver = size < staging_threshold && contiguous;
    match ends {
        _ if size == 0 => Path::Empty,
        Ends::Hosts => Path::HostToHost,
        Ends::Devices { same_context: true } => Path::SameGpu,
        Ends::Devices { .. } => Path::BetweenGpus,
        Ends::HostAndDevice(host) => match host {
            HostKind::Pinned => Path::Pinned,
            HostKind::TwinMapped => Path::TwinMapped,
            HostKind::PinnedElsewhere => Path::PinnedElsewhere,
            HostKind::Managed => Path::Managed,
            HostKind::Pageable if suits_driver => Path::Small,
            HostKind::Pageable => Path::Pageable,
        },
    }
}
