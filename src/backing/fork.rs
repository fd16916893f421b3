//! What a fork does to segments, so that the child has a heap of its own.
//!
//! The heap's handlers call these in order: [`stop_copies`]; then, with every lock held, [`prepare`]
//! and [`in_parent`] or [`in_child`]; and [`allow_copies`] last.

use std::ops::Range;

use super::os::{self, OsMapping};
use super::segment::{LEASES, SEGMENTS, Segment, for_each_segment};
use super::{janitor, registration, release};
use crate::base::{Bytes, Kind, say};
use crate::config::{Policy, settings};
use crate::driver;
use crate::registry::{self, PAGE};

/// In place of a copy's address: there was no room for one.
const NO_ROOM: usize = 1;

/// Waits for the copies that rely on pages which the fork will change, and turns new ones away.
pub(crate) fn stop_copies() {
    LEASES.shut(None);
    registration::suspend_for_fork();
    // Only the driver can tell whether others have started it, and in which twins they have
    // registered the program's view.
    let mut any_twin = false;
    for_each_segment(|segment| any_twin |= segment.has_private_view());
    let matters = any_twin || settings().policy() != Policy::NoManaged;
    if matters && driver::look_for_start() {
        for_each_segment(|segment| {
            let mut pages = segment.entry.range().step_by(PAGE);
            if segment.has_private_view() && pages.any(|addr| driver::describe(addr).is_some()) {
                segment.keep_shared();
            }
        });
    }
}

pub(crate) fn allow_copies() {
    registration::resume_after_fork();
    LEASES.reopen();
}

/// Leaves the list of segments locked.
pub(crate) fn prepare() {
    let segments = SEGMENTS.lock();
    for segment in segments.in_use.iter() {
        segment.make_private();
        // The kernel would share these pages with the child, or leave them out of it.
        if segment.has_private_view() || segment.entry.kind() != Kind::Plain {
            segment
                .copy
                .set(copy_live_spans(segment.entry.range()).unwrap_or(NO_ROOM));
        }
    }
    std::mem::forget(segments);
}

/// Gives the address of a new mapping that is as long as `segment`, and is untouched where that has
/// no block.
fn copy_live_spans(segment: Range<usize>) -> Option<usize> {
    let copy = OsMapping::anonymous(segment.len()).ok()?.keep();
    let mut from = segment.start;
    while from < segment.end {
        let live = registry::span_at(from).map_or(0, |span| span.covered_from(from));
        let len = live.min(segment.end - from);
        let to = copy + (from - segment.start);
        // SAFETY: both ranges lie in mappings of the segment's length. libc's copy, since other
        // threads may be writing; the child is promised nothing of what they write.
        unsafe { libc::memcpy(to as *mut _, from as *const _, len) };
        from += len.max(1).next_multiple_of(PAGE);
    }
    Some(copy)
}

/// Calls `settle` for each segment. If it needed a copy for the child, that or its lack is given too.
///
/// # Safety
/// This thread, or the one that it was forked from, called [`prepare`].
unsafe fn finish(settle: impl Fn(&Segment, Option<Option<OsMapping>>)) {
    // SAFETY: `prepare` locked the list and forgot the guard.
    let segments = unsafe { SEGMENTS.resume() };
    for segment in segments.in_use.iter() {
        let copy = segment.copy.take();
        // SAFETY: `copy_live_spans` kept this mapping, and `take` gives it out once.
        let adopt = || unsafe { OsMapping::adopt(copy, segment.len()) };
        settle(segment, (copy != 0).then(|| (copy != NO_ROOM).then(adopt)));
    }
}

/// # Safety
/// This thread called [`prepare`].
pub(crate) unsafe fn in_parent() {
    // SAFETY: this is the thread that called `prepare`.
    unsafe { finish(|_, copy| drop(copy)) };
}

/// # Safety
/// This thread was forked from one that called [`prepare`].
pub(crate) unsafe fn in_child() {
    driver::close_if_inherited();
    janitor::forget();
    release::forget_others();
    let settle = |segment: &Segment, copy: Option<Option<OsMapping>>| {
        let range = segment.entry.range();
        // SAFETY: the copy holds the bytes of all the segment's blocks.
        let put_in_place = |copy: OsMapping| unsafe { copy.move_to(range.start) }.is_ok();
        if copy.is_some_and(|copy| !copy.is_some_and(put_in_place)) {
            let size = Bytes(range.len());
            say(format_args!(
                "there was no room to copy {size} for a forked child, which crashes if it touches \
                 them; check `ulimit -v`"
            ));
            // SAFETY: the segment is ours, and the pages that may be there are the parent's.
            unsafe { os::wall_off(range) };
        }
        segment.forget_drivers_view();
        drop(segment.take_private_view());
        segment.demote();
    };
    // SAFETY: this thread is the child's copy of the one that called `prepare`.
    unsafe { finish(settle) };
}
