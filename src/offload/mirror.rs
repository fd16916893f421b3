//! The device memory of a mapping, and what it holds.

use std::any::Any;
use std::ops::Range;

use bytemuck::Pod;

use super::mapping::overlap;
use super::section::{HostRange, Section};
use crate::base::RangeSet;
use crate::gpu::{ByteRange, DeviceMemory, Inspector};
use crate::{Device, Source};

/// More strided updates than this between two launches are taken out of the results at once.
const MOST_AGREED: usize = 64;

pub(super) enum MirrorMemory {
    Own(DeviceMemory),
    /// From `map_data`.
    Given(Box<dyn GivenBox>, &'static Inspector),
    /// The mapping is stale, and stays only to explain errors.
    Freed,
}

/// A `Device<[T]>` of any `T`.
pub(super) trait GivenBox: Any + Send + Sync {
    fn range(&self, inspector: &'static Inspector) -> ByteRange<'_>;
}

impl<T: Pod + Send + Sync> GivenBox for Device<[T]> {
    fn range(&self, inspector: &'static Inspector) -> ByteRange<'_> {
        self.byte_range(inspector)
    }
}

impl MirrorMemory {
    /// `size` bytes from `offset` on, for reading.
    #[inline]
    pub(super) fn range(&self, offset: usize, size: usize) -> ByteRange<'_> {
        match self {
            Self::Own(memory) => memory.range::<u8>(offset, size),
            Self::Given(boxed, inspector) => {
                let whole = boxed.range(inspector);
                ByteRange::new::<u8>(whole.address + offset as u64, size, whole.tracker)
            }
            Self::Freed => unreachable!("a stale mapping is never used"),
        }
    }
}

/// What a mirror holds, in host addresses. A launch locks it from ordering to recording.
#[derive(Default)]
pub(super) struct MirrorState {
    written: RangeSet,
    /// Whether `written` is the whole mapping.
    is_full: bool,
    /// What the GPU has written since the last copy either way, and the rows of `agreed`.
    results: RangeSet,
    /// Strided sections that have been copied since. The next launch usually overwrites them, which
    /// saves taking their rows out of `results` one by one and putting them back.
    agreed: Vec<Section>,
    /// A range that is wholly results, so that a repeated launch has nothing to note.
    recent_results: Range<u64>,
    /// Being uploaded. An upload needs only a shared borrow, so Rust does not make it exclusive.
    pub(super) being_filled: Vec<Range<u64>>,
}

impl MirrorState {
    pub(super) fn written(&self) -> &RangeSet {
        &self.written
    }

    /// The first part of `part` that nothing has written.
    #[inline]
    pub(super) fn first_gap(&self, part: &ByteRange) -> Option<Range<u64>> {
        if self.is_full {
            None
        } else {
            self.written.first_gap(part.bytes())
        }
    }

    /// What the GPU has written and the host lacks.
    pub(super) fn results(&mut self) -> &RangeSet {
        for section in self.agreed.drain(..) {
            section.rows().for_each(|row| self.results.remove(row));
        }
        &self.results
    }

    /// Notes that `section` of the mirror of `whole` has values.
    pub(super) fn note_written(&mut self, whole: &HostRange, section: &Section) {
        if self.first_gap(&section.span).is_some() {
            section.rows().for_each(|row| self.written.insert(row));
            self.is_full = self.first_gap(whole).is_none();
        }
    }

    /// Notes that work on the GPU writes all of `part` of the mirror of `whole`.
    #[inline]
    pub(super) fn note_result(&mut self, whole: &HostRange, part: Range<u64>) {
        if !covers(&self.recent_results, &part) {
            self.add_result(whole, part);
        }
    }

    #[inline(never)]
    fn add_result(&mut self, whole: &HostRange, part: Range<u64>) {
        self.note_written(whole, &Section::whole(whole.at(part.clone())));
        (self.agreed).retain(|section| !covers(&part, &section.span.bytes()));
        if (self.agreed.iter()).any(|section| overlap(&part, &section.span.bytes())) {
            self.results();
        }
        self.results.insert(part.clone());
        let around = self.results.around(&part);
        self.recent_results = around.filter(|_| self.agreed.is_empty()).unwrap_or(part);
    }

    /// Notes that a copy makes the host and the mirror agree on `section`.
    pub(super) fn note_agreed(&mut self, section: &Section) {
        if self.results.is_empty() {
            return;
        }
        self.recent_results = 0..0;
        if !section.is_strided() {
            return self.results.remove(section.span.bytes());
        }
        self.agreed.push(*section);
        if self.agreed.len() > MOST_AGREED {
            self.results();
        }
    }
}

#[inline]
fn covers(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}
