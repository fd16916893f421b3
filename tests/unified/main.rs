//! `Unified` buffers, and the device limit.

mod coherence;
mod common;
mod copies;
mod interop;
mod limit;
mod model;
mod paging;

cuheap_support::init!();
