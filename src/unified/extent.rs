//! The ranges of a buffer that have device memory.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::pager::{History, Listing};
use super::transfer::Storage;
use super::{Offsets, covers};
use crate::base::RangeSet;
use crate::gpu::{DeviceMemory, Gpu};

/// The device memory of one extent. Each clone of its `Arc` keeps the extent from being evicted.
pub(super) struct Resident {
    pub(super) memory: DeviceMemory,
    /// The offset in the buffer of its first byte.
    pub(super) start: u64,
    /// Last, so that the pager lists the memory until it has been freed.
    pub(super) listing: Listing,
}

impl Resident {
    pub(super) fn history(&self) -> &Arc<History> {
        self.listing.history()
    }

    pub(super) fn gpu(&self) -> &'static Gpu {
        self.memory.home().gpu()
    }

    #[inline]
    pub(super) fn place(&self) -> Storage<'_> {
        let size = super::size_of_span(&self.memory.bytes());
        Storage {
            whole: self.memory.range::<u8>(0, size),
            start: self.start,
        }
    }
}

/// Device memory for a range of a buffer. Extents may overlap, so a new one never has to wait for the
/// users of an old one.
pub(super) struct Extent {
    pub(super) span: Offsets,
    pub(super) gpu: &'static Gpu,
    /// The bytes whose newest values it has, or will have after the work that is queued on it.
    pub(super) current: RangeSet,
    pub(super) resident: Arc<Resident>,
}

impl Extent {
    /// Whether a call or a loan has its address. Only the buffer's lock lets that begin.
    pub(super) fn is_held(&self) -> bool {
        let is_held = Arc::strong_count(&self.resident) > 1;
        // What the last holder recorded in the memory's uses must be seen.
        fence(Ordering::Acquire);
        is_held
    }
}

/// A buffer's extents on all GPUs, in order of their starts.
#[derive(Default)]
pub(super) struct Extents {
    all: Vec<Extent>,
    /// The size of the largest, which bounds a search.
    longest: u64,
}

impl Extents {
    /// The indices of those that overlap `span`.
    #[inline]
    pub(super) fn overlapping(&self, span: &Offsets) -> impl Iterator<Item = usize> + use<'_> {
        let start = span.start;
        (self.near(span)).filter(move |&index| self.all[index].span.end > start)
    }

    /// Indices among which are those of all that overlap `span`.
    #[inline]
    pub(super) fn near(&self, span: &Offsets) -> std::ops::Range<usize> {
        let ends_before = |extent: &Extent| extent.span.start + self.longest <= span.start;
        let starts_before = |extent: &Extent| extent.span.start < span.end;
        self.all.partition_point(ends_before)..self.all.partition_point(starts_before)
    }

    /// The indices of those on `gpu` that have room for all of `span`.
    #[inline]
    pub(super) fn covering(&self, gpu: &Gpu, span: &Offsets) -> impl Iterator<Item = usize> {
        self.near(span).filter(move |&index| {
            ptr::eq(self.all[index].gpu, gpu) && covers(&self.all[index].span, span)
        })
    }

    pub(super) fn index_of(&self, resident: &Resident) -> usize {
        let index = (self.near(&(resident.start..resident.start + 1)))
            .find(|&index| ptr::eq(&*self.all[index].resident, resident));
        index.expect("an extent stays while it is held")
    }

    pub(super) fn insert(&mut self, extent: Extent) -> usize {
        let index = (self.all).partition_point(|other| other.span.start <= extent.span.start);
        self.longest = self.longest.max(extent.span.end - extent.span.start);
        self.all.insert(index, extent);
        index
    }

    pub(super) fn remove(&mut self, index: usize) -> Extent {
        let extent = self.all.remove(index);
        if extent.span.end - extent.span.start == self.longest {
            let sizes = self
                .all
                .iter()
                .map(|other| other.span.end - other.span.start);
            self.longest = sizes.fold(0, u64::max);
        }
        extent
    }
}

impl std::ops::Deref for Extents {
    type Target = [Extent];

    #[inline]
    fn deref(&self) -> &[Extent] {
        &self.all
    }
}

impl std::ops::DerefMut for Extents {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Extent] {
        &mut self.all
    }
}
