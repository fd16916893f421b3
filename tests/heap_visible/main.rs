//! The heap under `Heap::driver_visible()`.

#[path = "../heap_common/mod.rs"]
mod common;

cuheap_support::init!();

#[global_allocator]
// SAFETY: these tests wait for their copies, and their stream callbacks only free.
static HEAP: cuheap::Heap = unsafe { cuheap::Heap::driver_visible() };
const DRIVER_VISIBLE: bool = true;
