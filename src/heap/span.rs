//! The record of a run of pages, which is free, one large block, or a slab of small ones.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicUsize;

use super::class::{Class, SLAB_BLOCKS};
use crate::backing::{Backing, Segment};
use crate::base::Kind;
use crate::base::list::{Links, ListItem};
use crate::registry::meta::Zeroed;
use crate::registry::{self, SpanEntry};

/// `entry` comes first, so that the page map's pointer to it also points to the span. The first
/// cache line holds all that a small free needs but the bitmap.
///
/// The arena's page lock guards `filed`, `idle`, `before` and `after`, and everything of a free
/// span. A slab's shard lock guards its counts and bitmap. The rest belongs to whoever holds the span.
#[repr(C, align(64))]
pub(super) struct Span {
    pub entry: SpanEntry,
    pub len: Cell<usize>,
    /// The address of a slab's table of marks, or 0. The table stays with this record for good.
    pub marks: AtomicUsize,
    /// Bit `i` says that `bitmap[i]` is not 0.
    pub words_with_free: Cell<u32>,
    /// The bits set in `bitmap`.
    pub free: Cell<u16>,
    /// `None` for a large block.
    pub class: Cell<Option<Class>>,
    /// The shard that a slab belongs to.
    pub owner: Cell<u8>,
    pub backing: Cell<Backing>,
    /// 0 unless the span is free; then the set of free lists that it is in, plus 1.
    pub filed: Cell<u8>,
    /// The janitor's rounds that it has been free for.
    pub idle: Cell<u8>,

    links: Links<Self>,
    /// Its neighbours in the segment.
    pub before: Cell<Option<&'static Self>>,
    pub after: Cell<Option<&'static Self>>,
    pub segment: Cell<Option<&'static Segment>>,
    /// Bounds the bytes that may be resident and not zero. Kept while the span is free, and until
    /// its new holder has looked.
    dirty: Cell<(usize, usize)>,
    /// A large block's mark.
    pub mark: AtomicUsize,

    /// A set bit is a free block.
    pub bitmap: [Cell<u64>; SLAB_BLOCKS / 64],
}

// SAFETY: each cell is used only under the page lock, under a shard's lock, or by the span's holder.
unsafe impl Sync for Span {}
// SAFETY: it holds integers, optional references, and enums whose tag 0 is a variant.
unsafe impl Zeroed for Span {}

impl ListItem for Span {
    #[inline]
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Span {
    #[inline]
    fn of_entry(entry: &'static SpanEntry) -> &'static Self {
        // SAFETY: every entry in the map is the first field of a span.
        unsafe { &*(ptr::from_ref(entry) as usize as *const Self) }
    }

    /// The span of the block that holds `addr`, if it is one of ours.
    #[inline]
    pub fn at(addr: usize) -> Option<&'static Self> {
        registry::span_at(addr).map(Self::of_entry)
    }

    /// # Safety
    /// `addr` is in a small block that is live, or in a thread's cache.
    #[inline]
    pub unsafe fn slab_at(addr: usize) -> &'static Self {
        // SAFETY: a small block lies in a slab, and no slab is as large as a chunk.
        Self::of_entry(unsafe { registry::slab_at(addr) })
    }

    #[inline]
    pub fn base(&self) -> usize {
        self.entry.base()
    }

    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.base()..self.base() + self.len.get()
    }

    #[inline]
    pub fn is_free(&self) -> bool {
        self.filed.get() != 0
    }

    pub fn is_in(&self, segment: &Segment) -> bool {
        self.segment.get().is_some_and(|own| ptr::eq(own, segment))
    }

    /// Makes it the record of `range`, which is new in `segment`.
    pub fn describe(&self, segment: &'static Segment, range: Range<usize>) {
        self.entry.set_base(range.start);
        self.len.set(range.len());
        self.segment.set(Some(segment));
        self.backing.set(segment.backing());
        // The system's memory comes zeroed, and the driver's does not.
        let zeroed = segment.backing() != Backing::Managed;
        self.set_dirty(if zeroed { 0..0 } else { range });
    }

    pub fn is_whole_segment(&self) -> bool {
        self.before.get().is_none() && self.after.get().is_none()
    }

    #[inline]
    pub fn is_demoted(&self) -> bool {
        let is_plain = |segment: &Segment| segment.entry.kind() == Kind::Plain;
        self.backing.get() != Backing::Plain && self.segment.get().is_some_and(is_plain)
    }

    pub fn needs_driver(&self) -> bool {
        self.segment.get().is_some_and(Segment::needs_driver)
    }

    #[inline]
    pub fn dirty(&self) -> Range<usize> {
        let (start, end) = self.dirty.get();
        start..end
    }

    /// Sets the dirty range to the part of `range` that is in the span.
    #[inline]
    pub fn set_dirty(&self, range: Range<usize>) {
        let start = range.start.max(self.base());
        self.dirty
            .set((start, range.end.min(self.range().end).max(start)));
    }

    /// Makes it one large block.
    #[inline]
    pub fn open_large(&self) {
        self.class.set(None);
        self.entry.open(self.len.get(), 1, 0);
    }

    /// Makes it a slab with every block free.
    pub fn open_slab(&self, class: Class, owner: u8) {
        let layout = class.layout();
        let blocks = usize::from(layout.blocks);
        let words = blocks.div_ceil(64);
        for word in &self.bitmap[..words] {
            word.set(u64::MAX);
        }
        self.bitmap[words - 1].set(u64::MAX >> (64 * words - blocks));
        self.words_with_free.set(u32::MAX >> (32 - words));
        self.free.set(layout.blocks);
        self.class.set(Some(class));
        self.owner.set(owner);
        self.entry.open(layout.size, blocks, layout.reciprocal);
    }

    /// Takes a slab's lowest free blocks, as many as fit in `out`, and gives their number.
    #[inline]
    pub fn take_blocks(&self, out: &mut [usize]) -> usize {
        let count = out.len().min(self.free.get().into());
        let (base, size) = (self.base(), self.entry.block_size());
        let (mut words, mut taken) = (self.words_with_free.get(), 0);
        while taken < count {
            let index = words.trailing_zeros() as usize % self.bitmap.len();
            let (mut bits, first) = (self.bitmap[index].get(), base + index * 64 * size);
            while bits != 0 && taken < count {
                out[taken] = first + bits.trailing_zeros() as usize * size;
                bits &= bits - 1;
                taken += 1;
            }
            self.bitmap[index].set(bits);
            words &= words.wrapping_sub((bits == 0).into());
        }
        self.words_with_free.set(words);
        self.free.set(self.free.get() - count as u16);
        count
    }

    /// Frees the leading `blocks` that are in this slab, and gives their number.
    #[inline]
    pub fn put_blocks(&self, blocks: &[usize]) -> usize {
        let (base, len, reciprocal) = (self.base(), self.len.get(), self.entry.reciprocal());
        let (mut words, mut count) = (self.words_with_free.get(), 0);
        for offset in blocks.iter().map(|addr| addr.wrapping_sub(base)) {
            if offset >= len {
                break;
            }
            let block = SpanEntry::divide(offset, reciprocal);
            let index = block / 64 % self.bitmap.len();
            self.bitmap[index].update(|bits| bits | 1 << (block % 64));
            words |= 1 << index;
            count += 1;
        }
        self.words_with_free.set(words);
        self.free.update(|free| free + count as u16);
        count
    }
}
