//! Page faults in a fresh destination.
//!
//! Workers copy neighbouring pieces, so they would all stop at the same huge page while one of them
//! clears it. Giving each its own pages first is several times quicker.

use std::ops::Range;
use std::ptr;

use super::workers;
use crate::backing;
use crate::config::machine;

const HUGE_PAGE: usize = 2 << 20;
/// A smaller destination has too few huge pages to share out.
const THRESHOLD: usize = 4 * HUGE_PAGE;

/// The addresses of the huge pages that lie wholly within `len` bytes at `address`.
fn huge_pages_in(address: usize, len: usize) -> Range<usize> {
    address.next_multiple_of(HUGE_PAGE)..(address + len) / HUGE_PAGE * HUGE_PAGE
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
    let pages = huge_pages_in(address, len);
    workers::for_each(pages.len() / HUGE_PAGE, usize::MAX, &|index| {
        let page = ptr::without_provenance_mut(pages.start + index * HUGE_PAGE);
        // SAFETY: it only maps pages. If it fails, the copy takes the faults.
        unsafe { libc::madvise(page, HUGE_PAGE, libc::MADV_POPULATE_WRITE) };
    });
}

fn is_resident(address: usize) -> bool {
    let page = ptr::without_provenance_mut(address - address % machine::page_size());
    let mut state = 0;
    // SAFETY: one page takes one byte.
    unsafe { libc::mincore(page, 1, &mut state) != 0 || state & 1 != 0 }
}
