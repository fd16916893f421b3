//! What becomes of the file behind a twin that a fork has made private.
//!
//! The private view shows the file's bytes until it is written, and then both copies are held. So the
//! blocks are moved to private pages, and the file's are given back. That has to wait while the driver
//! holds those, or a child shows them too; until then the segment counts against the pinned limit.
//! One that is still registered when its last block has gone becomes a twin again.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{SEGMENTS, Segment, for_each_segment};
use crate::backing::limit::refund;
use crate::backing::{children, os, twin};
use crate::base::Kind;
use crate::config::machine::page_size;
use crate::registry::{self, CHUNK, PAGE};

/// Empties the files that can be emptied by now. It never calls the driver.
pub(in crate::backing) fn empty_forked_files() {
    // The lock keeps forks away, and is held for one step at a time.
    let step = || {
        let segments = SEGMENTS.lock();
        let mut waiting = segments.in_use.iter().filter(|it| it.can_empty_file());
        waiting.any(|it| it.is_shown_by_no_child() && it.empty_next_chunk())
    };
    while step() {
        std::thread::yield_now();
    }
    // The first touch of a private page makes a page of zeros in the file too.
    for_each_segment(|segment| {
        let view = segment.file_view();
        if segment.is_made_private() && !segment.is_charged() && !view.is_empty() {
            // SAFETY: an emptied file holds only zeros, and private views never write to it.
            unsafe { os::discard(view, libc::MADV_REMOVE) };
        }
    });
}

impl Segment {
    fn can_empty_file(&self) -> bool {
        self.views.stranded.load(Relaxed) > 0 && !self.has_drivers_view()
    }

    fn is_shown_by_no_child(&self) -> bool {
        children::are_gone(self.views.children.load(Relaxed))
    }

    /// Undoes what a fork did to a registered twin, if no child shows its file. Its bytes are then
    /// anything. Unpinning it instead would wait for running kernels.
    ///
    /// # Safety
    /// The segment holds no block, and gets none meanwhile.
    pub unsafe fn share_again(&self) {
        let _no_fork = SEGMENTS.lock();
        if !(self.is_made_private() && self.is_registered() && self.is_shown_by_no_child()) {
            return;
        }
        // SAFETY: nothing uses the program's view, which is private, and the file's view is shared.
        let private = unsafe { twin::share_again(self.entry.range(), self.file_view()) };
        if let Some(private) = private {
            self.views.private.store(private.keep(), Relaxed);
            self.views.stranded.store(0, Relaxed);
            self.entry.undo_make_plain();
            refund(Kind::Plain, self.len());
        }
    }

    /// During the fork that made it private, when no child shows the file yet.
    pub(super) fn empty_file_before_fork(&self) {
        while self.can_empty_file() && self.empty_next_chunk() {}
        if self.views.stranded.load(Relaxed) > 0 {
            self.views.children.store(children::watch(), Relaxed);
        }
    }

    /// With the list of segments locked, and no child showing the file. Says whether it could.
    fn empty_next_chunk(&self) -> bool {
        let end = self.views.stranded.load(Relaxed);
        let start = (end - 1) / CHUNK * CHUNK;
        let (own, file) = (self.entry.range().start, self.file_view().start);
        let in_file = file + start..file + end;
        let (page, may_be_swapped) = (page_size(), os::has_swap());
        let holds_block =
            |addr| registry::span_at(addr).is_some_and(|it| it.covered_from(addr) > 0);
        let copy = |run: Range<usize>| run.is_empty() || os::hint(run, os::MADV_POPULATE_WRITE);
        let (mut run, mut is_copied) = (0..0, true);
        for (shared, is_resident) in os::residence(in_file.clone()) {
            let private = own + (shared - file);
            let is_needed = (is_resident != Some(false) || may_be_swapped)
                && (private..private + page).step_by(PAGE).any(holds_block)
                // SAFETY: the view stays mapped while the segment is in the list, which is locked.
                && !unsafe { os::is_zero(shared..shared + page) };
            if is_needed {
                if run.end != private {
                    is_copied &= copy(std::mem::replace(&mut run, private..private));
                }
                run.end += page;
            }
        }
        // SAFETY: each page that holds a block's bytes has a private copy, which a hole in the file
        // does not touch. Nothing writes the file any more, so none has been missed.
        let is_emptied =
            is_copied && copy(run) && unsafe { os::discard(in_file, libc::MADV_REMOVE) };
        if is_emptied {
            self.views.stranded.store(start, Relaxed);
            self.update_charge();
        }
        is_emptied
    }
}
