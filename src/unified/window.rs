//! The bytes that the host may touch without taking a buffer's lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::{Offsets, covers};

/// The middle is kept in units of this many bytes, so that both its ends fit one word.
const UNIT: u64 = 256;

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
    pub(super) fn has_in_middle(&self, span: &Offsets) -> bool {
        let word = self.middle.load(Acquire);
        covers(&((word >> 32) * UNIT..u64::from(word as u32) * UNIT), span)
    }

    /// Adds `span`, of elements of this size, and may forget the middle for it.
    pub(super) fn open(&self, span: Offsets, element_size: usize) {
        let prefix = self.prefix.load(Relaxed);
        if span.start as usize <= prefix * element_size {
            let prefix = prefix.max(span.end as usize / element_size);
            self.prefix.store(prefix, Release);
        } else if let Ok(end) = u32::try_from(span.end / UNIT)
            && let Ok(start) = u32::try_from(span.start.div_ceil(UNIT))
        {
            (self.middle).store(u64::from(start) << 32 | u64::from(end), Release);
        }
    }

    pub(super) fn close(&self) {
        self.prefix.store(0, Relaxed);
        self.middle.store(0, Relaxed);
    }
}
