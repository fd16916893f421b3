//! The global allocator, and its fast paths.

use std::alloc::{GlobalAlloc, Layout};

use super::arena::{Arena, Intent};
use super::class::{Class, reach};
use super::route::{self, Router};
use super::span::Span;
use super::thread::{self, Thread};
use super::{caution, density, marks, start};

/// The global allocator. `CUHEAP_POLICY` chooses the kind of memory that it serves.
///
/// | Policy | [`Heap::new`] | [`Heap::driver_visible`] |
/// |---|---|---|
/// | `nomanaged` | plain | plain |
/// | `pinned` | pinned for cuheap's copies, pageable to other libraries | pinned for every library |
/// | `managed` | plain | managed |
///
/// Where that kind cannot be had it serves plain memory, counts it, and says so once.
///
/// ```
/// #[global_allocator]
/// static HEAP: cuheap::Heap = cuheap::Heap::new();
///
/// let data = vec![1.0f32; 1 << 20];
/// assert!(cuheap::lookup(data.as_ptr()).is_some());
/// ```
#[derive(Debug, Default)]
pub struct Heap(pub(super) Router);

impl Heap {
    /// A heap that no correct program can tell from another, under any policy. It never calls the
    /// driver, and other CUDA libraries see all of it as pageable memory.
    pub const fn new() -> Self {
        Self(Router {
            driver_visible: false,
        })
    }

    /// A heap that the driver sees as pinned or managed, when the policy says so.
    ///
    /// # Safety
    ///
    /// - No code in the program relies on an asynchronous copy of heap memory blocking. cudarc's
    ///   `clone_htod`, `clone_dtoh` and `memcpy_*` do when given a `Vec` or a slice, and so does
    ///   candle. A [`Queue`](crate::Queue)'s copies do not.
    /// - No stream callback allocates, since an allocation may call the driver. It may free.
    /// - Nothing resets the primary context, as `cudaDeviceReset` does. That unmaps all managed
    ///   memory, the heap's with it, and unpins the rest.
    /// - No managed block is given to `O_DIRECT`, io_uring's registered buffers or RDMA. The kernel
    ///   cannot pin its pages, so those need plain memory, as from a [`plain_scope`](crate::plain_scope).
    pub const unsafe fn driver_visible() -> Self {
        Self(Router {
            driver_visible: true,
        })
    }

    /// The class of `layout`, if the thread's cache may serve it.
    #[inline(always)]
    fn cached_class(&self, thread: &Thread, layout: Layout) -> Option<Class> {
        let reach = reach(layout);
        let limit = thread.fast_limit(self.0.driver_visible);
        // SAFETY: no fast limit is above `SMALL_MAX`.
        (reach < limit).then(|| unsafe { Class::of_small_reach(reach) })
    }

    #[inline(always)]
    fn allocate(&self, layout: Layout, intent: Intent) -> *mut u8 {
        let thread = thread::current();
        let Some(class) = self.cached_class(thread, layout) else {
            return self.0.allocate_slowly(layout, intent);
        };
        let Some(addr) = thread.bin(class).pop() else {
            return self.allocate_after_miss(layout, intent, class);
        };
        if intent == Intent::Zeroed {
            // SAFETY: the block is new, and at least this long.
            unsafe { (addr as *mut u8).write_bytes(0, layout.size()) };
        }
        addr as *mut u8
    }

    #[inline(never)]
    fn allocate_after_miss(&self, layout: Layout, intent: Intent, class: Class) -> *mut u8 {
        let thread = thread::current();
        let simple = thread.home() == Arena::PLAIN && thread.has_cache();
        if simple && intent != Intent::Zeroed {
            return thread.refill(class).unwrap_or(0) as *mut u8;
        }
        self.0.allocate_slowly(layout, intent)
    }

    /// Tries to give a block a new layout without moving it.
    #[inline(never)]
    fn resize(&self, addr: usize, old: Layout, new: Layout) -> bool {
        let thread = thread::current();
        let Some(span) = Span::at(addr) else {
            return false;
        };
        // A block moves to the kind that is wanted now, but is not unpinned just for being small.
        // One that is plain for want of room is resized too, or each step would be a copy.
        let stays = match (self.0.route(thread, new.size()).1, thread.scope.get()) {
            (Ok(wanted), Some(_)) => wanted == Arena::of(span),
            (Ok(wanted), None) => {
                wanted == Arena::of(span)
                    || wanted == Arena::PLAIN
                    || self.0.route(thread, old.size()).1 == Ok(wanted)
                        && route::is_refusing(wanted)
            }
            (Err(_), _) => true,
        };
        stays
            && !Arena::would_strand(span, new.size())
            && Arena::resize(span, addr, new, new.size() < old.size(), start::shard())
    }
}

// SAFETY: blocks fit their layouts and never overlap, and nothing here unwinds.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.allocate(layout, Intent::Uninitialised)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.allocate(layout, Intent::Zeroed)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let addr = block as usize;
        // SAFETY: the caller gives up a live block, which has this layout's class.
        unsafe {
            match Class::of(layout) {
                None => free_uncached(addr),
                Some(class) if caution::needs_lookup(class, addr) => free_with_care(addr, class),
                Some(class) if thread::current().bin(class).push(addr) => {}
                Some(class) => free_to_full_bin(addr, class),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: `realloc` requires a size that is valid with this alignment.
        let new = unsafe { Layout::from_size_align_unchecked(size, old.align()) };
        if Class::of(old) == Class::of(new) {
            let cached = self.cached_class(thread::current(), new);
            if cached.is_some_and(|class| !caution::needs_lookup(class, block as usize))
                || self.resize(block as usize, old, new)
            {
                return block;
            }
        }
        let moved = self.allocate(
            new,
            if size > old.size() {
                Intent::Growing
            } else {
                Intent::Uninitialised
            },
        );
        if !moved.is_null() {
            if Class::of(old).is_none_or(|class| caution::needs_lookup(class, block as usize)) {
                marks::note_move(block as usize, moved as usize);
            }
            // SAFETY: both blocks are live, distinct and long enough; the caller gives up the old.
            unsafe {
                density::move_bytes(block as usize, old.size(), moved as usize, size);
                self.dealloc(block, old);
            }
        }
        moved
    }
}

/// # Safety
/// `addr` is a live block of the global heap, and is not used again.
#[inline(never)]
unsafe fn free_uncached(addr: usize) {
    // SAFETY: the caller gives up a block that an arena allocated.
    unsafe { Arena::free(addr, start::shard()) };
}

/// Frees a small block that may be marked, or from another arena than the cache's.
///
/// # Safety
/// `addr` is a live block of the global heap, and is not used again.
#[inline(never)]
unsafe fn free_with_care(addr: usize, class: Class) {
    let thread = thread::current();
    // SAFETY: the caller gives up a live small block. It goes to the cache only once it is known to
    // be unmarked and from the cache's arena.
    unsafe {
        let slab = Span::slab_at(addr);
        if Arena::of(slab) != thread.home() || marks::is_marked(slab, addr) {
            free_uncached(addr);
        } else if !thread.bin(class).push(addr) {
            free_to_full_bin(addr, class);
        }
    }
}

/// # Safety
/// `addr` is a live, unmarked block of this class, which is not used again. If the thread has a
/// cache, the block is from its arena.
#[inline(never)]
unsafe fn free_to_full_bin(addr: usize, class: Class) {
    let thread = thread::current();
    // A thread that only frees gets a cache too, so that its frees go back in batches.
    let had_cache = thread.has_cache();
    if !had_cache && !thread.is_routed() {
        start::shard();
        thread.cache_from(route::first_home(Arena::PLAIN));
    }
    if had_cache {
        thread.make_room(class);
    }
    if !thread.bin(class).push(addr) {
        // SAFETY: the caller gives up a live block, which no cache has taken.
        unsafe { free_uncached(addr) };
    }
}
