//! Page faults in a fresh destination.
//!
//! Workers copy neighbouring pieces, so they would all stop at the same huge page while one of them
//! clears it. Giving each its own pages first is several times quicker.

use std::ptr;

use super::workers;
use crate::backing;
use crate::config::machine;

/// The least that a worker faults in at once.
const LEAST_SHARE: usize = 2 << 20;
/// A smaller destination has too few pages to share out.
const THRESHOLD: usize = 4 * LEAST_SHARE;

/// How much of `len` bytes a worker takes at once: a huge page, where they hold several.
fn share_of(len: usize) -> usize {
    match machine::huge_page_size() {
        huge if huge <= len / 2 => huge.max(LEAST_SHARE),
        _ => LEAST_SHARE,
    }
}

/// Page faults are most of the cost of filling a new `Vec`, from any allocator.
pub(crate) fn ask_for_huge_pages(address: usize, len: usize) {
    backing::expect_dense(address, len);
}

/// Faults in the `len` bytes at `address` if they look untouched. It changes no contents.
pub(super) fn if_fresh(address: usize, len: usize) {
    if backing::is_ours(address) {
        backing::expect_dense(address, len);
    }
    if len < THRESHOLD || is_resident(address + len / 2) {
        return;
    }
    let share = share_of(len);
    let pages = address.next_multiple_of(share)..(address + len) / share * share;
    workers::for_each(pages.len() / share, usize::MAX, &|index| {
        let page = ptr::without_provenance_mut(pages.start + index * share);
        // SAFETY: it only maps pages. If it fails, the copy takes the faults.
        unsafe { libc::madvise(page, share, libc::MADV_POPULATE_WRITE) };
    });
}

fn is_resident(address: usize) -> bool {
    let page = ptr::without_provenance_mut(address - address % machine::page_size());
    let mut state = 0;
    // SAFETY: one page takes one byte.
    unsafe { libc::mincore(page, 1, &mut state) != 0 || state & 1 != 0 }
}
