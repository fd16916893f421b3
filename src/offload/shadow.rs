//! The host's values as a mirror last knew them, which show a change that no update has announced.

use std::ops::Range;
use std::slice;

use super::section::HostRange;
use crate::base::RangeSet;
use crate::plain_scope;

pub(super) struct Shadow {
    start: u64,
    bytes: Box<[u8]>,
    /// The host addresses for which `bytes` has values.
    known: RangeSet,
}

/// # Safety
/// `part` is borrowed host memory that nothing writes meanwhile.
pub(super) unsafe fn host_bytes<'a>(part: &Range<u64>) -> &'a [u8] {
    // SAFETY: the caller has the borrow, and the elements are `Pod`, so every byte has a value.
    unsafe { slice::from_raw_parts(part.start as *const u8, (part.end - part.start) as usize) }
}

impl Shadow {
    /// None if the host has no room for it.
    pub(super) fn new(host: &HostRange) -> Option<Self> {
        let bytes = plain_scope(|| bytemuck::allocation::try_zeroed_slice_box(host.size));
        Some(Self {
            start: host.address,
            bytes: bytes.ok()?,
            known: RangeSet::default(),
        })
    }

    fn offsets(&self, part: &Range<u64>) -> Range<usize> {
        (part.start - self.start) as usize..(part.end - self.start) as usize
    }

    /// # Safety
    /// As for [`host_bytes`].
    pub(super) unsafe fn record(&mut self, part: Range<u64>) {
        let offsets = self.offsets(&part);
        // SAFETY: the caller has borrowed `part`, and nothing writes it.
        self.bytes[offsets].copy_from_slice(unsafe { host_bytes(&part) });
        self.known.insert(part);
    }

    pub(super) fn forget(&mut self, part: Range<u64>) {
        self.known.remove(part);
    }

    /// The address of the first byte of `part` that the host has changed since it was recorded.
    ///
    /// # Safety
    /// `part` is borrowed, and whatever is being written in it has been forgotten.
    pub(super) unsafe fn first_change(&self, part: Range<u64>) -> Option<u64> {
        self.known.within(part).find_map(|known| {
            // SAFETY: it lies in the borrowed part and is not forgotten, so nothing writes it.
            let (now, then) = (
                unsafe { host_bytes(&known) },
                &self.bytes[self.offsets(&known)],
            );
            let differs = |(now, then)| now != then;
            let offset = (now != then).then(|| now.iter().zip(then).position(differs))??;
            Some(known.start + offset as u64)
        })
    }
}
