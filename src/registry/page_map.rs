//! A radix map of atomics over host memory.
//!
//! Each 2 MiB chunk names its [`Region`], exactly. Each chunk that one [`Extent`] covers names that
//! extent, and otherwise each of its pages does. Extent entries are exact for live blocks only:
//! they are overwritten, never cleared, so a free costs the map nothing.

use std::ops::Range;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use super::meta::Zeroed;
use crate::counters::Kind;

/// The unit in which segments are divided.
pub(crate) const PAGE: usize = 16 << 10;
/// The alignment of segments, and the size of a huge page.
pub(crate) const CHUNK: usize = 2 << 20;
const LEAF: usize = 1 << 30;
/// Linux maps nothing higher unless it is asked to.
const ADDRESSES: usize = 1 << 48;
const RECIPROCAL_SHIFT: u32 = 40;

static ROOT: [AtomicPtr<Leaf>; ADDRESSES / LEAF] =
    [const { AtomicPtr::new(null_mut()) }; ADDRESSES / LEAF];

struct Leaf {
    regions: [AtomicPtr<Region>; LEAF / CHUNK],
    chunks: [AtomicPtr<Extent>; LEAF / CHUNK],
    pages: [AtomicPtr<Extent>; LEAF / PAGE],
}

// SAFETY: it holds only pointers, which may be null.
unsafe impl Zeroed for Leaf {}

/// A kind, and how kernels reach memory of it, in one word.
///
/// From the low end: 2 bits of kind, 10 of the GPU's ordinal plus one (0 if no kernel can reach it),
/// and what to add to a host address for a kernel's, which is a whole number of pages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Access(u64);

impl Access {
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

    #[inline]
    pub fn device_address(self, addr: usize) -> Option<u64> {
        self.ordinal()
            .map(|_| (addr as u64).wrapping_add(self.0 & Self::OFFSET))
    }
}

/// What lookups need to know of a segment.
pub(crate) struct Region {
    base: AtomicUsize,
    len: AtomicUsize,
    access: AtomicU64,
}

impl Region {
    pub fn reset(&self, range: Range<usize>, kind: Kind) {
        self.base.store(range.start, Relaxed);
        self.len.store(range.len(), Relaxed);
        self.access.store(Access::host_only(kind).0, Relaxed);
    }

    /// Notes that kernels reach its base at `device_base`.
    pub fn set_device(&self, device_base: u64, ordinal: usize) {
        let offset = device_base.wrapping_sub(self.range().start as u64);
        self.access
            .store(Access::on_gpu(self.kind(), ordinal, offset).0, Release);
    }

    pub fn make_plain(&self) {
        self.access.store(Access::host_only(Kind::Plain).0, Relaxed);
    }

    #[inline]
    pub fn range(&self) -> Range<usize> {
        let base = self.base.load(Relaxed);
        base..base + self.len.load(Relaxed)
    }

    #[inline]
    pub fn access(&self) -> Access {
        Access(self.access.load(Acquire))
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.access().kind()
    }
}

/// What lookups need to know of a run of pages: one large block, or a slab of equal ones.
pub(crate) struct Extent {
    base: AtomicUsize,
    /// The bytes that blocks cover; 0 while the pages are free.
    covered: AtomicUsize,
    block_size: AtomicUsize,
    /// Turns a division by `block_size` into a multiplication; 0 for one large block.
    reciprocal: AtomicUsize,
}

impl Extent {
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

    /// The place in the extent of the block that holds `addr`.
    #[inline]
    pub fn index_of(&self, addr: usize) -> usize {
        Self::divide(addr.wrapping_sub(self.base()), self.reciprocal())
    }

    #[inline]
    pub fn block_at(&self, addr: usize) -> Option<Range<usize>> {
        // Wrapping, because the extent of a freed address may be changing under us.
        let (base, size) = (self.base(), self.block_size());
        let offset = addr.wrapping_sub(base);
        let start = base.wrapping_add(Self::divide(offset, self.reciprocal()).wrapping_mul(size));
        (offset < self.covered.load(Relaxed)).then(|| start..start.wrapping_add(size))
    }
}

impl Leaf {
    #[inline]
    fn extent_at(&self, addr: usize) -> Option<&'static Extent> {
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
pub(crate) fn region_at(addr: usize) -> Option<&'static Region> {
    let region = follow(&leaf(addr)?.regions[addr % LEAF / CHUNK])?;
    // The last chunk of a region may hold other people's memory too.
    region.range().contains(&addr).then_some(region)
}

#[inline]
pub(crate) fn extent_at(addr: usize) -> Option<&'static Extent> {
    leaf(addr)?.extent_at(addr)
}

/// The block that holds `addr`, and how it is reached.
#[inline]
pub(super) fn block_at(addr: usize) -> Option<(Range<usize>, Access)> {
    let leaf = leaf(addr)?;
    let region = follow(&leaf.regions[addr % LEAF / CHUNK])?;
    Some((leaf.extent_at(addr)?.block_at(addr)?, region.access()))
}

/// As [`extent_at`], for the path that every small free may take.
///
/// # Safety
/// `addr` is in a live block of an extent that is smaller than a chunk.
#[inline]
pub(crate) unsafe fn slab_at(addr: usize) -> &'static Extent {
    // SAFETY: such an extent has an entry for each page, made before the block was handed out.
    unsafe {
        let leaf = &*ROOT.get_unchecked(addr / LEAF).load(Relaxed);
        &*leaf.pages[addr % LEAF / PAGE].load(Relaxed)
    }
}

/// Makes a region, whose base is aligned to a chunk, known. `None` if the map cannot grow.
pub(crate) fn enter_region(region: &'static Region) -> Option<()> {
    let range = region.range();
    for entry in ROOT.get(range.start / LEAF..range.end.div_ceil(LEAF))? {
        if follow(entry).is_none() {
            // A thread that loses this race wastes address space only.
            let fresh = ptr::from_ref(Leaf::leak()?).cast_mut();
            let _ = entry.compare_exchange(null_mut(), fresh, AcqRel, Acquire);
        }
    }
    // The rest of the last chunk is other people's, so no stale entry may be left there.
    let rest = range.end..range.end.next_multiple_of(CHUNK);
    fill(rest.clone(), PAGE, |leaf| &leaf.pages, ptr::null());
    fill(rest, CHUNK, |leaf| &leaf.chunks, ptr::null());
    fill(range, CHUNK, |leaf| &leaf.regions, region);
    Some(())
}

pub(crate) fn remove_region(region: &Region) {
    fill(region.range(), CHUNK, |leaf| &leaf.regions, ptr::null());
}

/// Points `range`, whole pages of an entered region, to `extent`.
pub(crate) fn enter_extent(range: Range<usize>, extent: &'static Extent) {
    let whole_start = range.start.next_multiple_of(CHUNK).min(range.end);
    let whole_end = (range.end / CHUNK * CHUNK).max(whole_start);
    for edge in [range.start..whole_start, whole_end..range.end] {
        if !edge.is_empty() {
            // Neighbours share this chunk's entry, so it is written only if it must change.
            let chunk = leaf(edge.start).map(|leaf| &leaf.chunks[edge.start % LEAF / CHUNK]);
            if let Some(chunk) = chunk.filter(|chunk| !chunk.load(Relaxed).is_null()) {
                chunk.store(null_mut(), Release);
            }
            fill(edge, PAGE, |leaf| &leaf.pages, extent);
        }
    }
    fill(whole_start..whole_end, CHUNK, |leaf| &leaf.chunks, extent);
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
