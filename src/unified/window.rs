//! The bytes that the host may touch without taking a buffer's lock.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::Offsets;

/// The middle is kept in units of this many elements, so that both its ends fit one word. Were it kept
/// in bytes, every loop that indexes would have to count bytes too.
const UNIT: usize = 64;

/// Two ranges, which change only under the buffer's lock. A shared borrow may see an older value of
/// either, which is as true: bytes leave a window only under an exclusive borrow.
#[derive(Default)]
pub(super) struct Window {
    /// A number of leading elements. It never passes the length, so it can serve as the bounds check.
    prefix: AtomicUsize,
    middle: AtomicU64,
}

impl Window {
    #[inline]
    pub(super) fn prefix(&self) -> usize {
        self.prefix.load(Acquire)
    }

    #[inline]
    pub(super) fn has_in_middle(&self, elements: Range<usize>) -> bool {
        let word = self.middle.load(Acquire);
        let (start, end) = ((word >> 32) as usize, word as u32 as usize);
        start * UNIT <= elements.start && elements.end <= end * UNIT
    }

    /// Adds the elements of this size that lie wholly in `span`, and may forget the middle for them.
    pub(super) fn open(&self, span: Offsets, element_size: usize) {
        let start = (span.start as usize).div_ceil(element_size);
        let (end, prefix) = (span.end as usize / element_size, self.prefix.load(Relaxed));
        if start <= prefix {
            self.prefix.store(prefix.max(end), Release);
        } else if let Ok(end) = u32::try_from(end / UNIT)
            && let Ok(start) = u32::try_from(start.div_ceil(UNIT))
        {
            (self.middle).store(u64::from(start) << 32 | u64::from(end), Release);
        }
    }

    pub(super) fn close(&self) {
        self.prefix.store(0, Relaxed);
        self.middle.store(0, Relaxed);
    }
}
