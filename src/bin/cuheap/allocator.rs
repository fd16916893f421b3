//! The command's heap.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::CStr;
use std::sync::LazyLock;

use cuheap::Heap;

/// Set for a process that runs one check of the managed policy. It holds that check's name.
pub const MANAGED_CHECK: &CStr = c"SELFTEST_OF_CUHEAP";

/// `Heap::new()`, which never serves managed memory, unless this process is to check that.
pub struct ChosenHeap;

fn chosen() -> &'static Heap {
    static SAFE: Heap = Heap::new();
    // SAFETY: the checks of the managed policy copy only through a queue, and set no callbacks.
    static VISIBLE: Heap = unsafe { Heap::driver_visible() };
    // SAFETY: the command never changes its environment. `env::var` would allocate.
    static IS_CHECK: LazyLock<bool> =
        LazyLock::new(|| !unsafe { libc::getenv(MANAGED_CHECK.as_ptr()) }.is_null());
    if *IS_CHECK { &VISIBLE } else { &SAFE }
}

// SAFETY: the choice never changes, so every call goes to the same heap.
unsafe impl GlobalAlloc for ChosenHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's layout has a size, which is all that the heap asks.
        unsafe { chosen().alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's layout has a size, which is all that the heap asks.
        unsafe { chosen().alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's live block came from this heap with this layout.
        unsafe { chosen().dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the block came from this heap with this layout, and the caller has checked the size.
        unsafe { chosen().realloc(block, layout, size) }
    }
}
