//! How an arena gets segments and gives memory back. All of it runs with no lock held, so a slow
//! pin stalls only the thread that needs it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Arena, Intent};
use crate::backing::{Backing, Segment, janitor, os, release};
use crate::config::{Key, settings};
use crate::driver::{self, Advice, Refusal, Session};
use crate::heap::marks;
use crate::heap::pages::{Fit, Pages, SHARED_SEGMENT_MAX};
use crate::heap::shard::CACHED_SPAN_MAX;
use crate::heap::span::Span;
use crate::registry::{self, CHUNK};

/// A multiple of every page size that Linux uses.
const SEGMENT_UNIT: usize = 64 << 10;
/// Plain segments cost only address space, and blocks merge and grow only within one.
const PLAIN_SEGMENT: usize = 1 << 30;

impl Arena {
    /// Takes a span that the free pages do not have, and enters it in the page map.
    #[cold]
    pub(super) fn grow(
        self,
        len: usize,
        align: usize,
        intent: Intent,
    ) -> Result<&'static Span, Refusal> {
        let span = self.find_room(len, align, intent)?;
        registry::enter_span(span.range(), &span.entry);
        Ok(span)
    }

    fn find_room(self, len: usize, align: usize, intent: Intent) -> Result<&'static Span, Refusal> {
        let search = |fit| self.pages().lock().take(len, align, fit);
        let found_more = match self.0 {
            Backing::Plain => false,
            Backing::Managed => Self::free_advised(),
            _ => self.pin_reserve(),
        };
        if let Some(span) = found_more.then(|| search(Fit::Good)).flatten() {
            return Ok(span);
        }
        let least = (len.checked_add(align.saturating_sub(CHUNK)))
            .filter(|&least| least <= isize::MAX as usize)
            .ok_or(Refusal::NO_RECORDS)?
            .next_multiple_of(SEGMENT_UNIT);
        if self == Self::PLAIN && len > SHARED_SEGMENT_MAX {
            // They are too small for what the program does now, and may be resident.
            self.release_vacant(|_, _| true);
        }
        let from_new = |size| {
            self.add_segment(size, len > CACHED_SPAN_MAX, |pages, span| {
                pages.carve(span, len, align)
            })
        };
        let mut size = self.segment_size(least, intent);
        let refusal = loop {
            match from_new(size) {
                Err(refusal) if refusal.is_shortage() && size > least => {
                    size = (size / 4 / CHUNK * CHUNK).max(least);
                }
                Err(refusal) if refusal.is_final() => return Err(refusal),
                Err(refusal) => break refusal,
                span => return span,
            }
        };
        self.drain_shards();
        if let Some(span) = search(Fit::Any) {
            return Ok(span);
        }
        // Other memory goes back through the driver, so whether to wait for that is the caller's choice.
        if self != Self::PLAIN {
            return Err(refusal);
        }
        self.release_vacant(|_, _| true);
        from_new(least)
    }

    fn segment_size(self, least: usize, intent: Intent) -> usize {
        let held = self.pages().lock().size;
        let (usual, room_to_grow) = match self.0 {
            Backing::Plain => (PLAIN_SEGMENT.min(os::address_space() / 32), least),
            // So that about 3% at most is held ahead of need.
            _ => ((held / 32).clamp(CHUNK, SHARED_SEGMENT_MAX), least / 4),
        };
        let wanted = match intent {
            Intent::Growing => least.saturating_add(room_to_grow).min(isize::MAX as usize),
            _ => least,
        };
        let usual = usual / CHUNK * CHUNK;
        if self == Self::PLAIN {
            wanted.max(usual).next_multiple_of(CHUNK)
        } else if usual % least <= usual / 16 && wanted <= usual {
            usual
        } else {
            // Whole blocks of this size, so that a run of them leaves nothing over.
            wanted
                .max(usual / least * least)
                .next_multiple_of(SEGMENT_UNIT)
        }
    }

    /// Adds a segment, and runs `first` on its span before any other thread can take it.
    fn add_segment<T>(
        self,
        size: usize,
        for_large: bool,
        first: impl FnOnce(&mut Pages, &'static Span) -> Option<T>,
    ) -> Result<T, Refusal> {
        let segment = Segment::obtain(self.0, size)?;
        segment.for_large.store(for_large, Relaxed);
        if self != Self::PLAIN {
            janitor::start();
        }
        let mut pages = self.pages().lock();
        let Some(span) = pages.adopt(segment) else {
            drop(pages);
            // SAFETY: nothing has seen the segment.
            let _ = unsafe { segment.release() };
            return Err(Refusal::NO_RECORDS);
        };
        first(&mut pages, span).ok_or(Refusal::NO_RECORDS)
    }

    /// Pins `CUHEAP_RESERVE` in this arena, once in the process, and says whether it did.
    pub fn pin_reserve(self) -> bool {
        static DONE: AtomicBool = AtomicBool::new(false);
        let size = settings().reserve().next_multiple_of(SEGMENT_UNIT);
        if size == 0 || DONE.swap(true, Relaxed) {
            return false;
        }
        settings().fix(Key::Reserve);
        let added = self.add_segment(size, false, |pages, span| {
            pages.reserve = span.segment.get();
            Some(())
        });
        match added {
            Err(Refusal::Forbidden) => DONE.store(false, Relaxed),
            Err(refusal) => {
                crate::base::say(format_args!("CUHEAP_RESERVE is not pinned: {refusal}"))
            }
            Ok(()) => {}
        }
        added.is_ok()
    }

    /// Clears the advice of freed managed blocks, so that they can be reused. Says whether there were any.
    pub fn free_advised() -> bool {
        let mut any = false;
        while driver::may_call() != Err(Refusal::Forbidden)
            && let Some(addr) = marks::take_held()
        {
            if let Some(block) = Span::at(addr).and_then(|span| span.entry.block_at(addr)) {
                // Advice that cannot be withdrawn costs speed only, so the block is reused anyway.
                let _ = Session::open().and_then(|session| session.advise(block, Advice::Clear));
            }
            // SAFETY: its owner has freed the block, and its mark is gone.
            unsafe { Self::free(addr, 0) };
            any = true;
        }
        if any {
            Self(Backing::Managed).drain_shards();
        }
        any
    }

    /// Releases the wholly free segments that `chosen` picks. Those that need the driver wait for
    /// running kernels.
    pub fn release_vacant(self, chosen: impl Fn(&Pages, &Span) -> bool) {
        release::run(|| {
            let mut vacant = self.pages().lock().take_vacant(chosen);
            while let Some(span) = vacant.pop_front() {
                let Some(segment) = span.segment.get() else {
                    continue;
                };
                let first_span = segment.first_span.swap(0, Relaxed);
                // SAFETY: the segment holds no block, and is in no list.
                if unsafe { segment.release() }.is_ok() {
                    self.pages().lock().forget(span);
                } else {
                    segment.first_span.store(first_span, Relaxed);
                    self.pages().lock().restore(span);
                }
            }
        });
    }

    /// Gives at least `bytes` of free plain memory back to the system, if there is so much.
    pub fn purge(mut bytes: usize) {
        let pages = Self::PLAIN.pages();
        while bytes > 0 {
            let Some(span) = pages.lock().take_dirty(bytes) else {
                return;
            };
            bytes = bytes.saturating_sub(span.dirty().len());
            // To the end of the huge page, which is resident though it was never handed out.
            let (dirty, range) = (span.dirty(), span.range());
            let start = (dirty.start / CHUNK * CHUNK).max(range.start);
            // SAFETY: the span is free, and is in no list.
            unsafe { os::purge(start..dirty.end.next_multiple_of(CHUNK).min(range.end)) };
            let mut pages = pages.lock();
            span.set_dirty(0..0);
            pages.restore(span);
        }
    }
}
