//! The upper end of a plain segment, which is mapped and unmapped as it is needed.

use std::sync::atomic::Ordering::Relaxed;

use super::{Pages, join};
use crate::backing::{Backing, Segment};
use crate::heap::span::Span;
use crate::registry::CHUNK;
use crate::registry::meta::Zeroed;

/// The most that a plain segment grows by ahead of need.
const STEP_MAX: usize = 32 << 20;

impl Pages {
    /// Makes a plain segment end in a free span of at least `len` bytes, and gives that.
    pub fn extend(&mut self, segment: &'static Segment, len: usize) -> Option<&'static Span> {
        let last = last_span(segment)?;
        let missing = len.saturating_sub(if last.is_free() { last.len.get() } else { 0 });
        if missing > 0 {
            let (added, end) = (
                self.spare.pop_front().or_else(Span::leak)?,
                last.range().end,
            );
            let mut sizes = [missing.max(step_for(segment)), missing].into_iter();
            if !sizes.any(|more| segment.extend(more.next_multiple_of(CHUNK)).is_some()) {
                self.spare.push_front(added);
                return None;
            }
            added.describe(segment, end..segment.entry.range().end);
            join(added, None);
            join(last, Some(added));
            self.restore(added);
        }
        last_span(segment)
    }

    /// Unmaps most of the clean top of a free span, if that is the end of a plain segment.
    pub fn trim_segment(&mut self, span: &'static Span) {
        let is_last = span.backing.get() == Backing::Plain && span.after.get().is_none();
        let Some(segment) = span.segment.get().filter(|_| is_last) else {
            return;
        };
        let clean = if span.dirty().is_empty() {
            span.base()
        } else {
            span.dirty().end
        };
        let end = (clean + CHUNK).next_multiple_of(CHUNK);
        if end + step_for(segment) < span.range().end {
            self.unfile(span);
            // SAFETY: that part of the span is free, and leaves the records here.
            unsafe { segment.truncate(end) };
            span.len.set(end - span.base());
            self.file(span);
        }
    }
}

fn last_span(segment: &Segment) -> Option<&'static Span> {
    // SAFETY: it is 0 or the address of a span, and spans are never unmapped.
    unsafe { (segment.last_span.load(Relaxed) as *const Span).as_ref() }
}

fn step_for(segment: &Segment) -> usize {
    (segment.len() / 8).min(STEP_MAX)
}
