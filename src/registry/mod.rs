//! From an address to its block, with no lock, no allocation and no driver call.

mod device;
pub(crate) mod meta;
mod page_map;

use std::fmt;

use crate::base::Kind;
use page_map::Addressing;

pub(crate) use device::{device_at, insert_device, remove_device, resize_device};
pub(crate) use page_map::{
    CHUNK, PAGE, SegmentEntry, SpanEntry, driver_view_at, enter_segment, enter_span, note_at,
    remove_driver_view, remove_segment, segment_at, slab_at, span_at,
};

use crate::base::sync::ForkLock;

/// This layer's locks, in the order in which they nest.
pub(crate) fn fork_locks() -> [&'static dyn ForkLock; 2] {
    [&device::WRITER, &meta::SPACE]
}

/// A block of cuheap's, as [`lookup`] found it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Block {
    base: usize,
    size: usize,
    addressing: Addressing,
}

impl Block {
    /// Where the block lives. A twin-mapped block counts as pinned even before it is registered.
    #[inline]
    pub fn kind(&self) -> Kind {
        self.addressing.kind()
    }

    /// The address of its first byte.
    #[inline]
    pub fn base(&self) -> *const u8 {
        self.base as *const u8
    }

    /// Its size in bytes. For host memory that is the request, rounded up.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The GPU that holds it, or whose context pinned or allocated it.
    #[inline]
    pub fn ordinal(&self) -> Option<usize> {
        self.addressing.ordinal()
    }

    /// The address that a kernel uses for [`base`](Self::base). `None` for plain memory, and for a
    /// twin of the heap's that neither a queue nor [`kind_of`](crate::kind_of) has met yet.
    #[inline]
    pub fn device_address(&self) -> Option<u64> {
        self.addressing.device_address(self.base)
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("kind", &self.kind())
            .field("base", &self.base())
            .field("size", &self.size)
            .field("ordinal", &self.ordinal())
            .field("device_address", &self.device_address())
            .finish()
    }
}

/// Finds the block of cuheap's that holds an address, which may point anywhere inside it.
///
/// This takes no lock, allocates nothing and never calls the driver, so it knows nothing of memory
/// that others allocated or pinned; [`kind_of`](crate::kind_of) does. It is no proof that the block
/// is live: a small block that was freed may still be found. A twin-mapped block is found by either
/// of its addresses, and its base is given in the same view.
///
/// ```
/// #[global_allocator]
/// static HEAP: cuheap::Heap = cuheap::Heap::new();
///
/// let data = vec![0u32; 1000];
/// let block = cuheap::lookup(&data[500]).unwrap();
/// assert_eq!(block.base(), data.as_ptr().cast());
/// assert!(block.size() >= 4000);
/// ```
#[inline]
pub fn lookup<T: ?Sized>(pointer: *const T) -> Option<Block> {
    // Taken apart, so that the rare path's result does not put the usual one's in memory.
    let addr = pointer.addr();
    let on_host = page_map::block_at(addr).or_else(|| page_map::block_in_driver_view(addr));
    let (base, size, addressing) = match on_host {
        Some((block, addressing)) => (block.start, block.end.wrapping_sub(block.start), addressing),
        None => {
            crate::base::cold_path();
            let block = device_at(addr)?;
            (block.base, block.size, block.addressing)
        }
    };
    Some(Block {
        base,
        size,
        addressing,
    })
}
