//! What a fork does to segments, so that the child has a heap of its own.
//!
//! The heap's handlers call these in order: [`stop_copies`]; then, with every lock held, [`prepare`]
//! and [`in_parent`] or [`in_child`]; and [`allow_copies`] last.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::os::{self, OsMapping};
use super::segment::{LEASES, SEGMENTS, Segment, for_each_segment};
use super::{children, huge, janitor, registration, release};
use crate::base::{Bytes, Kind, process, say};
use crate::config::{Policy, settings};
use crate::driver;
use crate::registry::{self, PAGE};

/// What a child gets in place of a segment.
#[derive(Clone, Copy, Default)]
#[repr(u8)]
pub(super) enum ForChild {
    /// The kernel's copy-on-write pages.
    #[default]
    Same = 0,
    /// Only the addresses, since it holds no block.
    Nothing,
    /// The mapping at this address.
    Copy(usize),
    /// There was no room for a copy.
    NoRoom,
}

/// Waits for the copies that rely on pages which the fork will change, and turns new ones away.
pub(crate) fn stop_copies() {
    LEASES.shut(None);
    driver::run_fork_hook();
    registration::suspend_for_fork();
    // Only the driver can tell whether others have started it, and in which twins they have
    // registered the program's view.
    let mut any_twin = false;
    for_each_segment(|segment| any_twin |= segment.has_private_view());
    let matters = any_twin || settings().policy() != Policy::NoManaged;
    if matters && driver::look_for_start() {
        for_each_segment(|segment| {
            let mut pages = segment.entry.range().step_by(PAGE);
            if segment.may_be_made_private() && pages.any(|addr| driver::describe(addr).is_some()) {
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
        let is_vacant = segment.used.load(Relaxed) == 0;
        if !is_vacant {
            segment.make_private();
        }
        // The kernel would share these pages with the child, or leave them out of it.
        if segment.has_private_view() || segment.entry.kind() != Kind::Plain {
            segment.for_child.set(match is_vacant {
                true => ForChild::Nothing,
                false => {
                    copy_live_spans(segment.entry.range()).map_or(ForChild::NoRoom, ForChild::Copy)
                }
            });
        }
    }
    std::mem::forget(segments);
}

/// Gives the address of a new mapping that is as long as `segment`, and is untouched where that has
/// no block.
fn copy_live_spans(segment: Range<usize>) -> Option<usize> {
    let copy = OsMapping::sparse(segment.len()).ok()?.keep();
    let mut from = segment.start;
    while from < segment.end {
        let live = registry::span_at(from).map_or(0, |span| span.covered_from(from));
        let len = live.min(segment.end - from);
        let to = copy + (from - segment.start);
        huge::ask_outside_segments(to..to + len);
        // SAFETY: both ranges lie in mappings of the segment's length. libc's copy, since other
        // threads may be writing; the child is promised nothing of what they write.
        unsafe { libc::memcpy(to as *mut _, from as *const _, len) };
        from += len.max(1).next_multiple_of(PAGE);
    }
    Some(copy)
}

/// Calls `settle` for each segment, with what the child gets.
///
/// # Safety
/// This thread, or the one that it was forked from, called [`prepare`].
unsafe fn finish(settle: impl Fn(&Segment, ForChild)) {
    // SAFETY: `prepare` locked the list and forgot the guard.
    let segments = unsafe { SEGMENTS.resume() };
    for segment in segments.in_use.iter() {
        settle(segment, segment.for_child.take());
    }
}

/// # Safety
/// This thread called [`prepare`].
pub(crate) unsafe fn in_parent() {
    let settle = |segment: &Segment, for_child| {
        if let ForChild::Copy(copy) = for_child {
            // SAFETY: `copy_live_spans` kept this mapping, and `finish` gives it out once.
            drop(unsafe { OsMapping::adopt(copy, segment.len()) });
        }
    };
    // SAFETY: this is the thread that called `prepare`.
    unsafe { finish(settle) };
}

/// # Safety
/// This thread was forked from one that called [`prepare`].
pub(crate) unsafe fn in_child() {
    driver::close_if_inherited();
    process::forget_our_threads();
    janitor::forget();
    release::forget_others();
    children::forget();
    let settle = |segment: &Segment, for_child| {
        let range = segment.entry.range();
        // SAFETY: a copy is given out once, and holds the bytes of all the segment's blocks. What it
        // or the wall replaces is the parent's.
        let is_own = unsafe {
            match for_child {
                ForChild::Same => true,
                ForChild::Nothing => os::wall_off(range),
                ForChild::Copy(at) => OsMapping::adopt(at, range.len())
                    .move_to(range.start)
                    .is_ok(),
                ForChild::NoRoom => false,
            }
        };
        if !is_own {
            stop_child(segment);
        }
        segment.forget_file();
        segment.demote();
    };
    // SAFETY: this thread is the child's copy of the one that called `prepare`.
    unsafe { finish(settle) };
}

/// Without its copy the child would write the parent's memory, or crash.
fn stop_child(segment: &Segment) -> ! {
    say(format_args!(
        "a forked child stops, because there is no room to copy {} of {} memory for it; check \
         `ulimit -v`",
        Bytes(segment.len()),
        segment.backing().kind()
    ));
    // SAFETY: it runs no handler, so nothing touches the heap.
    unsafe { libc::_exit(libc::EXIT_FAILURE) }
}
