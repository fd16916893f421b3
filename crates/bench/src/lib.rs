//! cuheap's benchmarks.
//!
//! A program has one global allocator and one policy, so `cuheap-bench` measures nothing itself. It
//! hands tasks to workers, one binary for each allocator, and tabulates what they send back.

// Each uses only those above it.
mod harness;

mod gpu;

mod groups;

pub mod command;

pub use harness::Allocator;
use harness::Worker;

/// The `main` of the worker whose global allocator is `allocator`. `trim` asks that allocator to
/// give back all the memory that it can.
pub fn work(allocator: Allocator, trim: fn()) -> std::process::ExitCode {
    Worker::serve(allocator, trim, groups::Task::perform)
}
