//! One engine for every kind of host memory, with `GlobalAlloc` on top.
//!
//! From the bottom: `span` describes a run of pages; `pages` splits and merges them; `density` places
//! huge pages; a `shard` holds a thread's slabs and recent spans; an `arena` is all of those for one
//! backing; each `thread` has a `cache` of the global heap's small blocks; `idle` gives memory back;
//! `start` sets up a first use; `allocation` serves boxes, pools and allocators, and `route` the global
//! heap. No state lies inside a block.
//!
//! Locks nest in the order in which `fork` takes them. None is held across a driver call.

mod advice;
mod allocation;
mod allocators;
mod allowance;
mod arena;
mod cache;
mod class;
mod control;
mod density;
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
mod start;
mod thread;
mod validate;

pub use advice::advise;
pub(crate) use allocation::{Allocation, with_room_to_pin};
pub use allocators::{ManagedAlloc, PinnedAlloc};
pub use control::{configure, stats, trim};
pub use global::Heap;
pub(crate) use marks::{Ticket, Watch, take_moved, watch};
pub use outlook::Outlook;
pub(crate) use pool::Charge;
pub use pool::{Pool, PoolStats};
pub(crate) use scope::Scope;
pub use scope::{managed_scope, pinned_scope, plain_scope};
pub use validate::validate_heap;
