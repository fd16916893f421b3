//! Gets and returns big segments of memory, says what an address is, and owns the limits.

mod children;
mod classify;
pub(crate) mod fork;
pub(crate) mod huge;
mod in_place;
pub(crate) mod janitor;
mod limit;
mod managed;
pub(crate) mod os;
mod pinned;
mod plain;
mod registration;
pub(crate) mod release;
mod segment;
mod touch;
mod twin;

pub use classify::kind_of;
pub(crate) use classify::{
    Ask, Lease, Memory, Stretch, classify, classify_without_waiting, is_ours,
};
pub(crate) use huge::expect_dense;
pub(crate) use in_place::InPlace;
pub(crate) use janitor::defer_unpin;
pub(crate) use managed::limit as managed_limit;
pub(crate) use os::is_stack;
pub(crate) use segment::{Backing, Segment, any_registered_on_use, for_each_segment};
pub(crate) use twin::file as check_twins;
