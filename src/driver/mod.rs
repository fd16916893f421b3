//! The few driver calls that are made from inside the allocator, or whose ABI varies by version.
//!
//! They go through a `dlopen` table of our own, because cudarc's loader allocates and panics.
//! Nothing here allocates, except to turn a [`Refusal`] into an [`Error`](crate::Error).

mod backoff;
mod context;
mod lifetime;
mod memory;
pub(crate) mod numa;
mod refusal;
mod table;

pub(crate) use context::{RelaxedCapture, Session, check_managed_access};
pub(crate) use lifetime::{
    Permit, absence, at_exit, before_fork, close_if_inherited, forbid_on_this_thread, is_started,
    look_for_start, may_call, out_of_reach, permit, ready, run_fork_hook, start, stay_loaded,
    unless_exiting, usable,
};
pub use memory::Advice;
pub(crate) use memory::{describe, prefetch, version};
pub(crate) use refusal::{Refusal, is_fatal};
pub(crate) use table::{elapsed_time, parameter_info};
