//! Decides which pageable memory is dense, and keeps the rest from being touched.
//!
//! Memory counts as dense when it is used again and is found resident, when it continues a block that
//! is or a long run of full slabs, and when other large blocks have just proved dense.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::allowance::Recent;
use super::class::Class;
use super::span::Span;
use crate::backing::{Segment, expect_dense, huge, os};
use crate::config::machine::{huge_page_size, page_size};
use crate::registry::CHUNK;

/// A guess may waste a huge page, so it takes this many dense ones to make it.
const EVIDENCE: usize = 8;
/// Zeroing less than this costs about as much as asking whether it is resident.
const WORTH_ASKING: usize = 128 << 10;
/// A longer zeroed block is taken for sparse, whatever its memory held before.
const LIKELY_SPARSE: usize = 32 << 20;
/// A longer block is not held twice while it is moved.
const MOVED_AT_ONCE: usize = 8 << 20;

/// The fresh bytes that have lately gone to slabs of small blocks, less those that went elsewhere.
static STREAK: AtomicUsize = AtomicUsize::new(0);

/// How many fresh bytes of large blocks are taken to be dense, because others have just proved so.
static CREDIT: Recent = Recent::new();

fn pageable_segment(span: &Span) -> Option<&'static Segment> {
    span.segment.get().filter(|segment| segment.is_pageable())
}

/// Counts the fresh bytes of a span, and says whether the next are likely to be dense.
fn extend_streak(span: &Span, is_dense: bool) -> bool {
    let (fresh, enough) = (
        span.len.get() - span.dirty().len(),
        EVIDENCE * huge_page_size(),
    );
    let extend = |streak: usize| match is_dense {
        true => (streak + fresh).min(2 * enough),
        false => streak.saturating_sub(fresh.saturating_mul(EVIDENCE)),
    };
    let update = || STREAK.fetch_update(Relaxed, Relaxed, |streak| Some(extend(streak)));
    fresh > 0 && update().is_ok_and(|old| extend(old) >= enough)
}

/// For a span that has just left the page heap to be a slab of `class`, in a shard that `fills` those.
pub(super) fn on_new_slab(span: &Span, class: Class, fills: bool) {
    let is_dense = fills && class.layout().size <= page_size();
    if pageable_segment(span).is_some() && extend_streak(span, is_dense) {
        let next = span.base().next_multiple_of(huge_page_size());
        if span.range().contains(&next) {
            expect_dense(next, huge_page_size());
        }
    }
}

/// For a slab that blocks keep coming from.
pub(super) fn on_busy_slab(slab: &Span) {
    if let Some(segment) = pageable_segment(slab) {
        huge::note_reuse(segment, slab.range());
    }
}

/// For a span that has just left the page heap to be one block, which will not be zeroed by purging.
pub(super) fn on_new_block(span: &Span) {
    let Some(segment) = pageable_segment(span) else {
        return;
    };
    extend_streak(span, false);
    if span.len.get() >= huge_page_size() / 2 {
        if !span.dirty().is_empty() {
            // A program that recycles dense buffers is likely to need more of them.
            CREDIT.add(2 * huge::note_reuse(segment, span.dirty()));
        }
        take_credit(span);
    }
}

/// Notes that `bytes` of dense memory have gone back for want of a janitor, which would have kept
/// them resident for a while.
pub(super) fn on_early_purge(bytes: usize) {
    CREDIT.add(bytes);
}

fn take_credit(span: &Span) {
    let used = span.dirty().len();
    if span.len.get() >= 2 * huge_page_size() && used < span.len.get() {
        let granted = CREDIT.take(span.len.get() - used);
        expect_dense(span.base(), if granted > 0 { used + granted } else { 0 });
    }
}

/// For a block whose bytes `old` have become, or are about to become, the start of `new`. One that has
/// filled its room will fill the new room from the bottom, and so leave one huge page part used.
pub(super) fn on_growth(old: Range<usize>, new: Range<usize>) {
    let (size, top) = (huge_page_size(), old.end / page_size() * page_size());
    if old.len() >= EVIDENCE / 2 * size && os::is_dense(top - 2 * size..top) {
        expect_dense(new.start, new.len());
    }
}

/// Zeroes the first `size` bytes of a large block, and makes no page resident that was not.
///
/// # Safety
/// The span has just been taken, and is not handed out yet.
pub(super) unsafe fn zero(span: &Span, size: usize) {
    static LAST_LONG: AtomicUsize = AtomicUsize::new(0);
    let dirty = span.dirty();
    let used = dirty.start..dirty.end.min(span.base() + size).max(dirty.start);
    let is_long = size > LIKELY_SPARSE;
    // A loop that has filled such a block before will fill it again.
    let is_new = is_long && LAST_LONG.swap(span.base(), Relaxed) != span.base();
    if is_long && !is_new {
        take_credit(span);
    }
    let is_resident = || {
        let mut samples = used.clone().step_by(CHUNK).chain([used.end - 1]);
        samples.all(huge::is_asked_for) || os::is_dense(used.clone())
    };
    let segment = pageable_segment(span).filter(|_| used.len() >= WORTH_ASKING);
    // SAFETY: the range is in a block that nobody uses yet.
    unsafe {
        match segment {
            Some(segment) if (is_new || !is_resident()) && segment.purge(dirty) => return,
            Some(segment) => _ = huge::note_reuse(segment, used.clone()),
            None => {}
        }
        (used.start as *mut u8).write_bytes(0, used.len());
    }
}

/// Copies a block of `old_len` bytes that is about to be freed to one of `new_len` that was just
/// allocated.
///
/// # Safety
/// Both are the starts of live and distinct blocks of those sizes. The bytes at `from` are not needed
/// afterwards.
#[inline]
pub(super) unsafe fn move_bytes(from: usize, old_len: usize, to: usize, new_len: usize) {
    // SAFETY: the blocks are distinct and long enough, and the caller gives up the old bytes.
    unsafe {
        match old_len > MOVED_AT_ONCE {
            true => move_in_pieces(from, old_len, to, new_len),
            false => copy(from, to, old_len.min(new_len)),
        }
    }
}

/// # Safety
/// Both ranges are in blocks of the caller's, and do not overlap.
#[inline]
unsafe fn copy(from: usize, to: usize, len: usize) {
    // SAFETY: the caller owns both ranges, which are distinct.
    unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, len) };
}

/// Gives back an old page for each new one that becomes resident, and leaves untouched pages so.
///
/// # Safety
/// As for [`move_bytes`].
#[inline(never)]
unsafe fn move_in_pieces(from: usize, old_len: usize, to: usize, new_len: usize) {
    let len = old_len.min(new_len);
    let source = Span::at(from).and_then(pageable_segment);
    let Some((source, target)) = source.zip(Span::at(to)) else {
        // SAFETY: the blocks are distinct and long enough.
        return unsafe { copy(from, to, len) };
    };
    if new_len > old_len {
        on_growth(from..from + len, target.range());
    } else {
        // SAFETY: this is the part of the old block that is cut off.
        unsafe { source.purge(from + len..from + old_len) };
    }
    // A slab's record says nothing of one block's bytes.
    let is_large = target.class.get().is_none();
    let (dirty, mut offset) = (
        if is_large {
            target.dirty()
        } else {
            target.range()
        },
        0,
    );
    while offset < len {
        let end = ((from + offset + 1).next_multiple_of(CHUNK) - from).min(len);
        let (old, new) = (from + offset..from + end, to + offset..to + end);
        let is_clean = new.end <= dirty.start || dirty.end <= new.start;
        let was_resident = !is_clean && os::is_dense(new.clone());
        let step = if is_clean { page_size() } else { CHUNK };
        // SAFETY: the pieces lie in the caller's blocks. A clean one holds zeros already, and the old
        // one is purged only once it has been copied.
        unsafe {
            for at in (offset..end).step_by(step) {
                let len = step.min(end - at);
                if !is_clean || !os::is_zero(from + at..from + at + len) {
                    copy(from + at, to + at, len);
                }
            }
            if !was_resident {
                source.purge(old);
            }
        }
        offset = end;
    }
}
