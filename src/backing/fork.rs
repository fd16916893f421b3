//! What a fork does to segments, so that the child has a heap of its own.
//!
//! The heap's handlers call these in order: [`drain_leases`] and [`find_registrations`]; then, with every lock held,
//! [`prepare`] and [`in_parent`] or [`in_child`]; and [`allow_leases`] last.

use std::sync::atomic::Ordering::Relaxed;

use super::os::Mapping;
use super::segment::{SEGMENTS, Segment, Source, for_each_segment};
use super::twin::LEASES;
use crate::counters::Kind;
use crate::driver;
use crate::registry::PAGE;

/// Stops new transfers through twin views, and waits for the others.
pub(crate) fn drain_leases() {
    LEASES.shut(|| true);
}

pub(crate) fn allow_leases() {
    LEASES.reopen();
}

/// Finds twins whose first address the program has registered itself. Only the driver can tell.
pub(crate) fn find_registrations() {
    let mut any_twin = false;
    for_each_segment(|segment| any_twin |= segment.views.is_shared());
    if any_twin && driver::is_loaded() {
        // Loads the table with no lock held.
        driver::describe(0);
        for_each_segment(|segment| {
            let mut pages = segment.region.range().step_by(PAGE);
            if segment.views.is_shared() && pages.any(|addr| driver::describe(addr).is_some()) {
                segment.views.keep_shared();
            }
        });
    }
}

/// Leaves the list of segments locked.
pub(crate) fn prepare() {
    let segments = SEGMENTS.lock();
    for segment in segments.in_use.iter() {
        let (base, len) = (segment.region.range().start, segment.len());
        if segment.views.must_stay_shared() {
            copy_for_child(segment);
        } else if let Some(private) = segment.views.take_private(len) {
            // SAFETY: an untouched private view shows the file's bytes, whoever wrote them last.
            if !unsafe { private.move_to(base) } {
                copy_for_child(segment);
            }
            segment.demote();
            segment.views.drop_unregistered(len);
        } else if segment.region.kind() == Kind::Managed {
            // The kernel leaves managed pages out of a child.
            copy_for_child(segment);
        }
    }
    std::mem::forget(segments);
}

fn copy_for_child(segment: &Segment) {
    let range = segment.region.range();
    if let Ok(copy) = Mapping::anonymous(range.len()) {
        let to = copy.keep();
        if segment.used.load(Relaxed) > 0 {
            // SAFETY: both ranges are mapped, and are `range.len()` bytes long. libc's copy, since
            // other threads may be writing; the child is promised nothing of what they write.
            unsafe { libc::memcpy(to as *mut _, range.start as *const _, range.len()) };
        }
        segment.copy.set(to);
    }
}

/// # Safety
/// This thread, or the one that it was forked from, called [`prepare`].
unsafe fn finish(settle: impl Fn(&Segment, Option<Mapping>)) {
    // SAFETY: as the caller promises.
    let segments = unsafe { SEGMENTS.resume() };
    for segment in segments.in_use.iter() {
        let copy = segment.copy.take();
        // SAFETY: `copy_for_child` kept this mapping.
        let copy = (copy != 0).then(|| unsafe { Mapping::adopt(copy, segment.len()) });
        settle(segment, copy);
    }
}

/// # Safety
/// This thread called [`prepare`].
pub(crate) unsafe fn in_parent() {
    // SAFETY: as the caller promises.
    unsafe { finish(|_, copy| drop(copy)) };
}

/// # Safety
/// This thread was forked from one that called [`prepare`].
pub(crate) unsafe fn in_child() {
    let settle = |segment: &Segment, copy: Option<Mapping>| {
        if let Some(copy) = copy {
            // SAFETY: the copy holds the segment's bytes.
            unsafe { copy.move_to(segment.region.range().start) };
        }
        if segment.source() == Source::Twin {
            segment.views.forget_drivers(segment.len());
            drop(segment.views.take_private(segment.len()));
        }
        segment.demote();
    };
    // SAFETY: as the caller promises.
    unsafe { finish(settle) };
}
