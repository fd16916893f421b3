//! How an arena gets segments and gives memory back. All of it runs with no lock held, so a slow
//! pin stalls only the thread that needs it.

use std::alloc::Layout;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Arena, Intent};
use crate::backing::{Backing, Segment, huge, janitor, os, release};
use crate::base::sync::Guard;
use crate::config::{Key, settings};
use crate::driver::{self, Advice, Refusal, Session};
use crate::heap::pages::{Fit, Pages};
use crate::heap::shard::CACHED_SPAN_MAX;
use crate::heap::span::Span;
use crate::heap::{density, marks};
use crate::registry::{self, CHUNK, PAGE};

/// A multiple of every page size that Linux uses.
const SEGMENT_UNIT: usize = 64 << 10;
/// A longer plain block gets a segment of its own, in which it can grow for good, and which is
/// unmapped after it.
const SHARED_PLAIN_MAX: usize = 64 << 20;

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
            Backing::Plain | Backing::TwinOnUse => false,
            Backing::Managed => Self::free_advised(),
            _ => self.recycle_forked() || self.pin_reserve(),
        };
        if let Some(span) = found_more.then(|| search(Fit::Good)).flatten() {
            return Ok(span);
        }
        let least = (len.checked_add(align.saturating_sub(CHUNK)))
            .filter(|&least| least <= isize::MAX as usize)
            .ok_or(Refusal::NO_RECORDS)?
            .next_multiple_of(SEGMENT_UNIT);
        let is_shared = self == Self::PLAIN && len <= SHARED_PLAIN_MAX;
        if is_shared && let Some(span) = self.take_from_top(len, align) {
            return Ok(span);
        }
        if len > SHARED_PLAIN_MAX {
            // What is free is too small for what the program does now, and may be resident.
            self.release_vacant(|pages, span| !span.needs_driver() && !pages.is_reserve(span));
            self.purge(len);
        }
        // Once a GPU is in use, a large block's twin is likely to be registered. Half of a doubled block
        // may not be, and most segments of smaller blocks never are.
        let populate = driver::is_started()
            && match len {
                ..=CACHED_SPAN_MAX => density::are_slabs_dense(),
                _ => len <= SHARED_PLAIN_MAX || intent != Intent::Growing,
            };
        let from_new = |size| {
            self.add_segment(size, populate, |pages, span| {
                if is_shared {
                    pages.growing = span.segment.get();
                }
                pages.carve(span, len, align)
            })
        };
        let mut size = self.segment_size(least, intent);
        if len <= CACHED_SPAN_MAX
            && let Some(span) = self
                .pages()
                .lock()
                .take_from_vacant(len, align, least..=size)
        {
            return Ok(span);
        }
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

    /// Whether a large block would need no new segment, once any `CUHEAP_RESERVE` has been pinned.
    pub fn has_room_for(self, layout: Layout) -> bool {
        let len = layout.size().next_multiple_of(PAGE);
        let has_room = || self.pages().lock().has_room(len, layout.align());
        has_room() || self.0 == Backing::Pinned && self.pin_reserve() && has_room()
    }

    /// Makes twins again of the empty, registered ones that a fork made plain. Says whether it made any.
    fn recycle_forked(self) -> bool {
        let is_left_over = |_: &Pages, span: &Span| span.is_demoted() && span.needs_driver();
        let (mut vacant, mut any) = (self.pages().lock().take_vacant(is_left_over), false);
        while let Some(span) = vacant.pop_front() {
            // SAFETY: the segment holds no block, and is in no list.
            (span.segment.get()).inspect(|segment| unsafe { segment.share_again() });
            if !span.is_demoted() {
                span.set_dirty(span.range());
                any = true;
            }
            self.pages().lock().restore(span);
        }
        any
    }

    fn take_from_top(self, len: usize, align: usize) -> Option<&'static Span> {
        let (mut pages, padded) = (self.pages().lock(), len.checked_add(align - PAGE)?);
        let segment = pages.growing.filter(|_| align <= CHUNK)?;
        let top = pages.extend(segment, padded)?;
        pages.carve(top, len, align)
    }

    fn segment_size(self, least: usize, intent: Intent) -> usize {
        if self == Self::PLAIN {
            return least.next_multiple_of(CHUNK);
        }
        let usual = self.pages().lock().usual_segment();
        let wanted = match intent {
            Intent::Growing => least.saturating_add(least / 4).min(isize::MAX as usize),
            _ => least,
        };
        if usual % least <= usual / 16 && wanted <= usual {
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
        populate: bool,
        first: impl FnOnce(&mut Pages, &'static Span) -> Option<T>,
    ) -> Result<T, Refusal> {
        let segment = Segment::obtain(self.0, size)?;
        if populate {
            segment.populate();
        }
        if self != Self::PLAIN {
            janitor::summon();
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

    /// Pins `CUHEAP_RESERVE` in this arena, and says whether it did. That is done once in the
    /// process, and again if a fork has made it plain.
    pub fn pin_reserve(self) -> bool {
        static DONE: AtomicBool = AtomicBool::new(false);
        let size = settings().reserve().next_multiple_of(SEGMENT_UNIT);
        let is_lost = || {
            let lost = self.pages().lock().reserve.take_if(|it| it.is_demoted());
            lost.is_some_and(Segment::is_made_private) && driver::usable()
        };
        if size == 0 || DONE.swap(true, Relaxed) && !is_lost() {
            return false;
        }
        settings().fix(Key::Reserve);
        let added = self.add_segment(size, true, |pages, span| {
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
            if let Some(pages) = marks::live_block(addr).map(os::pages_within) {
                // Advice that cannot be withdrawn costs speed only, so the block is reused anyway.
                let _ = Session::open().and_then(|session| session.advise(pages, Advice::Clear));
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

    /// Gives at least `bytes` of free pageable memory back to the system, if there is so much.
    /// Says how many of them were dense.
    pub fn purge(self, mut bytes: usize) -> usize {
        let mut dense = 0;
        while bytes > 0 {
            let Some(span) = self.pages().lock().take_dirty(self.0, bytes) else {
                break;
            };
            let (dirty, range) = (span.dirty(), span.range());
            let resident = huge::resident_with(dirty.clone());
            let whole = resident.start.max(range.start)..resident.end.min(range.end);
            if dirty.len() >= CHUNK && os::is_dense(dirty.clone()) {
                dense += dirty.len();
            }
            // SAFETY: the span is free, and is in no list.
            let is_zeroed = (span.segment.get()).is_some_and(|it| unsafe { it.purge(whole) });
            bytes = bytes.saturating_sub(dirty.len());
            let mut pages = self.pages().lock();
            // A demoted span serves no more blocks, so nothing counts on its zeros.
            if is_zeroed || span.is_demoted() {
                span.set_dirty(0..0);
            }
            let merged = pages.restore(span);
            pages.trim_segment(merged);
        }
        dense
    }

    /// Sees to it that the idle memory beyond the allowance goes back: by the janitor, or else now.
    #[inline]
    pub(super) fn limit_idle(self, pages: Guard<'_, Pages>) {
        let excess = pages.allowance.excess(pages.dirty);
        drop(pages);
        if excess > 0
            && (self == Self::PLAIN || self.0.is_registered_on_use())
            && !janitor::summon()
        {
            self.pages().lock().allowance.purged.add(excess);
            density::on_early_purge(self.purge(excess));
        }
    }
}
