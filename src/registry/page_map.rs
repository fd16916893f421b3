//! A radix map of atomics over host memory.
//!
//! Each 2 MiB chunk names its [`SegmentEntry`], exactly. Each chunk that one [`SpanEntry`] covers names that
//! span, and otherwise each of its pages does. Span entries are exact for live blocks only:
//! they are overwritten, never cleared, so a free costs the map nothing.

use std::ops::Range;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize};

use super::meta::Zeroed;
use crate::base::Kind;

/// The unit in which segments are divided.
pub(crate) const PAGE: usize = 16 << 10;
/// The alignment of segments.
pub(crate) const CHUNK: usize = 2 << 20;
const LEAF: usize = 1 << 30;
/// Linux maps nothing higher unless it is asked to.
const ADDRESSES: usize = 1 << 48;
const RECIPROCAL_SHIFT: u32 = 40;

static ROOT: [AtomicPtr<Leaf>; ADDRESSES / LEAF] =
    [const { AtomicPtr::new(null_mut()) }; ADDRESSES / LEAF];

struct Leaf {
    segments: [AtomicPtr<SegmentEntry>; LEAF / CHUNK],
    /// By chunk, the twin segment whose second view lies there.
    driver_views: [AtomicPtr<SegmentEntry>; LEAF / CHUNK],
    /// By chunk of a second view, how far above the first it lies.
    shifts: [AtomicUsize; LEAF / CHUNK],
    chunks: [AtomicPtr<SpanEntry>; LEAF / CHUNK],
    pages: [AtomicPtr<SpanEntry>; LEAF / PAGE],
    /// By chunk, what the layer above knows of its density.
    notes: [AtomicU8; LEAF / CHUNK],
}

// SAFETY: it holds only integers, and pointers that may be null.
unsafe impl Zeroed for Leaf {}

/// A kind, and how kernels reach memory of it, in one word.
///
/// From the low end: 2 bits of kind, 10 of the GPU's ordinal plus one (0 if no kernel can reach it),
/// and what to add to a host address for a kernel's, which is a whole number of pages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Addressing(u64);

impl Addressing {
    const OFFSET: u64 = !0xfff;

    pub fn host_only(kind: Kind) -> Self {
        Self(kind as u64)
    }

    #[inline]
    pub fn on_gpu(kind: Kind, ordinal: usize, offset: u64) -> Self {
        Self(offset & Self::OFFSET | ((ordinal as u64 + 1) << 2) & !Self::OFFSET | kind as u64)
    }

    #[inline]
    pub fn kind(self) -> Kind {
        match self.0 & 3 {
            0 => Kind::Plain,
            1 => Kind::Pinned,
            2 => Kind::Managed,
            _ => Kind::Device,
        }
    }

    #[inline]
    pub fn ordinal(self) -> Option<usize> {
        ((self.0 & !Self::OFFSET) as usize >> 2).checked_sub(1)
    }

    /// The same, for a view of the memory that lies `shift` bytes higher.
    #[inline]
    fn shifted(self, shift: usize) -> Self {
        Self(self.0.wrapping_sub(shift as u64))
    }

    #[inline]
    pub fn device_address(self, addr: usize) -> Option<u64> {
        self.ordinal()
            .map(|_| (addr as u64).wrapping_add(self.0 & Self::OFFSET))
    }
}

/// What lookups need to know of a segment.
pub(crate) struct SegmentEntry {
    base: AtomicUsize,
    len: AtomicUsize,
    addressing: AtomicU64,
    /// What that was before the segment was made plain.
    former_addressing: AtomicU64,
    /// The base of a twin's second view, which the driver registers, or 0.
    driver_view: AtomicUsize,
}

impl SegmentEntry {
    pub fn reset(&self, range: Range<usize>, kind: Kind, driver_view: usize) {
        self.driver_view.store(driver_view, Relaxed);
        self.base.store(range.start, Relaxed);
        self.len.store(range.len(), Relaxed);
        self.addressing
            .store(Addressing::host_only(kind).0, Relaxed);
    }

    pub fn set_len(&self, len: usize) {
        self.len.store(len, Relaxed);
    }

    /// Notes that kernels reach its base at `device_base`.
    pub fn set_device(&self, device_base: u64, ordinal: usize) {
        let offset = device_base.wrapping_sub(self.range().start as u64);
        self.addressing
            .store(Addressing::on_gpu(self.kind(), ordinal, offset).0, Release);
    }

    #[inline]
    pub fn driver_view(&self) -> usize {
        self.driver_view.load(Relaxed)
    }

    pub fn driver_range(&self) -> Range<usize> {
        match self.driver_view() {
            0 => 0..0,
            base => base..base + self.range().len(),
        }
    }

    pub fn make_plain(&self) {
        let former = (self.addressing).swap(Addressing::host_only(Kind::Plain).0, Relaxed);
        self.former_addressing.store(former, Relaxed);
    }

    pub fn undo_make_plain(&self) {
        (self.addressing).store(self.former_addressing.load(Relaxed), Release);
    }

    #[inline]
    pub fn range(&self) -> Range<usize> {
        let base = self.base.load(Relaxed);
        base..base + self.len.load(Relaxed)
    }

    #[inline]
    pub fn addressing(&self) -> Addressing {
        Addressing(self.addressing.load(Acquire))
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.addressing().kind()
    }
}

/// What lookups need to know of a run of pages: one large block, or a slab of equal ones.
pub(crate) struct SpanEntry {
    base: AtomicUsize,
    /// The bytes that blocks cover; 0 while the pages are free.
    covered: AtomicUsize,
    block_size: AtomicUsize,
    /// Turns a division by `block_size` into a multiplication; 0 for one large block.
    reciprocal: AtomicUsize,
}

impl SpanEntry {
    /// Exact for the offsets in a slab, where `offset * block_size` is below 2^40.
    pub const fn reciprocal_of(block_size: usize) -> usize {
        (1usize << RECIPROCAL_SHIFT).div_ceil(block_size)
    }

    #[inline]
    pub fn base(&self) -> usize {
        self.base.load(Relaxed)
    }

    #[inline]
    pub fn set_base(&self, base: usize) {
        self.base.store(base, Relaxed);
    }

    #[inline]
    pub fn block_size(&self) -> usize {
        self.block_size.load(Relaxed)
    }

    #[inline]
    pub fn open(&self, block_size: usize, count: usize, reciprocal: usize) {
        self.block_size.store(block_size, Relaxed);
        self.reciprocal.store(reciprocal, Relaxed);
        self.covered.store(block_size * count, Relaxed);
    }

    #[inline]
    pub fn close(&self) {
        self.covered.store(0, Relaxed);
    }

    #[inline]
    pub fn reciprocal(&self) -> usize {
        self.reciprocal.load(Relaxed)
    }

    #[inline]
    pub fn divide(offset: usize, reciprocal: usize) -> usize {
        offset.wrapping_mul(reciprocal) >> RECIPROCAL_SHIFT
    }

    /// The place in the span of the block that holds `addr`.
    #[inline]
    pub fn index_of(&self, addr: usize) -> usize {
        Self::divide(addr.wrapping_sub(self.base()), self.reciprocal())
    }

    /// How many bytes of its blocks lie from `addr` on; 0 if none lies there.
    pub fn covered_from(&self, addr: usize) -> usize {
        (self.covered.load(Relaxed)).saturating_sub(addr.wrapping_sub(self.base()))
    }

    #[inline]
    pub fn block_at(&self, addr: usize) -> Option<Range<usize>> {
        // Wrapping, because the span of a freed address may be changing under us.
        let (base, size) = (self.base(), self.block_size());
        let offset = addr.wrapping_sub(base);
        let start = base.wrapping_add(Self::divide(offset, self.reciprocal()).wrapping_mul(size));
        (offset < self.covered.load(Relaxed)).then(|| start..start.wrapping_add(size))
    }
}

impl Leaf {
    #[inline]
    fn span_at(&self, addr: usize) -> Option<&'static SpanEntry> {
        let chunk = self.chunks[addr % LEAF / CHUNK].load(Acquire);
        let page = self.pages[addr % LEAF / PAGE].load(Acquire);
        let entry = std::hint::select_unpredictable(chunk.is_null(), page, chunk);
        // SAFETY: entries are null, or point to records that are never unmapped.
        unsafe { entry.as_ref() }
    }
}

#[inline]
fn follow<T>(entry: &AtomicPtr<T>) -> Option<&'static T> {
    // SAFETY: entries are null, or point to records that are never unmapped.
    unsafe { entry.load(Acquire).as_ref() }
}

#[inline]
fn leaf(addr: usize) -> Option<&'static Leaf> {
    follow(ROOT.get(addr / LEAF)?)
}

#[inline]
pub(crate) fn segment_at(addr: usize) -> Option<&'static SegmentEntry> {
    let segment = follow(&leaf(addr)?.segments[addr % LEAF / CHUNK])?;
    // The last chunk of a segment may hold other people's memory too.
    segment.range().contains(&addr).then_some(segment)
}

/// The note of the chunk that holds `addr`, if a segment has ever been near it.
#[inline]
pub(crate) fn note_at(addr: usize) -> Option<&'static AtomicU8> {
    Some(&leaf(addr)?.notes[addr % LEAF / CHUNK])
}

/// The twin segment in whose second view `addr` lies.
#[inline]
pub(crate) fn driver_view_at(addr: usize) -> Option<&'static SegmentEntry> {
    let segment = follow(&leaf(addr)?.driver_views[addr % LEAF / CHUNK])?;
    segment.driver_range().contains(&addr).then_some(segment)
}

#[inline]
pub(crate) fn span_at(addr: usize) -> Option<&'static SpanEntry> {
    leaf(addr)?.span_at(addr)
}

/// The start and size of the block that holds `addr`, and how it is reached. For an address in a twin's
/// second view, the block is given in that view.
#[inline]
pub(super) fn block_at(addr: usize) -> Option<(usize, usize, Addressing)> {
    let (leaf, chunk) = (leaf(addr)?, addr % LEAF / CHUNK);
    // Views start on chunks, so no two share one. The rest of a view's last chunk has no spans.
    let (span, shift, segment) = match follow(&leaf.segments[chunk]) {
        Some(segment) => (leaf.span_at(addr)?, 0, segment),
        None => {
            let segment = follow(&leaf.driver_views[chunk])?;
            let shift = leaf.shifts[chunk].load(Relaxed);
            (span_at(addr.wrapping_sub(shift))?, shift, segment)
        }
    };
    let block = span.block_at(addr.wrapping_sub(shift))?;
    let (start, size) = (
        block.start.wrapping_add(shift),
        block.end.wrapping_sub(block.start),
    );
    Some((start, size, segment.addressing().shifted(shift)))
}

/// As [`span_at`], for the path that every small free may take.
///
/// # Safety
/// `addr` is in a live block of a span that is smaller than a chunk.
#[inline]
pub(crate) unsafe fn slab_at(addr: usize) -> &'static SpanEntry {
    // SAFETY: such a span has an entry for each page, made before the block was handed out.
    unsafe {
        let leaf = &*ROOT.get_unchecked(addr / LEAF).load(Relaxed);
        &*leaf.pages[addr % LEAF / PAGE].load(Relaxed)
    }
}

/// Makes a new or grown segment, whose views start on chunks, known.
/// `None` if the map cannot grow.
pub(crate) fn enter_segment(segment: &'static SegmentEntry) -> Option<()> {
    let (range, second) = (segment.range(), segment.driver_range());
    for view in [&range, &second] {
        for entry in ROOT.get(view.start / LEAF..view.end.div_ceil(LEAF))? {
            if follow(entry).is_none() {
                // A thread that loses this race wastes address space only.
                let fresh = ptr::from_ref(Leaf::leak()?).cast_mut();
                let _ = entry.compare_exchange(null_mut(), fresh, AcqRel, Acquire);
            }
        }
    }
    // The rest of the last chunk is other people's, so no stale entry may be left there.
    let rest = range.end..range.end.next_multiple_of(CHUNK);
    fill(rest.clone(), PAGE, |leaf| &leaf.pages, ptr::null());
    fill(rest, CHUNK, |leaf| &leaf.chunks, ptr::null());
    for addr in second.clone().step_by(CHUNK) {
        let shift = second.start.wrapping_sub(range.start);
        leaf(addr)?.shifts[addr % LEAF / CHUNK].store(shift, Relaxed);
    }
    fill(second, CHUNK, |leaf| &leaf.driver_views, segment);
    fill(range, CHUNK, |leaf| &leaf.segments, segment);
    Some(())
}

pub(crate) fn remove_driver_view(segment: &SegmentEntry) {
    fill(
        segment.driver_range(),
        CHUNK,
        |leaf| &leaf.driver_views,
        ptr::null(),
    );
    segment.driver_view.store(0, Relaxed);
}

/// Takes a segment, or its upper chunks, out of the map.
pub(crate) fn remove_segment(range: Range<usize>) {
    fill(range, CHUNK, |leaf| &leaf.segments, ptr::null());
}

/// Points `range`, whole pages of an entered segment, to `entry`.
pub(crate) fn enter_span(range: Range<usize>, span: &'static SpanEntry) {
    let whole_start = range.start.next_multiple_of(CHUNK).min(range.end);
    let whole_end = (range.end / CHUNK * CHUNK).max(whole_start);
    for edge in [range.start..whole_start, whole_end..range.end] {
        if !edge.is_empty() {
            // Neighbours share this chunk's entry, so it is written only if it must change.
            let chunk = leaf(edge.start).map(|leaf| &leaf.chunks[edge.start % LEAF / CHUNK]);
            if let Some(chunk) = chunk.filter(|chunk| !chunk.load(Relaxed).is_null()) {
                chunk.store(null_mut(), Release);
            }
            fill(edge, PAGE, |leaf| &leaf.pages, span);
        }
    }
    fill(whole_start..whole_end, CHUNK, |leaf| &leaf.chunks, span);
}

#[inline]
fn fill<T>(
    mut range: Range<usize>,
    unit: usize,
    level: impl Fn(&Leaf) -> &[AtomicPtr<T>],
    value: *const T,
) {
    while !range.is_empty()
        && let Some(leaf) = leaf(range.start)
    {
        let offset = range.start % LEAF;
        let len = range.len().min(LEAF - offset);
        for entry in &level(leaf)[offset / unit..(offset + len).div_ceil(unit)] {
            entry.store(value.cast_mut(), Release);
        }
        range.start += len;
    }
}
