//! Huge pages, for memory that is known to be dense.
//!
//! One touch makes a whole huge page resident, so pageable segments start on small pages. Each huge
//! page of theirs has a note in the page map: [`ASKED`], or how often it has been used on small ones.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicU8};

use super::os;
use super::segment::{Backing, Segment};
use crate::config::machine::huge_page_size;
use crate::registry::{self, CHUNK};

const ASKED: u8 = u8::MAX;
/// Each run of huge pages splits a mapping in three, and Linux allows a process 65,530 mappings.
const RUNS_MAX: isize = 8192;

/// About how many runs of [`ASKED`] pages there are.
static RUNS: AtomicIsize = AtomicIsize::new(0);

/// The huge pages that lie wholly in `range`.
pub(crate) fn within(range: Range<usize>) -> Range<usize> {
    let mask = huge_page_size() - 1;
    range.start.saturating_add(mask) & !mask..range.end & !mask
}

/// The huge pages of `segment` that hold any of `range`.
fn around(segment: &Segment, range: Range<usize>) -> Range<usize> {
    let (mask, all) = (huge_page_size() - 1, within(segment.entry.range()));
    (range.start & !mask).max(all.start)..((range.end + mask) & !mask).min(all.end)
}

fn each(pages: Range<usize>) -> impl Iterator<Item = (usize, &'static AtomicU8)> {
    (pages.step_by(huge_page_size())).filter_map(|page| Some((page, registry::note_at(page)?)))
}

/// Whether huge pages have been asked for at `addr`, which is in a segment.
pub(crate) fn is_asked_for(addr: usize) -> bool {
    registry::note_at(addr & !(huge_page_size() - 1)).is_some_and(|it| it.load(Relaxed) == ASKED)
}

/// What touching `range`, which is in a segment and is not empty, may have made resident. A huge page
/// that is larger than a chunk counts only where it was asked for.
pub(crate) fn resident_with(range: Range<usize>) -> Range<usize> {
    let unit_at = |addr| match is_asked_for(addr) {
        true => huge_page_size().max(CHUNK),
        false => CHUNK,
    };
    let (first, last) = (unit_at(range.start), unit_at(range.end - 1));
    range.start / first * first..range.end.next_multiple_of(last)
}

/// Sets the notes of `pages` to `ASKED` or to 0, and says whether that changes what is asked for.
fn set_notes(pages: Range<usize>, value: u8) -> bool {
    let (size, mut changed) = (huge_page_size(), false);
    for (page, note) in each(pages) {
        let was_asked = note.load(Relaxed) == ASKED;
        note.store(value, Relaxed);
        if was_asked != (value == ASKED) {
            let neighbours = [page.wrapping_sub(size), page + size].map(is_asked_for);
            let new_runs = 1 - isize::from(neighbours[0]) - isize::from(neighbours[1]);
            RUNS.fetch_add(if was_asked { -new_runs } else { new_runs }, Relaxed);
            changed = true;
        }
    }
    changed
}

/// Other segments are on huge pages from the start, or are private views of a file, which get none.
fn takes_advice(segment: &Segment) -> bool {
    segment.backing() == Backing::Plain || segment.has_private_view()
}

/// Says whether anything was asked that had not been.
fn ask(pages: Range<usize>) -> bool {
    RUNS.load(Relaxed) < RUNS_MAX
        && set_notes(pages.clone(), ASKED)
        && os::hint(pages, libc::MADV_HUGEPAGE)
}

/// Asks for huge pages in memory that has no notes.
pub(super) fn ask_outside_segments(range: Range<usize>) {
    let pages = within(range);
    if !pages.is_empty() {
        os::hint(pages, libc::MADV_HUGEPAGE);
    }
}

/// Says that all `len` bytes at `address` are about to be written, so that those which are not yet
/// resident come on huge pages. The memory may be any allocator's. No byte changes.
pub(crate) fn expect_dense(address: usize, len: usize) {
    let pages = within(address..address.saturating_add(len));
    if !pages.is_empty() {
        match Segment::in_either_view(address) {
            None => ask_outside_segments(pages),
            Some((segment, _)) if takes_advice(segment) => _ = ask(around(segment, pages)),
            Some(_) => {}
        }
    }
}

/// Notes that `range` is being used again, and moves the parts that prove dense to huge pages. A
/// part that is not is looked at ever less often. Says how many bytes it moved.
pub(crate) fn note_reuse(segment: &Segment, range: Range<usize>) -> usize {
    if !takes_advice(segment) {
        return 0;
    }
    let mut moved = 0;
    let mut collapse = |run: Range<usize>| {
        if ask(run.clone()) {
            moved += run.len();
            os::collapse(run);
        }
    };
    let mut run = 0..0;
    for (page, note) in each(around(segment, range)) {
        let count = |uses| (uses != ASKED).then(|| if uses == 128 { 65 } else { uses + 1 });
        let uses = note.fetch_update(Relaxed, Relaxed, count);
        let page = page..page + huge_page_size();
        if uses.is_ok_and(|before| (before + 1).is_power_of_two()) && os::is_dense(page.clone()) {
            // Each collapse interrupts every CPU, so neighbours share one.
            if run.end != page.start {
                collapse(std::mem::replace(&mut run, page.clone()));
            }
            run.end = page.end;
        }
    }
    collapse(run);
    moved
}

/// Puts `range` back on small pages, or the kernel would in time fill in what is purged from it.
pub(crate) fn withdraw(segment: &Segment, range: Range<usize>) {
    let pages = around(segment, range);
    if set_notes(pages.clone(), 0) {
        os::hint(pages, libc::MADV_NOHUGEPAGE);
    }
}
