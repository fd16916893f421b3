//! What a fork does to segments, so that the child has a heap of its own.
//!
//! The heap's handlers call these in order: [`drain_leases`] and [`ask_the_driver`]; then, with
//! every lock held, [`prepare`] and [`in_parent`] or [`in_child`]; and [`allow_leases`] last.

use std::sync::atomic::Ordering::Relaxed;

use super::os::Mapping;
use super::segment::{SEGMENTS, Segment, Source, for_each_segment};
use super::twin::LEASES;
use crate::config::{Policy, settings};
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

/// Finds what others have done with the driver, which only it can tell: whether they have started
/// it, and in which twins they have registered the program's view.
pub(crate) fn ask_the_driver() {
    let mut any_twin = false;
    for_each_segment(|segment| any_twin |= segment.views.is_shared());
    let matters = any_twin || settings().policy() != Policy::NoManaged;
    if matters && driver::look_for_start() {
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
        if !segment.views.must_stay_shared() && segment.views.make_private(segment.region.range()) {
            segment.demote();
            segment.views.drop_unregistered(segment.len());
        } else if segment.views.is_shared() || segment.region.kind() == Kind::Managed {
            // The kernel would share the one with the child, and leave the other out of it.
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
    driver::close_if_inherited();
    let settle = |segment: &Segment, copy: Option<Mapping>| {
        if let Some(copy) = copy {
            // SAFETY: the copy holds the segment's bytes.
            let _ = unsafe { copy.move_to(segment.region.range().start) };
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
