//! How a copy travelled, in the words of the counters and the profile.

use std::fmt;

use crate::Route;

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
    /// Staged: the source is pinned, but only borrowed, and the call is not to wait for a busy stream.
    BusyStream,
    /// Staged: the host memory is pinned, but in many short pieces.
    Packed,
    /// Staged where the host memory is pageable, and direct elsewhere.
    PartlyPinned,
    /// Left to the driver: the source is pageable, but small.
    Small,
    /// Left to the driver: no memory could be pinned for staging.
    NoStagingMemory,
    /// Left to the driver: the host memory is pageable, and the GPU shares the host's page tables.
    SharedPageTables,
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
            Self::Pageable | Self::BusyStream | Self::Packed | Self::PartlyPinned => Route::Staged,
            Self::Small | Self::NoStagingMemory | Self::SharedPageTables => Route::Driver,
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
            Self::BusyStream => "the source is borrowed, and the stream is busy",
            Self::Packed => "the host memory is in many short pieces",
            Self::PartlyPinned => "only a part of the host memory is pinned",
            Self::Small => "the host memory is pageable, and too small to stage",
            Self::NoStagingMemory => "no memory could be pinned for staging",
            Self::SharedPageTables => "the GPU shares the host's page tables",
            Self::Managed => "the host end is managed memory",
            Self::SameGpu => "both ends are on one GPU",
            Self::BetweenGpus => "the ends are on two GPUs",
            Self::HostToHost => "both ends are on the host",
        }
    }

    /// The path of a copy whose parts took `self` and `other`.
    pub(crate) fn joined(self, other: Self) -> Self {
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
            Route::Managed => "the driver's copy",
            Route::DeviceToDevice => "device to device",
            Route::HostToHost => "host to host",
        };
        write!(f, "{how} ({})", self.reason())
    }
}
