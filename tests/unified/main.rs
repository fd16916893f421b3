//! `Unified` buffers, and the device limit.

mod coherence;
mod common;
mod copies;
mod deep;
mod deep_layout;
mod interop;
mod limit;
mod model;
mod paging;

cuheap_support::init!();
