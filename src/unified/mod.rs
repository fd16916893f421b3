//! `Unified`: one buffer for the host and for kernels, coherent by range.
//!
//! A `buffer` knows which of its places has the newest bytes of each range: its host `pages`, or an
//! `extent` of device memory. `transfer` moves bytes between those on the streams of `movers`. The
//! `host` gets references through a `window`, and queued work gets addresses through a `hold`.
//! When a GPU is full, its `pager` chooses what to `evict` and what to fetch ahead.

mod buffer;
mod ends;
mod evict;
mod extent;
mod fetch;
mod hold;
mod host;
mod index;
mod interop;
mod movers;
mod pager;
mod pages;
mod pinning;
mod read_ahead;
mod transfer;
mod typed;
mod view;
mod window;

pub use typed::Unified;
pub use view::{UnifiedView, UnifiedViewMut};

pub(crate) use ends::start_move;
pub(crate) use hold::{Holds, Target};

/// A span of bytes, by their offsets in a buffer.
type Offsets = std::ops::Range<u64>;

/// The line of the user's program that made a call.
type Site = &'static std::panic::Location<'static>;

fn size_of_span(span: &Offsets) -> usize {
    (span.end - span.start) as usize
}

#[inline]
fn covers(outer: &Offsets, inner: &Offsets) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// What two spans have in common, given that they overlap.
fn common(a: &Offsets, b: &Offsets) -> Offsets {
    a.start.max(b.start)..a.end.min(b.end)
}
