//! Copies between any two ends.
//!
//! A copy is two `ByteRange`s and a `Shape`. `plan` splits the shape by what its host memory is,
//! `strategy` chooses how each part moves, and `run` submits the parts to `dma` or `staging`.

mod dma;
mod element;
mod ends;
mod file;
mod many;
mod off_stream;
mod packed;
mod plan;
mod queue;
mod ranges;
mod run;
mod shape;
mod snapshot;
mod staging;
mod strategy;

pub use element::Element;
pub use ends::{Destination, Owned, Source, Tracked};
pub use queue::Queue;

pub(crate) use ends::{UNIFIED_ENDS, UnifiedEnds, unified_among};
pub(crate) use file::{BackgroundCopy, FileCopy};
pub(crate) use plan::require_reachable;
pub(crate) use shape::{Direction, Rows, Run, Shape};
pub(crate) use staging::ask_for_huge_pages;
pub(crate) use strategy::Timing;
