//! A thread's stacks of free small blocks, which another thread can empty while it sleeps.
//!
//! The owner pushes and pops with no lock and no fence. A collector swaps each address for 0, has the
//! kernel run a fence on every thread, and then reads the stack's length. `pop` lowers the length
//! before it reads a slot, so either the collector sees the slot given up and puts the address back,
//! or the owner finds the 0. The slots that were collected stay as holes until the owner meets one.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicUsize, compiler_fence};

use super::arena::Arena;
use super::class::{CLASSES, Class, MOST_CACHED};
use super::span::Span;
use crate::backing::{janitor, os};
use crate::base::sync::Lock;

/// A bin's first capacity.
const SHORT: usize = 8;
/// Each bin starts on a short stack. Those share a page, which is all that most threads touch.
const SHORT_SLOTS: usize = CLASSES * (SHORT + 1);
/// The slots of one cache: the short stacks and then the long ones, with a 0 below each.
pub(super) const SLOTS: usize = SHORT_SLOTS + MOST_CACHED + CLASSES;
/// The room in all threads' caches together.
const BUDGET: usize = 32 << 20;
/// A bin may hold this much even so, or a thread that comes late would have no fast path.
const BIN_FLOOR: usize = 8 << 10;

/// The room that all bins have, in bytes.
static GRANTED: AtomicUsize = AtomicUsize::new(0);
static NO_SLOTS: AtomicUsize = AtomicUsize::new(0);

/// A stack of free blocks of one class, all from the thread's home arena.
pub(super) struct Bin {
    /// A 0, which is what popping an empty bin finds, and then room for its capacity.
    slots: AtomicPtr<AtomicUsize>,
    /// With the holes. It is `u32::MAX` for a moment while an empty bin is popped.
    len: AtomicU32,
    /// It starts at 0 and grows with use, so a thread that allocates little takes little.
    capacity: AtomicU16,
    holes: AtomicU16,
}

impl Bin {
    /// # Safety
    /// `index` is at most a length that the bin has had.
    #[inline(always)]
    unsafe fn slot(&self, index: u32) -> &AtomicUsize {
        // SAFETY: a bin with no slots stays empty, and any other has room for its capacity.
        unsafe { &*self.slots.load(Relaxed).add(index as usize) }
    }

    /// `None` if the bin is empty, or has a hole on top.
    #[inline(always)]
    pub fn pop(&self) -> Option<usize> {
        let len = self.len.load(Relaxed);
        self.len.store(len.wrapping_sub(1), Relaxed);
        compiler_fence(SeqCst);
        // SAFETY: the index is the length.
        let addr = unsafe { self.slot(len) }.load(Relaxed);
        if addr == 0 {
            crate::base::cold_path();
            self.len.store(len, Relaxed);
            return None;
        }
        Some(addr)
    }

    #[inline(always)]
    pub fn push(&self, addr: usize) -> bool {
        let len = self.len.load(Relaxed);
        let has_room = len < u32::from(self.capacity.load(Relaxed));
        if has_room {
            // SAFETY: the index is the new length, which is within the capacity.
            unsafe { self.slot(len + 1) }.store(addr, Relaxed);
            self.len.store(len + 1, Release);
        }
        has_room
    }

    /// Fills a bin that is empty, and says whether it was and had the room. The first goes on top.
    #[inline]
    pub fn fill(&self, blocks: &[usize]) -> bool {
        let has_room = self.is_empty() && blocks.len() <= self.capacity();
        if has_room {
            for (index, &addr) in (1..).zip(blocks.iter().rev()) {
                // SAFETY: the index is at most the new length, which is within the capacity.
                unsafe { self.slot(index) }.store(addr, Relaxed);
            }
            self.len.store(blocks.len() as u32, Release);
        }
        has_room
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed).into()
    }

    /// The slots in use, oldest first, as any thread may see them.
    fn in_use(&self) -> &[AtomicUsize] {
        let len = self.len.load(Acquire).cast_signed().max(0) as usize;
        // SAFETY: the slots up to a length that the bin has had exist, and are never unmapped.
        unsafe { std::slice::from_raw_parts(self.slots.load(Relaxed).add(1), len) }
    }

    fn blocks(&self) -> usize {
        (self.in_use().len()).saturating_sub(self.holes.load(Relaxed).into())
    }
}

pub(super) struct Cache {
    bins: [Bin; CLASSES],
    /// The first of its slots, or null.
    slots: AtomicPtr<AtomicUsize>,
    /// Held by a collector, and by the owner for anything but adding and popping blocks.
    lock: Lock<()>,
}

impl Cache {
    pub const fn new() -> Self {
        Self {
            bins: [const {
                Bin {
                    slots: AtomicPtr::new((&raw const NO_SLOTS).cast_mut()),
                    len: AtomicU32::new(0),
                    capacity: AtomicU16::new(0),
                    holes: AtomicU16::new(0),
                }
            }; CLASSES],
            slots: AtomicPtr::new(null_mut()),
            lock: Lock::new(()),
        }
    }

    #[inline(always)]
    pub fn bin(&self, class: Class) -> &Bin {
        &self.bins[class.index()]
    }

    #[inline]
    pub fn has_slots(&self) -> bool {
        !self.slots.load(Relaxed).is_null()
    }

    /// Takes slots that are fresh, or that [`close`](Self::close) gave.
    pub fn open(&self, slots: &'static [AtomicUsize; SLOTS]) {
        let first = slots.as_ptr().cast_mut();
        for (index, bin) in self.bins.iter().enumerate() {
            (bin.slots).store(first.wrapping_add(index * (SHORT + 1)), Relaxed);
        }
        self.slots.store(first, Relaxed);
    }

    /// Gives up the slots of an empty cache that no collector can find any more.
    pub fn close(&self) -> Option<&'static [AtomicUsize; SLOTS]> {
        self.give_up_room();
        for bin in &self.bins {
            bin.slots.store((&raw const NO_SLOTS).cast_mut(), Relaxed);
        }
        let first = self.slots.swap(null_mut(), Relaxed);
        // SAFETY: it is null, or the start of the slots that `open` was given.
        unsafe { first.cast::<[AtomicUsize; SLOTS]>().as_ref() }
    }

    /// With the lock held, moves a bin of an open cache to its long stack.
    fn lengthen(&self, class: Class) {
        let below = Class::all().take(class.index());
        let offset: usize = below.map(|it| usize::from(it.layout().cached) + 1).sum();
        let (bin, long) = (
            self.bin(class),
            self.slots.load(Relaxed).wrapping_add(SHORT_SLOTS + offset),
        );
        for (index, slot) in (1..).zip(bin.in_use()) {
            // SAFETY: the long stack has room for the most blocks that the bin ever holds.
            unsafe { &*long.add(index) }.store(slot.load(Relaxed), Relaxed);
        }
        bin.slots.store(long, Relaxed);
    }

    fn bytes_by(&self, count: impl Fn(&Bin) -> usize) -> usize {
        let in_bin = |class: Class| count(self.bin(class)) * class.layout().size;
        Class::all().map(in_bin).sum()
    }

    /// The bytes in its blocks.
    pub fn bytes(&self) -> usize {
        self.bytes_by(Bin::blocks)
    }

    /// Gives a bin more room if the budget has it, and says whether it did.
    #[inline]
    pub fn widen(&self, class: Class) -> bool {
        self.bin(class).capacity() < class.layout().cached.into() && self.ask_for_room(class)
    }

    #[inline(never)]
    fn ask_for_room(&self, class: Class) -> bool {
        let (bin, layout, held) = (self.bin(class), class.layout(), self.lock.lock());
        let wanted = (4 * bin.capacity()).max(SHORT).min(layout.cached.into());
        let granted = GRANTED.load(Relaxed);
        let most = match granted < BUDGET {
            true => wanted,
            false => wanted.min(BIN_FLOOR / layout.size),
        };
        let more = most.saturating_sub(bin.capacity());
        if more == 0 || !self.has_slots() {
            return false;
        }
        if bin.capacity() <= SHORT && most > SHORT {
            self.lengthen(class);
        }
        GRANTED.fetch_add(more * layout.size, Relaxed);
        bin.capacity.store(most as u16, Relaxed);
        drop(held);
        if granted > BUDGET / 4 {
            janitor::summon();
        }
        true
    }

    fn give_up_room(&self) {
        GRANTED.fetch_sub(self.bytes_by(Bin::capacity), Relaxed);
        (self.bins.iter()).for_each(|bin| bin.capacity.store(0, Relaxed));
    }

    /// In a forked child, whose only cache this is.
    pub fn forget_others(&self) {
        GRANTED.store(self.bytes_by(Bin::capacity), Relaxed);
    }

    /// Lends a bin's blocks, oldest first, and drops as many of the oldest as `visit` says.
    ///
    /// # Safety
    /// This is the calling thread's cache, and `visit` does not use it.
    #[inline]
    pub unsafe fn with_blocks(&self, class: Class, visit: impl FnOnce(&mut [usize]) -> usize) {
        let (bin, _held) = (self.bin(class), self.lock.lock());
        let slots = bin.in_use();
        // SAFETY: the lock keeps collectors from the slots, and the owner is here.
        let mut blocks =
            unsafe { std::slice::from_raw_parts_mut(slots.as_ptr() as *mut usize, slots.len()) };
        if bin.holes.load(Relaxed) > 0 {
            bin.holes.store(0, Relaxed);
            let mut kept = 0;
            for index in 0..blocks.len() {
                blocks[kept] = blocks[index];
                kept += usize::from(blocks[kept] != 0);
            }
            blocks = &mut blocks[..kept];
        }
        let dropped = visit(blocks);
        blocks.copy_within(dropped.., 0);
        bin.len.store((blocks.len() - dropped) as u32, Release);
    }

    /// Returns another thread's blocks to their slabs, and its room to the budget.
    ///
    /// # Safety
    /// The cache is not closed meanwhile.
    pub unsafe fn collect(&self, scratch: &mut [usize; SLOTS]) {
        let (_held, mut rest) = (self.lock.lock(), &mut scratch[..]);
        let taken = self.bins.each_ref().map(|bin| {
            let (slots, blocks) = (bin.in_use(), std::mem::take(&mut rest));
            let (blocks, after) = blocks.split_at_mut(slots.len());
            for (block, slot) in blocks.iter_mut().zip(slots) {
                *block = slot.swap(0, SeqCst);
            }
            rest = after;
            (slots, blocks)
        });
        let is_fenced = os::fence_all_threads();
        for (class, (slots, blocks)) in Class::all().zip(taken) {
            let bin = self.bin(class);
            let (len, mut count) = (if is_fenced { bin.in_use().len() } else { 0 }, 0);
            for (index, slot) in slots.iter().enumerate() {
                match blocks[index] {
                    0 => {}
                    // A slot that is filled again had been popped, so its old block is not free.
                    addr if index < len && slot.load(SeqCst) == 0 => {
                        blocks[count] = addr;
                        count += 1;
                    }
                    addr => _ = slot.compare_exchange(0, addr, SeqCst, SeqCst),
                }
            }
            bin.holes.fetch_add(count as u16, Relaxed);
            // SAFETY: the owner can no longer pop these blocks, which are small, allocated, unmarked
            // and of one arena.
            unsafe {
                if let Some(&first) = blocks[..count].first() {
                    Arena::of(Span::slab_at(first)).put_blocks(class, &mut blocks[..count]);
                }
            }
        }
        self.give_up_room();
    }
}

/// Whether some thread may have been denied room.
pub(super) fn is_budget_spent() -> bool {
    GRANTED.load(Relaxed) >= BUDGET
}
