//! `allocator-api2` allocators, which give growable collections in pinned or managed memory.

use std::alloc::Layout;
use std::ptr::NonNull;

use super::arena::{Arena, Intent};
use super::idle::{BRIEFLY, PATIENTLY};
use super::span::Span;
use super::{Pool, allocation, density, marks, start};
use crate::backing::{self, Backing};
use crate::driver;

/// A longer block of [`PinnedAlloc`](struct@PinnedAlloc)'s is not registered just for being allocated.
const REGISTERED_AT_ONCE: usize = 4 << 20;

/// Allocates pinned memory, or plain memory where none can be had, under any global allocator.
///
/// Its blocks are twin-mapped: a [`Queue`](crate::Queue) copies them by DMA, and other libraries see
/// pageable memory. [`lookup`](crate::lookup) gives the address for a kernel.
///
/// A new block over 4 MiB may be registered with the driver only when the GPU first needs it. So the room that a
/// vector outgrows or gives up before then goes back to the system.
///
/// ```
/// use cuheap::PinnedAlloc;
/// use cuheap::allocator_api2::vec::Vec;
///
/// let mut samples = Vec::new_in(PinnedAlloc);
/// samples.extend((0..1000).map(|i| i as f32));
/// assert_eq!(samples[999], 999.0);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct PinnedAlloc {
    driver_visible: bool,
}

/// The safe [`PinnedAlloc`](struct@PinnedAlloc), so that it can be named like a unit struct.
#[allow(non_upper_case_globals)]
pub const PinnedAlloc: PinnedAlloc = PinnedAlloc {
    driver_visible: false,
};

impl PinnedAlloc {
    /// An allocator whose blocks the driver sees as pinned at their own addresses, so that every CUDA
    /// library copies them by DMA and kernels can follow their pointers.
    ///
    /// # Safety
    /// The contract of [`Heap::driver_visible`](crate::Heap::driver_visible) holds for the blocks of
    /// this allocator and its copies.
    pub const unsafe fn driver_visible() -> Self {
        Self {
            driver_visible: true,
        }
    }
}

/// Allocates managed memory, or plain memory on a machine with no GPU, under any global allocator.
///
/// ```compile_fail,E0133
/// let allocator = cuheap::ManagedAlloc::new();
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ManagedAlloc {
    _private: (),
}

impl ManagedAlloc {
    /// The allocator. Managed memory cannot be twin-mapped, so the driver sees it as what it is.
    ///
    /// # Safety
    /// The contract of [`Heap::driver_visible`](crate::Heap::driver_visible) holds for the blocks of
    /// this allocator and its copies. So a reset of the primary context unmaps them, and `O_DIRECT`,
    /// io_uring and RDMA cannot use them.
    pub const unsafe fn new() -> Self {
        Self { _private: () }
    }
}

/// What differs between the allocators. A collection aborts the program when it is refused, so they
/// all wait for an unpinning that is in their way.
trait Supply {
    fn take(&self, layout: Layout, intent: Intent) -> Option<usize>;

    /// Runs `change`, which makes a block `size` bytes longer, if there is room for that.
    fn admit(&self, _size: usize, change: impl FnOnce() -> Option<usize>) -> Option<usize> {
        change()
    }

    fn discharge(&self, _size: usize) {}
}

fn take_or_plain(backing: Backing, layout: Layout, intent: Intent) -> Option<usize> {
    let (addr, _) = allocation::allocate_or_plain(backing, layout, intent, PATIENTLY).ok()?;
    Some(addr)
}

/// Where a collection's twin-mapped block goes. Warm memory comes first.
#[inline]
fn twin_for(layout: Layout) -> Backing {
    if layout.size() <= REGISTERED_AT_ONCE {
        return Backing::Pinned;
    }
    // The thread's first use of the heap sets the fork handlers.
    start::shard();
    let mut twins = [Backing::Pinned, Backing::TwinOnUse].into_iter();
    match twins.find(|&backing| Arena(backing).has_room_for(layout)) {
        Some(warm) => warm,
        None if backing::check_twins(layout.size()).is_ok() => Backing::TwinOnUse,
        // It alone can do without a file.
        None => Backing::Pinned,
    }
}

impl Supply for PinnedAlloc {
    fn take(&self, layout: Layout, intent: Intent) -> Option<usize> {
        if self.driver_visible {
            return take_or_plain(Backing::Visible, layout, intent);
        }
        // At a limit, what is registered already may have room that it does not usually offer.
        let on_use = (twin_for(layout) == Backing::TwinOnUse && driver::usable()).then(|| {
            Arena(Backing::TwinOnUse)
                .allocate(layout, intent, start::shard())
                .ok()
        });
        (on_use.flatten()).or_else(|| take_or_plain(Backing::Pinned, layout, intent))
    }
}

impl Supply for ManagedAlloc {
    fn take(&self, layout: Layout, intent: Intent) -> Option<usize> {
        take_or_plain(Backing::Managed, layout, intent)
    }
}

impl Supply for Pool {
    fn take(&self, layout: Layout, intent: Intent) -> Option<usize> {
        allocation::allocate(self.backing()?, layout, intent, PATIENTLY).ok()
    }

    fn admit(&self, size: usize, change: impl FnOnce() -> Option<usize>) -> Option<usize> {
        let change = || change().ok_or_else(|| driver::Refusal::NO_RECORDS.into());
        self.charged(size, change).ok()
    }

    fn discharge(&self, size: usize) {
        self.refund(size);
    }
}

fn handed_out<E>(addr: Option<usize>, layout: Layout, error: E) -> Result<NonNull<[u8]>, E> {
    let start = addr.and_then(|addr| NonNull::new(addr as *mut u8));
    Ok(NonNull::slice_from_raw_parts(
        start.ok_or(error)?,
        layout.size(),
    ))
}

/// Empty blocks take no memory, since collections do not free them.
fn take(supply: &impl Supply, layout: Layout, intent: Intent) -> Option<usize> {
    match layout.size() {
        0 => Some(layout.align()),
        _ => supply.take(layout, intent),
    }
}

/// # Safety
/// `block` is a live block with the layout `old`, which is not used again if this gives an address.
unsafe fn reshape(
    supply: &impl Supply,
    block: NonNull<u8>,
    old: Layout,
    new: Layout,
) -> Option<usize> {
    let (addr, shrinks) = (block.as_ptr() as usize, new.size() < old.size());
    let span = Span::at(addr)
        .filter(|_| old.size().min(new.size()) > 0 && addr.is_multiple_of(new.align()));
    let shard = start::shard();
    let snug = span
        .filter(|span| Arena::would_strand(span, new.size()))
        .and_then(|span| {
            let backing = match span.backing.get() {
                Backing::TwinOnUse => twin_for(new),
                backing => backing,
            };
            allocation::allocate(backing, new, Intent::Uninitialised, BRIEFLY).ok()
        });
    if snug.is_none() && span.is_some_and(|span| Arena::resize(span, addr, new, shrinks, shard)) {
        return Some(addr);
    }
    let intent = if shrinks {
        Intent::Uninitialised
    } else {
        Intent::Growing
    };
    let moved = snug.or_else(|| take(supply, new, intent))?;
    if old.size() > 0 {
        marks::note_move(addr, moved);
        // SAFETY: both blocks are live, distinct and long enough; the caller gives up the old.
        unsafe {
            density::move_bytes(addr, old.size(), moved, new.size());
            allocation::free(addr);
        }
    }
    Some(moved)
}

macro_rules! impl_allocator {
    ($api:ident: $($supply:ty),*) => {const _: () = {
        use $api::alloc::{AllocError, Allocator};
    $(
        // SAFETY: blocks fit their layouts, and stay valid until they are freed, whatever becomes
        // of the allocator.
        unsafe impl Allocator for $supply {
            fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
                let block = || take(self, layout, Intent::Uninitialised);
                handed_out(self.admit(layout.size(), block), layout, AllocError)
            }

            fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
                let block = || take(self, layout, Intent::Zeroed);
                handed_out(self.admit(layout.size(), block), layout, AllocError)
            }

            unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
                if layout.size() > 0 {
                    // SAFETY: the caller gives up a live block.
                    unsafe { allocation::free(block.as_ptr() as usize) };
                    self.discharge(layout.size());
                }
            }

            unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
                // SAFETY: the trait asks for a live block of the layout `old`, given up on success.
                let change = || unsafe { reshape(self, block, old, new) };
                handed_out(self.admit(new.size() - old.size(), change), new, AllocError)
            }

            unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
                // SAFETY: the trait asks for a live block of the layout `old`, given up on success.
                let addr = unsafe { reshape(self, block, old, new) };
                handed_out(addr.inspect(|_| self.discharge(old.size() - new.size())), new, AllocError)
            }
        }
    )*};};
}

impl_allocator!(allocator_api2: PinnedAlloc, ManagedAlloc, Pool);
#[cfg(feature = "allocator-api2-04")]
impl_allocator!(allocator_api2_04: PinnedAlloc, ManagedAlloc, Pool);
