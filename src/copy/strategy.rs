//! How a copy moves: a pure function of what its ends are.

use super::shape::Direction;
use crate::Path;
use crate::backing::Memory;

/// The driver takes a pageable source of up to this size at once, however busy the stream is, and
/// as quickly as a pinned one.
pub(super) const DRIVER_TAKES_AT_ONCE: usize = 32 << 10;
/// Below this size, one thread copies as quickly as it could share the work out.
pub(super) const WORTH_SHARING: usize = 256 << 10;
/// An asynchronous copy of up to this size has pinned memory of its own rather than a lane.
const LARGEST_SLOT: usize = 1 << 20;
/// cudarc's upload of up to this size does not wait for its stream, so ours must not.
const LARGEST_EARLY_RETURN: usize = 2 << 20;
/// A block on the GPU of this size earns its allocation and its two submissions back.
pub(super) const SMALLEST_BLOCK: usize = 2 << 20;
/// The crossover between packing pieces and giving each a DMA of its own. A DMA costs about 3 µs besides
/// its bytes, so pieces of this length get three quarters of the link, as packing on the CPU does.
/// `cuheap-bench pieces` shows both ways by length.
const LONG_RUN: usize = 512 << 10;
/// Setting up to pack costs about as much as this many DMAs.
const FEW_RUNS: usize = 8;
/// From this size, queueing every chunk of a download would take the caller too long.
const SMALLEST_SNAPSHOT: usize = 128 << 20;

/// Whether `size` bytes in so many runs are quicker to pack than to leave to the copy engine.
#[inline]
pub(super) fn is_scattered(runs: usize, size: usize) -> bool {
    runs > FEW_RUNS + size / LONG_RUN
}

/// When a copy returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timing {
    /// Once a host destination has the bytes, and borrowed memory is finished with.
    Blocking,
    /// At once, with a fence, until which the caller keeps borrowed memory.
    Queued,
}

/// The two ends of a copy, or of a part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ends {
    Hosts,
    Devices {
        same_context: bool,
    },
    Link(Direction, Memory),
    /// Across the link, with the host's side in many short pieces of pinned memory.
    PinnedPieces(Direction),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    /// The caller and the workers copy between host ranges, now.
    Memcpy,
    /// A stream callback does the same.
    MemcpyInOrder,
    /// The GPU reaches both ends.
    Dma,
    /// The same, between two contexts.
    Peer,
    /// A DMA, and a prefetch of the managed end.
    Managed,
    /// The driver stages a pageable source, and has read it when it returns.
    Driver,
    /// Through pinned memory of the copy's own. The caller fills it before the DMA, or whoever first
    /// waits for the copy empties it afterwards, which saves a callback's 60 µs.
    Slot,
    /// The same by a stream callback, for a host end that other queued work may use.
    SlotInOrder,
    /// Through a lane, driven by the caller, who first waits for the stream.
    Pipeline,
    /// Through a lane, by DMAs and stream callbacks that are all queued at once.
    Streamed,
    /// A copy within the GPU, which a background job then downloads.
    Snapshot,
}

/// What the choice depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Facts {
    pub(super) ends: Ends,
    pub(super) size: usize,
    /// Whether it is one run, of memory that the driver takes for what `ends` says.
    pub(super) is_plain_run: bool,
    /// Whether the GPU reaches a pageable end through the host's page tables.
    pub(super) reaches_pageable: bool,
    pub(super) timing: Timing,
    /// Whether the host end has no tracker. Nothing else then uses it until the copy is over.
    pub(super) is_borrowed: bool,
}

impl Facts {
    /// `is_busy` tells whether the stream has work. It costs a driver call, so it is asked last.
    #[inline]
    pub(super) fn strategy(self, is_busy: impl Fn() -> bool) -> Strategy {
        use {Direction::*, Strategy::*, Timing::*};

        let (size, mut timing) = (self.size, self.timing);
        // The driver's copy costs microseconds for each run.
        let suits_driver = size <= DRIVER_TAKES_AT_ONCE && self.is_plain_run;
        let (direction, memory) = match self.ends {
            Ends::Hosts if timing == Blocking => return Memcpy,
            Ends::Hosts => return MemcpyInOrder,
            Ends::Devices { same_context: true } => return Dma,
            Ends::Devices { .. } => return Peer,
            Ends::Link(direction, memory) => (direction, memory),
            // The upload of a box never waits, so behind other work it is packed in the stream's order.
            Ends::PinnedPieces(Up) if !self.is_borrowed && is_busy() => {
                timing = Queued;
                (Up, Memory::Pageable)
            }
            Ends::PinnedPieces(Up) if size <= LARGEST_SLOT => return Slot,
            Ends::PinnedPieces(direction) => (direction, Memory::Pageable),
        };
        let may_return_early = size <= LARGEST_EARLY_RETURN;
        // Staging would only add a copy. The driver's copy need not block, so it is a DMA like any.
        let memory = match memory {
            Memory::Pageable if self.reaches_pageable => Memory::PinnedElsewhere,
            _ => memory,
        };
        match (timing, direction, memory) {
            (Blocking, Up, Memory::Pageable) if suits_driver => Driver,
            (Blocking, _, Memory::Pageable) if size < WORTH_SHARING => Slot,
            (Blocking, Up, Memory::Pageable) if may_return_early && is_busy() => Slot,
            (Blocking, _, Memory::Pageable) => Pipeline,

            (Queued, Down, Memory::Pageable) if size >= SMALLEST_SNAPSHOT && self.is_plain_run => {
                Snapshot
            }
            (Queued, _, Memory::Pageable) if size > LARGEST_SLOT => Streamed,
            (Queued, _, Memory::Pageable) if !self.is_borrowed => SlotInOrder,
            (Queued, Up, Memory::Pageable) if suits_driver => Driver,
            (Queued, _, Memory::Pageable) => Slot,

            (Blocking, Up, _) if self.is_borrowed && may_return_early && is_busy() => Slot,
            (_, _, Memory::Managed) => Managed,
            _ => Dma,
        }
    }

    /// What users are told of `strategy`.
    #[inline]
    pub(super) fn path(self, strategy: Strategy) -> Path {
        match (self.ends, strategy) {
            (Ends::Hosts, _) => Path::HostToHost,
            (Ends::Devices { .. }, Strategy::Peer) => Path::BetweenGpus,
            (Ends::Devices { .. }, _) => Path::SameGpu,
            (Ends::PinnedPieces(_), _) => Path::Packed,
            (_, Strategy::Driver) => Path::Small,
            (Ends::Link(_, Memory::Pageable), Strategy::Dma) => Path::SharedPageTables,
            (Ends::Link(_, Memory::Pageable), _) => Path::Pageable,
            (_, Strategy::Slot) => Path::BusyStream,
            (Ends::Link(_, Memory::Managed), _) => Path::Managed,
            (Ends::Link(_, Memory::TwinHeap), _) => Path::TwinMapped,
            (Ends::Link(_, Memory::Pinned), _) => Path::Pinned,
            (Ends::Link(..), _) => Path::PinnedElsewhere,
        }
    }
}
