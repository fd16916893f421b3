//! The few driver calls that are made from inside the allocator, or whose ABI varies by version.
//!
//! They go through a `dlopen` table of our own, because cudarc's loader allocates and panics.
//! Nothing here allocates, except to turn a [`Refusal`] into an [`Error`](crate::Error).

mod context;
mod lifetime;
mod memory;
mod refusal;
pub(crate) mod sync;
mod table;

pub(crate) use context::{RelaxedCapture, Session, check_managed_access};
pub(crate) use lifetime::{
    Permit, absence, close_if_inherited, forbid_on_this_thread, look_for_start, may_call, permit,
    ready, start, stay_loaded, usable,
};
pub use memory::Advice;
pub(crate) use memory::{describe, prefetch};
pub(crate) use refusal::Refusal;
