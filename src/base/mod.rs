//! What every layer uses: kinds of memory, locks, lists, text, threads and the reclaimer.

mod kind;
pub(crate) mod list;
mod range_set;
pub(crate) mod reclaim;
pub(crate) mod sync;
mod text;
pub(crate) mod thread;

pub use kind::{Fallback, Kind, Route};
pub(crate) use range_set::RangeSet;
pub(crate) use sync::{lock, wait_until};
pub(crate) use text::{Bytes, say};
