//! cuheap beside cudarc and beside other work: never a wrong byte, and never a hidden wait.
//!
//! `programs` and `waits` search random programs for such faults. `wrong_bytes` and `hidden_waits`
//! hold the known ones. Every test runs in a process of its own.

#[allow(dead_code, reason = "shared with the main suite, which uses the rest")]
#[path = "../transfer/common.rs"]
mod common;
mod random;
mod setup;

mod hidden_waits;
mod in_place;
mod programs;
mod waits;
mod wrong_bytes;

cuheap_support::init!();

/// It is plain memory, unless a test sets the policy.
#[global_allocator]
static HEAP: cuheap::Heap = cuheap::Heap::new();
