//! Memory for the allocator's own records. It is always plain, and is never unmapped, so a stale
//! pointer to a record still points to a record of that type.

use std::alloc::Layout;
use std::ops::Range;

use memmap2::{Advice, MmapMut};

use super::CHUNK;
use crate::base::sync::Lock;

/// The unused rest of the newest mapping.
pub(super) static SPACE: Lock<Range<usize>> = Lock::new(0..0);

/// Zeroed memory that lives for good, aligned to a page at most.
fn allocate(layout: Layout) -> Option<usize> {
    if layout.size() > CHUNK / 8 {
        return map(layout.size());
    }
    let mut space = SPACE.lock();
    let mut start = space.start.next_multiple_of(layout.align());
    if start + layout.size() > space.end {
        start = map(CHUNK)?;
        space.end = start + CHUNK;
    }
    space.start = start + layout.size();
    Some(start)
}

fn map(len: usize) -> Option<usize> {
    let mut mapping = MmapMut::map_anon(len).ok()?;
    // Many records are tables of which little is used.
    let _ = mapping.advise(Advice::NoHugePage);
    let start = mapping.as_mut_ptr() as usize;
    std::mem::forget(mapping);
    Some(start)
}

/// A type for which all-zero bytes are a value.
///
/// # Safety
/// Memory that is all zeros holds a valid value of the type.
pub(crate) unsafe trait Zeroed: Sync + Sized + 'static {
    /// `count` new values that live for good.
    fn leak_many(count: usize) -> Option<&'static [Self]> {
        let start = allocate(Layout::array::<Self>(count).ok()?)?;
        // SAFETY: the memory is fresh, zeroed, aligned and never freed.
        Some(unsafe { std::slice::from_raw_parts(start as *const Self, count) })
    }

    fn leak() -> Option<&'static Self> {
        Self::leak_many(1)?.first()
    }
}

// SAFETY: zero is an integer.
unsafe impl Zeroed for std::sync::atomic::AtomicUsize {}
