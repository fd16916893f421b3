//! Size classes: steps of 8 bytes to 64, and then four to each doubling.

use std::alloc::Layout;

use crate::registry::{PAGE, SpanEntry};

/// The largest block that comes from a slab.
pub(super) const SMALL_MAX: usize = 64 << 10;
pub(super) const CLASSES: usize = 48;
/// The most blocks in a slab.
pub(super) const SLAB_BLOCKS: usize = 2048;

/// The offset of a block's last byte, once its size is rounded up to its alignment. The class of
/// that size is a multiple of the alignment too, so one number decides both.
#[inline(always)]
pub(super) fn reach(layout: Layout) -> usize {
    layout.size().wrapping_sub(1) | (layout.align() - 1)
}

/// Always below `CLASSES`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class(u8);

pub(super) struct ClassLayout {
    pub size: usize,
    pub reciprocal: usize,
    pub slab_len: usize,
    pub blocks: u16,
    /// The most blocks that a thread caches.
    pub cached: u16,
    /// The same, while it only allocates such blocks or only frees them.
    pub cached_one_way: u16,
}

impl Class {
    /// # Safety
    /// `reach` is below `SMALL_MAX`.
    #[inline(always)]
    pub unsafe fn of_small_reach(reach: usize) -> Self {
        // SAFETY: the table has an entry for every 8 bytes below `SMALL_MAX`.
        unsafe { *BY_REACH.get_unchecked(reach / 8) }
    }

    /// `None` for a large block.
    #[inline(always)]
    pub fn of(layout: Layout) -> Option<Self> {
        BY_REACH.get(reach(layout) / 8).copied()
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..CLASSES as u8).map(Self)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        // SAFETY: no class is made from a larger number.
        unsafe { std::hint::assert_unchecked(usize::from(self.0) < CLASSES) };
        self.0.into()
    }

    #[inline]
    pub fn layout(self) -> &'static ClassLayout {
        &LAYOUTS[self.index()]
    }
}

impl ClassLayout {
    /// What a slab's base must be a multiple of, for every block to be as aligned as its size is.
    #[inline]
    pub fn slab_align(&self) -> usize {
        PAGE.max(1 << self.size.trailing_zeros())
    }

    const fn new(index: usize) -> Self {
        let size = match index.checked_sub(8) {
            None => 8 * (index + 1),
            Some(step) => (5 + step % 4) << (4 + step / 4),
        };
        let mut slab_len = clamp(64 * size, 2 * PAGE, clamp(4 * size, 4 * PAGE, usize::MAX))
            .next_multiple_of(PAGE);
        if slab_len > size * SLAB_BLOCKS {
            slab_len = size * SLAB_BLOCKS;
        }
        while slab_len % size > slab_len / 32 {
            slab_len += PAGE;
        }
        Self {
            size,
            reciprocal: SpanEntry::reciprocal_of(size),
            slab_len,
            blocks: (slab_len / size) as u16,
            cached: clamp((128 << 10) / size, 4, 256) as u16,
            cached_one_way: clamp((64 << 10) / size, 2, 128) as u16,
        }
    }
}

const fn clamp(value: usize, least: usize, most: usize) -> usize {
    if value < least {
        least
    } else if value > most {
        most
    } else {
        value
    }
}

static LAYOUTS: [ClassLayout; CLASSES] = {
    let mut layouts = [const { ClassLayout::new(0) }; CLASSES];
    let mut index = 0;
    while index < CLASSES {
        layouts[index] = ClassLayout::new(index);
        assert!(layouts[index].slab_len.is_multiple_of(PAGE));
        assert!(layouts[index].blocks as usize <= SLAB_BLOCKS);
        index += 1;
    }
    assert!(layouts[CLASSES - 1].size == SMALL_MAX);
    layouts
};

/// The most blocks that a thread caches, of all classes together.
pub(super) const MOST_CACHED: usize = {
    let (mut index, mut sum) = (0, 0);
    while index < CLASSES {
        sum += LAYOUTS[index].cached as usize;
        index += 1;
    }
    sum
};

static BY_REACH: [Class; SMALL_MAX / 8] = {
    let mut table = [Class(0); SMALL_MAX / 8];
    let (mut entry, mut class) = (0, 0);
    while entry < table.len() {
        if entry * 8 >= LAYOUTS[class].size {
            class += 1;
        }
        table[entry] = Class(class as u8);
        entry += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_layout_gets_a_class_that_fits_and_is_aligned() {
        for align in (0..=16).map(|shift| 1 << shift) {
            for size in 1..=SMALL_MAX {
                let layout = Layout::from_size_align(size, align).unwrap();
                let class = Class::of(layout).unwrap().layout();
                assert!(class.size >= size && class.size.is_multiple_of(align));
                assert!(class.slab_align() >= align);
            }
        }
    }
}
