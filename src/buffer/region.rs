//! What every box and view has in common.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;

use crate::order::{Stream, Uses};

/// What a box may hold to take part in copies: a [`Pod`] value, or a slice of them.
pub trait Contents: sealed::Sealed {
    /// The type of one element.
    type Elem: Pod;

    #[doc(hidden)]
    fn count(this: *const Self) -> usize;
}

impl<T: Pod> Contents for T {
    type Elem = T;

    fn count(_: *const T) -> usize {
        1
    }
}

impl<T: Pod> Contents for [T] {
    type Elem = T;

    fn count(this: *const [T]) -> usize {
        this.len()
    }
}

mod sealed {
    pub trait Sealed {}
    impl<T: super::Pod> Sealed for T {}
    impl<T: super::Pod> Sealed for [T] {}
}

/// A run of elements inside a box.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    /// A host address, or a device address if `home` is set.
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) element_size: usize,
    pub(crate) uses: &'a Uses,
    /// For device memory, the stream that allocated it.
    pub(crate) home: Option<&'a Arc<Stream>>,
}

impl Region<'_> {
    pub(crate) fn bytes(&self) -> Range<u64> {
        self.address..self.address + (self.len * self.element_size) as u64
    }

    /// Panics as slicing does.
    #[track_caller]
    pub(super) fn part(self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => Self {
                address: self.address + (start * self.element_size) as u64,
                len: end - start,
                ..self
            },
            _ => panic!(
                "the range {}..{} does not lie within {} elements",
                start.unwrap_or(usize::MAX),
                end.unwrap_or(usize::MAX),
                self.len
            ),
        }
    }
}

/// Where cudarc's launch builder finds the address to hand to a kernel. It is 0 until first needed.
#[derive(Default)]
pub(super) struct KernelAddress(AtomicU64);

impl KernelAddress {
    /// The value, which is `address` if none was set before.
    pub(super) fn get_or_set(&self, address: u64) -> &u64 {
        if address == 0 {
            return &0;
        }
        let _ = (self.0).compare_exchange(0, address, Ordering::AcqRel, Ordering::Acquire);
        // SAFETY: it is not 0 now, so it is never written again.
        unsafe { &*self.0.as_ptr() }
    }
}

/// A box or a view.
pub(crate) trait HasRegion {
    fn region(&self) -> Region<'_>;
}
