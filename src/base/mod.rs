//! What every layer uses: kinds of memory, locks, lists, text, files, threads and the reclaimer.

pub(crate) mod file;
mod kind;
pub(crate) mod list;
pub(crate) mod process;
mod range_set;
pub(crate) mod reclaim;
pub(crate) mod sync;
mod text;
pub(crate) mod thread;

pub use kind::{Fallback, Kind, Route};
pub(crate) use range_set::RangeSet;
pub(crate) use sync::{coarse_time, cpu_time, lock, wait_until};
pub(crate) use text::{Bytes, say};

/// Tells the compiler that the calling branch is rarely taken. `std::hint` has this from Rust 1.95.
#[cold]
#[inline(always)]
pub(crate) fn cold_path() {}
