//! One engine for every kind of host memory, with `GlobalAlloc` on top.
//!
//! From the bottom: `span` describes a run of pages; `pages` splits and merges them; a `shard`
//! holds one thread's slabs and recent spans; an `arena` is all of those for one backing; `thread`
//! caches the global heap's small blocks. No state lies inside a block. `idle` gives memory back;
//! `allocation` serves boxes, pools and allocators, and `route` the global heap.
//!
//! Locks nest in the order in which `fork` takes them. None is held across a driver call.

mod advice;
mod allocation;
mod allocators;
mod arena;
mod class;
mod control;
mod fork;
mod global;
mod idle;
mod marks;
mod outlook;
mod pages;
mod pool;
mod route;
mod scope;
mod shard;
mod span;
mod thread;
mod validate;

pub use advice::advise;
pub(crate) use allocation::Allocation;
pub use allocators::{ManagedAlloc, PinnedAlloc};
pub use control::{configure, stats, trim};
pub use global::Heap;
pub(crate) use idle::with_room_to_pin;
pub(crate) use marks::{Ticket, Watch, take_moved, watch};
pub use outlook::Outlook;
pub use pool::{Pool, PoolStats};
pub use scope::{managed_scope, pinned_scope, plain_scope};
pub use validate::validate_heap;

/// Runs once, when any thread first uses the heap.
fn start_up() {
    fork::install_handlers();
    let _ = crate::backing::janitor::HEAP.set(idle::DUTIES);
}
