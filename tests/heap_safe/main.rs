//! The heap under `Heap::new()`.

#[path = "../heap_common/mod.rs"]
mod common;

cuheap_support::init!();

#[global_allocator]
static HEAP: cuheap::Heap = cuheap::Heap::new();
const DRIVER_VISIBLE: bool = false;
