//! What memory an address is in, and how the GPU reaches it.

use std::ops::Range;
use std::sync::Arc;

use super::registration::{self, Registration};
use super::release;
use super::segment::{Backing, LEASES, Segment};
use crate::base::Kind;
use crate::driver;
use crate::registry::{self, Addressing, Block};

/// From this size on, the driver is asked about several points of a range.
const WORTH_PROBING: usize = 1 << 20;

/// Who is asked about an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ask {
    Registry,
    /// The registry, and then the driver, which knows what other code has pinned or allocated.
    Driver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Pageable,
    /// A box, a pinned allocator's block, the driver-visible heap, or a buffer pinned in place.
    Pinned,
    /// The pinned heap of `Heap::new()`.
    TwinHeap,
    /// Registered or allocated by other code, which may undo that unseen once the call is over.
    PinnedElsewhere,
    Managed,
    Device,
}

/// Addresses in one sort of memory.
pub(crate) struct Stretch {
    pub memory: Memory,
    /// The whole registration or allocation, which one DMA cannot leave. For pageable memory, the
    /// part of what was asked about that comes before any other sort.
    pub addresses: Range<u64>,
    /// To be held until the GPU is done with the memory.
    pub lease: Option<Lease>,
    /// Whether it counts as pageable only because it is being unpinned. The driver would still copy
    /// it by DMA, after its call has returned.
    pub is_being_unpinned: bool,
    /// What to add to an address for the driver's.
    offset: u64,
}

/// Keeps a registration in force: a twin's against a fork, or a buffer's against being unpinned.
pub(crate) struct Lease(Option<Arc<Registration>>);

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        self.0
            .as_ref()
            .map_or(&LEASES, |registration| &registration.users)
            .leave();
    }
}

impl Stretch {
    #[inline]
    fn new(memory: Memory, range: Range<usize>, on_device: u64, lease: Option<Lease>) -> Self {
        let addresses = range.start as u64..range.end as u64;
        let offset = on_device.wrapping_sub(addresses.start);
        Self {
            memory,
            addresses,
            lease,
            is_being_unpinned: false,
            offset,
        }
    }

    /// What to hand to the driver and to kernels for `address`, which is in the stretch.
    #[inline]
    pub fn driver_address(&self, address: u64) -> u64 {
        address.wrapping_add(self.offset)
    }
}

/// The stretch that holds `address`, the first of `len` bytes.
///
/// Pinned memory that this misses is taken for pageable, which is slower to copy but as right.
#[inline(always)]
pub(crate) fn classify(address: u64, len: usize, ask: Ask) -> Stretch {
    match in_segment(address as usize) {
        Some(stretch) => stretch,
        None => outside_segments(address as usize, len, ask),
    }
}

/// As [`classify`], for a caller that can do with pageable memory. A twin's registration would have to
/// wait while another thread unpins, which waits for kernels, so it is left for later.
#[inline(always)]
pub(crate) fn classify_without_waiting(address: u64, len: usize, ask: Ask) -> Stretch {
    let no_registration = release::is_blocked().then(driver::forbid_on_this_thread);
    let found = in_segment(address as usize);
    // Other code may have pinned a part of the heap, which only the driver knows.
    drop(no_registration);
    found.unwrap_or_else(|| outside_segments(address as usize, len, ask))
}

/// The pinned or managed segment that holds `addr` in either view. A twin that is registered on
/// first use is registered here.
#[inline(always)]
pub(super) fn in_segment(addr: usize) -> Option<Stretch> {
    let (segment, start) = Segment::in_either_view(addr)?;
    let (memory, lease) = match segment.backing() {
        Backing::Plain => return None,
        Backing::Pinned | Backing::Visible => (Memory::Pinned, None),
        Backing::Managed => (Memory::Managed, None),
        Backing::TwinHeap | Backing::TwinOnUse if segment.is_demoted() => return None,
        Backing::TwinOnUse => {
            segment.register_twin();
            (Memory::Pinned, None)
        }
        Backing::TwinHeap => {
            let lease = LEASES.enter().then(|| Lease(None))?;
            segment.register_twin();
            (Memory::TwinHeap, Some(lease))
        }
    };
    let on_device = (segment.entry.addressing()).device_address(segment.entry.range().start)?;
    Some(Stretch::new(
        memory,
        start..start + segment.len(),
        on_device,
        lease,
    ))
}

fn outside_segments(addr: usize, len: usize, ask: Ask) -> Stretch {
    let as_it_is = |memory, range| Stretch {
        offset: 0,
        ..Stretch::new(memory, range, 0, None)
    };
    if let Some(block) = registry::device_at(addr) {
        let base = block.base().addr();
        return as_it_is(Memory::Device, base..base + block.size());
    }
    let mut end = addr.saturating_add(len);
    match registration::first_in(addr..end.max(addr.saturating_add(1))) {
        Some(later) if later.range.start > addr => end = later.range.start,
        Some(found) if found.users.enter() => {
            let (range, on_device) = (found.range.clone(), found.on_device);
            return Stretch::new(Memory::Pinned, range, on_device, Some(Lease(Some(found))));
        }
        Some(found) => {
            return Stretch {
                is_being_unpinned: true,
                ..as_it_is(Memory::Pageable, addr..end.min(found.range.end))
            };
        }
        None => {}
    }
    let probes = match (ask, end - addr) {
        (Ask::Registry, _) => &[][..],
        (_, len @ WORTH_PROBING..) => &[0, len / 4, len / 2, len / 4 * 3, len - 1],
        // The driver's own copy fails on a pinned head with a pageable tail.
        _ => &[0],
    };
    match probes
        .iter()
        .find_map(|offset| driver::describe(addr + offset))
    {
        Some(found) if found.range.contains(&addr) => {
            let memory = match found.kind {
                Kind::Managed => Memory::Managed,
                Kind::Device => Memory::Device,
                Kind::Pinned | Kind::Plain => Memory::PinnedElsewhere,
            };
            Stretch::new(memory, found.range, found.device_address, None)
        }
        Some(later) => as_it_is(Memory::Pageable, addr..end.min(later.range.start)),
        None => as_it_is(Memory::Pageable, addr..end),
    }
}

/// Whether `address` is in one of cuheap's segments, in either view.
#[inline]
pub(crate) fn is_ours(address: usize) -> bool {
    Segment::in_either_view(address).is_some()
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
#[inline]
pub fn kind_of<T: ?Sized>(pointer: *const T) -> Kind {
    // A segment that kernels reach needs neither a lease nor a registration to tell its kind.
    match Segment::in_either_view(pointer.addr()).map(|(segment, _)| segment.entry.addressing()) {
        Some(addressing) if addressing.ordinal().is_some() => addressing.kind(),
        _ => kind_by_asking(pointer.addr()),
    }
}

fn kind_by_asking(addr: usize) -> Kind {
    match classify(addr as u64, 1, Ask::Driver).memory {
        Memory::Pageable => Kind::Plain,
        Memory::Pinned | Memory::TwinHeap | Memory::PinnedElsewhere => Kind::Pinned,
        Memory::Managed => Kind::Managed,
        Memory::Device => Kind::Device,
    }
}

impl Block {
    /// The GPU that holds it, or whose context pinned or allocated it. It is known whenever
    /// [`device_address`](Self::device_address) is, and may register the block as that does.
    #[inline]
    pub fn ordinal(&self) -> Option<usize> {
        (self.addressing.ordinal()).or_else(|| self.addressing_once_registered()?.ordinal())
    }

    /// The address that a kernel uses for [`base`](Self::base). `None` for plain memory, and for a
    /// twin of the heap's that neither a queue nor [`kind_of`](crate::kind_of) has met yet.
    ///
    /// A long block of [`PinnedAlloc`](struct@crate::PinnedAlloc)'s is registered on first use, so this
    /// may call the driver once for it. That call waits while another thread is unpinning.
    #[inline]
    pub fn device_address(&self) -> Option<u64> {
        let base = self.base().addr();
        (self.addressing.device_address(base))
            .or_else(|| self.addressing_once_registered()?.device_address(base))
    }

    /// Whether kernels know it by the address that the program has. This registers nothing.
    pub(crate) fn is_at_own_address(&self) -> bool {
        let base = self.base().addr();
        self.addressing.device_address(base) == Some(base as u64)
    }

    #[inline(never)]
    fn addressing_once_registered(&self) -> Option<Addressing> {
        let (segment, _) = Segment::in_either_view(self.base().addr())?;
        (segment.backing() == Backing::TwinOnUse).then(|| segment.register_twin())?;
        Some(registry::lookup(self.base())?.addressing)
    }
}
