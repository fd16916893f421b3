//! Which free span a request gets.

use std::ops::RangeInclusive;

use super::{FIRST, Pages, SECOND, list_for};
use crate::backing::{self, Backing, Segment};
use crate::base::list::List;
use crate::heap::shard::CACHED_SPAN_MAX;
use crate::heap::span::Span;
use crate::registry::{CHUNK, PAGE};

/// How far down one list an ordinary search looks.
const PATIENCE: usize = 12;
/// A larger segment that costs memory was made for one block. Small tenants would keep it from
/// being released, so it takes only blocks of an eighth of its size or more.
pub(super) const SHARED_SEGMENT_MAX: usize = 32 << 20;
/// A growing block is best placed where it can become this many times as long.
const AMPLE: usize = 16;

/// How hard a search tries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) enum Fit {
    /// Only pages that cost no fault.
    Resident,
    Good,
    /// Anything at all, because no new segment can be had.
    Any,
    /// Room for a block that is still short. Once it is freed, a shard lends its span to any other.
    RoomForShort,
}

impl Fit {
    fn room_for(len: usize) -> Self {
        match len <= CACHED_SPAN_MAX {
            true => Self::RoomForShort,
            false => Self::Resident,
        }
    }
}

impl Pages {
    /// Takes `len` bytes at a multiple of `align`.
    pub fn take(&mut self, len: usize, align: usize, fit: Fit) -> Option<&'static Span> {
        let span = self.find(len, align, fit)?;
        self.carve(span, len, align)
    }

    /// The size of a segment that is to hold several blocks. It keeps about 3% ahead of need.
    pub fn usual_segment(&self) -> usize {
        (self.allowance.used / 32).clamp(CHUNK, SHARED_SEGMENT_MAX) / CHUNK * CHUNK
    }

    pub fn has_room(&mut self, len: usize, align: usize) -> bool {
        self.find(len, align, Fit::Good).is_some()
    }

    /// As `take`, from the start of a much longer span, so that the block can grow where it lies.
    pub fn take_with_room(&mut self, len: usize, align: usize) -> Option<&'static Span> {
        let mut lens = [AMPLE, 4, 2]
            .into_iter()
            .map(|times| len.saturating_mul(times));
        let (span, room) =
            lens.find_map(|room| Some((self.find(room, align, Fit::room_for(len))?, room)))?;
        self.carve_for(span, len, align, room)
    }

    /// As `take`, from an empty segment of one of these `sizes` that last held large blocks.
    pub fn take_from_vacant(
        &mut self,
        len: usize,
        align: usize,
        sizes: RangeInclusive<usize>,
    ) -> Option<&'static Span> {
        let mut spans = self.sets[SECOND].lists.iter().rev().flat_map(List::iter);
        let span = spans.find(|span| {
            span.is_whole_segment() && sizes.contains(&span.len.get()) && !span.is_demoted()
        })?;
        self.carve(span, len, align)
    }

    /// Whether a block that is growing by leaps to `len` should move to ample room now, while it is
    /// short, rather than be copied once it has filled the room that it has.
    pub fn has_better_room(&mut self, span: &Span, len: usize) -> bool {
        let (old, ample) = (span.len.get(), len.saturating_mul(AMPLE));
        let free_after = span.after.get().filter(|after| after.is_free());
        len >= old + old / 2
            && old + free_after.map_or(0, |after| after.len.get()) < ample
            && self.find(ample, PAGE, Fit::room_for(len)).is_some()
    }

    fn find(&mut self, len: usize, align: usize, fit: Fit) -> Option<&'static Span> {
        let mut sets = [FIRST, SECOND].into_iter();
        sets.find_map(|set| self.find_in(set, len, align, fit))
    }

    fn find_in(&mut self, set: usize, len: usize, align: usize, fit: Fit) -> Option<&'static Span> {
        let patience = if fit == Fit::Any {
            usize::MAX
        } else {
            PATIENCE
        };
        let mut from = list_for(len);
        while let Some(index) = self.sets[set].next_filled(from) {
            for span in self.sets[set].lists[index].iter().take(patience) {
                if span.is_demoted() {
                    self.unfile(span);
                    self.file(span);
                } else if span.base().next_multiple_of(align).saturating_add(len)
                    <= span.range().end
                    && self.suits(span, len, fit)
                {
                    return Some(span);
                }
            }
            from = index + 1;
        }
        None
    }

    fn suits(&self, span: &Span, len: usize, fit: Fit) -> bool {
        match (fit, span.backing.get()) {
            (Fit::Any, _) | (Fit::Good, Backing::Plain) => true,
            (_, Backing::Plain) => span.dirty().start == span.base() && span.dirty().len() >= len,
            _ => {
                let size = span.segment.get().map_or(0, Segment::len);
                let is_too_large = (len < size / 2 || fit == Fit::RoomForShort)
                    && self.would_pin_in_vain(span, size);
                match (
                    usize::from(span.filed.get()) == FIRST + 1,
                    len > CACHED_SPAN_MAX,
                ) {
                    (is_for_small, false) => is_for_small,
                    (true, true) => {
                        span.is_whole_segment() && !is_too_large || self.is_reserve(span)
                    }
                    (false, true) => {
                        !is_too_large && (size <= SHARED_SEGMENT_MAX || len >= size / 8)
                    }
                }
            }
        }
    }

    /// Whether the segment of `span`, which has `size` bytes, was made for a block that the GPU never saw.
    /// One copy of a smaller tenant would register all of it, and then it could not go back. A program
    /// that has copied no such block gets to reuse more.
    fn would_pin_in_vain(&self, span: &Span, size: usize) -> bool {
        let ordinary = match backing::any_registered_on_use() {
            true => self.usual_segment(),
            false => SHARED_SEGMENT_MAX,
        };
        size > 2 * ordinary && span.segment.get().is_some_and(Segment::is_pageable)
    }
}
