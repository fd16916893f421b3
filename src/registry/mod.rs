//! From an address to its block, with no lock, no allocation and no driver call.

mod device;
pub(crate) mod list;
pub(crate) mod meta;
mod page_map;

use std::fmt;

use crate::counters::Kind;
use page_map::Access;

pub(crate) use device::{device_at, insert_device, remove_device};
pub(crate) use page_map::{
    CHUNK, Extent, PAGE, Region, enter_extent, enter_region, extent_at, region_at, remove_region,
    slab_at,
};

use crate::driver::sync::ForkLock;

/// This layer's locks, in the order in which they nest.
pub(crate) fn fork_locks() -> [&'static dyn ForkLock; 2] {
    [&device::WRITER, &meta::SPACE]
}

/// A block of cuheap's, as [`lookup`] found it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Block {
    base: usize,
    size: usize,
    access: Access,
}

impl Block {
    /// Where the block lives. A twin-mapped block counts as pinned even before it is registered.
    #[inline]
    pub fn kind(&self) -> Kind {
        self.access.kind()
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
        self.access.ordinal()
    }

    /// The address that a kernel uses for [`base`](Self::base). `None` for plain memory, and for a
    /// twin that neither a queue nor [`kind_of`](crate::kind_of) has met yet.
    #[inline]
    pub fn device_address(&self) -> Option<u64> {
        self.access.device_address(self.base)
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
/// is live: a small block that was freed may still be found.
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
    let (base, size, access) = match page_map::block_at(pointer.addr()) {
        Some((block, access)) => (block.start, block.end.wrapping_sub(block.start), access),
        None => {
            std::hint::cold_path();
            let block = device_at(pointer.addr())?;
            (block.base, block.size, block.access)
        }
    };
    Some(Block { base, size, access })
}
