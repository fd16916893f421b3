//! The ends of a copy between any number of buffers.

use super::plan::Sides;
use super::shape::{Direction, Seams};
use crate::Result;
use crate::gpu::{ByteRange, Call, Gpu};

/// The sources of a copy, and then its destinations. There is at least one of each, and the ranges of
/// a side are all on the host or all on one GPU.
#[derive(Clone, Copy)]
pub(super) struct Ranges<'a> {
    pub(super) all: &'a [ByteRange<'a>],
    sources: usize,
}

impl<'a> Ranges<'a> {
    pub(super) fn new(all: &'a [ByteRange<'a>], sources: usize) -> Self {
        Self { all, sources }
    }

    pub(super) fn sources(self) -> &'a [ByteRange<'a>] {
        &self.all[..self.sources]
    }

    pub(super) fn destinations(self) -> &'a [ByteRange<'a>] {
        &self.all[self.sources..]
    }

    /// The host's side of a copy in `direction`.
    #[inline]
    pub(super) fn on_host(self, direction: Direction) -> &'a [ByteRange<'a>] {
        match direction {
            Direction::Up => self.sources(),
            Direction::Down => self.destinations(),
        }
    }

    /// Where runs must not be joined. A copy between two ranges has no such place.
    #[inline]
    pub(super) fn seams(self, gpu: &'static Gpu) -> Seams {
        match self.all.len() {
            2 => Seams::default(),
            _ => Seams::of(gpu, self.all),
        }
    }

    #[inline]
    pub(super) fn sides(self, call: &Call) -> Result<Sides> {
        Sides::of(call.stream().gpu(), &self.all[0], &self.all[self.sources])
    }
}
