//! Gets and returns big segments of memory, and owns the limits.

pub(crate) mod fork;
mod in_place;
mod managed;
pub(crate) mod os;
mod pinned;
mod segment;
mod touch;
mod twin;

pub(crate) use in_place::MAKE_ROOM;
pub use in_place::PinnedInPlace;
pub(crate) use managed::limit as managed_limit;
pub(crate) use os::is_stack;
pub(crate) use segment::{Segment, Source, for_each_segment};
pub(crate) use twin::{TwinLease, check as check_twins, unregister_forked};

use crate::counters::Kind;
use crate::driver::{self, Refusal};
use crate::registry;

/// What the copy path needs to know of an address.
pub(crate) enum Located {
    /// Not ours.
    Unknown,
    /// Ours and pageable, unless the user has registered it.
    Plain,
    Pinned {
        /// The end of this registration.
        end: usize,
        /// What to hand to the driver and to kernels for the address.
        dma: u64,
        /// To be held while DMA may use `dma`.
        lease: Option<TwinLease>,
    },
    Managed {
        end: usize,
    },
    Device,
}

/// Locates `addr`. A twin segment is registered when this first meets it.
#[inline]
pub(crate) fn locate(addr: usize) -> Located {
    let Some(segment) = Segment::at(addr) else {
        return registry::device_at(addr).map_or(Located::Unknown, |_| Located::Device);
    };
    let end = segment.region.range().end;
    let lease = match segment.region.kind() {
        Kind::Managed => return Located::Managed { end },
        Kind::Pinned if segment.source() != Source::Twin => None,
        Kind::Pinned => match twin::lease(segment) {
            None => return Located::Plain,
            lease => lease,
        },
        _ => return Located::Plain,
    };
    match segment.region.access().device_address(addr) {
        Some(dma) => Located::Pinned { end, dma, lease },
        None => Located::Plain,
    }
}

/// What kind of memory an address is in, whoever allocated or pinned it.
///
/// It asks the registry, and then the driver. Memory that neither knows, and all memory on a
/// machine with no driver, is [`Kind::Plain`].
///
/// ```
/// let on_the_stack = 7;
/// assert_eq!(cuheap::kind_of(&on_the_stack), cuheap::Kind::Plain);
/// ```
pub fn kind_of<T: ?Sized>(pointer: *const T) -> Kind {
    match locate(pointer.addr()) {
        Located::Pinned { .. } => Kind::Pinned,
        Located::Managed { .. } => Kind::Managed,
        Located::Device => Kind::Device,
        Located::Plain | Located::Unknown => {
            driver::describe(pointer.addr()).map_or(Kind::Plain, |foreign| foreign.kind)
        }
    }
}

/// Counts `len` more bytes of `kind` against `limit`.
fn charge(kind: Kind, len: usize, limit: usize) -> Result<(), Refusal> {
    let charged = kind.counters().reserved.add_within(len, limit);
    charged.map_err(|held| Refusal::Limit { kind, held, limit })
}

fn refund(kind: Kind, len: usize) {
    kind.counters().reserved.sub(len);
}
