//! Platforms other than the one at hand, as the simulator plays them. On a GPU these tests skip.

mod common;
mod drivers;
mod large_pages;
mod page_tables;
mod peers;
mod pools;
mod tour;

cuheap_support::init!();

#[global_allocator]
static HEAP: cuheap::Heap = cuheap::Heap::new();
