//! Marks on live blocks: that one is watched, has advice, or took a watched block's place.
//!
//! A mark is a word beside the block's span, with three flags and a ticket; a free makes it 0.
//! Words are never unmapped and no ticket is drawn twice, so a watch needs no destructor.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::caution;
use super::span::Span;
use crate::base::list::{Links, List, ListItem};
use crate::base::sync::Lock;
use crate::registry::{self, meta::Zeroed};

/// The ticket is the block's own.
const WATCHED: usize = 1;
const ADVISED: usize = 2;
/// The ticket is that of the watched block that `realloc` made into this one. Never with `WATCHED`.
const MOVED: usize = 4;
const FLAGS: usize = WATCHED | ADVISED | MOVED;

/// Names one watched block, even after it has gone. Its flag bits are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket(usize);

/// Tells whether a block has been freed since [`watch`] was called.
#[derive(Clone, Debug)]
pub(crate) struct Watch {
    word: &'static AtomicUsize,
    pub ticket: Ticket,
}

impl Watch {
    /// False for good once the block is freed, or is moved or shrunk by `realloc`.
    #[inline]
    pub fn is_live(&self) -> bool {
        self.word.load(Acquire) & !ADVISED == self.ticket.0 | WATCHED
    }
}

/// Watches the live block that holds `addr`; `None` for memory whose freeing we cannot see.
pub(crate) fn watch(addr: usize) -> Option<Watch> {
    static TICKETS: AtomicUsize = AtomicUsize::new(0);
    let word = mark(addr, |word| match word & WATCHED {
        0 => TICKETS.fetch_add(FLAGS + 1, Relaxed) | word & ADVISED | WATCHED,
        _ => word,
    })?;
    let ticket = Ticket(word.load(Relaxed) & !FLAGS);
    Some(Watch { word, ticket })
}

/// Notes that the live block that holds `addr` has advice, if it is one of ours.
pub(super) fn mark_advised(addr: usize) {
    mark(addr, |word| word | ADVISED);
}

/// Notes that `realloc` is moving the live block at `old` to the one at `new`.
#[inline(never)]
pub(super) fn note_move(old: usize, new: usize) {
    descend(Span::at(old).map_or(0, |span| mark_of(span, old)), new);
}

/// Hands the ticket in the mark `before`, if it has one, to the live block at `addr`.
fn descend(before: usize, addr: usize) {
    if before & (WATCHED | MOVED) != 0 {
        mark(addr, |word| before & !FLAGS | word & ADVISED | MOVED);
    }
}

/// The watched block that `realloc` moved or shrank into the live one that holds `addr`. It says so
/// once.
pub(crate) fn take_moved(addr: usize) -> Option<Ticket> {
    let span = live_span(addr)?;
    let take = |word| (word & MOVED != 0).then_some(word & ADVISED);
    let before = word_of(span, addr)?
        .fetch_update(Relaxed, Relaxed, take)
        .ok()?;
    if let Some(class) = span.class.get().filter(|_| before & FLAGS == MOVED) {
        caution::note_unmarked(class);
    }
    Some(Ticket(before & !FLAGS))
}

fn live_span(addr: usize) -> Option<&'static Span> {
    registry::segment_at(addr)?;
    Span::at(addr).filter(|span| span.entry.block_at(addr).is_some())
}

/// The block that holds `addr`, if it is one of ours.
pub(super) fn live_block(addr: usize) -> Option<Range<usize>> {
    live_span(addr)?.entry.block_at(addr)
}

/// `change` must leave a flag set.
fn mark(addr: usize, change: impl Fn(usize) -> usize) -> Option<&'static AtomicUsize> {
    let span = live_span(addr)?;
    if let Some(class) = span.class.get() {
        provide_table(span, class.layout().blocks.into())?;
    }
    let word = word_of(span, addr)?;
    let before = word
        .fetch_update(Relaxed, Relaxed, |word| Some(change(word)))
        .ok()?;
    if let Some(class) = span.class.get().filter(|_| before & FLAGS == 0) {
        caution::note_marked(class);
    }
    Some(word)
}

/// A table's first word is the number of those that follow.
#[inline]
fn table_at(address: usize) -> &'static [AtomicUsize] {
    let first = address as *const AtomicUsize;
    // SAFETY: the address comes from `provide_table`, and tables are never unmapped.
    unsafe {
        match first.as_ref() {
            Some(len) => std::slice::from_raw_parts(first.add(1), len.load(Relaxed)),
            None => &[],
        }
    }
}

/// A table that is too short was left by an earlier slab, and has no flag set.
fn provide_table(span: &Span, blocks: usize) -> Option<()> {
    let old = span.marks.load(Acquire);
    if table_at(old).len() < blocks {
        let len = blocks.next_power_of_two();
        let table = AtomicUsize::leak_many(1 + len)?;
        table[0].store(len, Relaxed);
        // If this fails, another thread has just provided one for the same slab.
        let _ = (span.marks).compare_exchange(old, table.as_ptr() as usize, AcqRel, Acquire);
    }
    Some(())
}

#[inline]
fn word_of(span: &'static Span, addr: usize) -> Option<&'static AtomicUsize> {
    match span.class.get() {
        None => Some(&span.mark),
        Some(_) => table_at(span.marks.load(Acquire)).get(span.entry.index_of(addr)),
    }
}

#[inline]
fn mark_of(span: &'static Span, addr: usize) -> usize {
    word_of(span, addr).map_or(0, |word| word.load(Relaxed))
}

#[inline]
pub(super) fn is_marked(span: &'static Span, addr: usize) -> bool {
    mark_of(span, addr) != 0
}

pub(super) fn is_advised(span: &'static Span, addr: usize) -> bool {
    mark_of(span, addr) & ADVISED != 0
}

/// Ends a marked block's watches. Only the block's owner calls it, so nobody is marking it.
fn clear(span: &'static Span, addr: usize) {
    if let Some(word) = word_of(span, addr) {
        word.store(0, Release);
    }
    if let Some(class) = span.class.get() {
        caution::note_unmarked(class);
    }
}

/// Notes that a marked block has been shrunk where it lies.
#[cold]
pub(super) fn on_shrink(span: &'static Span, addr: usize) {
    let before = mark_of(span, addr);
    clear(span, addr);
    descend(before, addr);
}

/// Notes that a marked block is being freed, and says whether it may be reused at once.
#[cold]
pub(super) fn on_free(span: &'static Span, addr: usize) -> bool {
    let advised = is_advised(span, addr);
    clear(span, addr);
    if advised {
        hold(addr);
    }
    !advised
}

/// A freed block that still has advice.
struct AdvisedBlock {
    addr: Cell<usize>,
    links: Links<Self>,
}

// SAFETY: `FREED` guards the cells.
unsafe impl Sync for AdvisedBlock {}
// SAFETY: it holds only an integer and optional references.
unsafe impl Zeroed for AdvisedBlock {}

impl ListItem for AdvisedBlock {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

pub(super) struct Freed {
    waiting: List<AdvisedBlock>,
    spare: List<AdvisedBlock>,
}

pub(super) static FREED: Lock<Freed> = Lock::new(Freed {
    waiting: List::new(),
    spare: List::new(),
});

/// Keeps a freed block out of use until its advice is cleared, which `dealloc` may not do.
fn hold(addr: usize) {
    let mut freed = FREED.lock();
    if let Some(held) = freed.spare.pop_front().or_else(AdvisedBlock::leak) {
        held.addr.set(addr);
        freed.waiting.push_back(held);
    }
}

/// A block that [`on_free`] has held back. The caller clears its advice and frees it.
pub(super) fn take_held() -> Option<usize> {
    let mut freed = FREED.lock();
    let held = freed.waiting.pop_front()?;
    freed.spare.push_front(held);
    Some(held.addr.get())
}

#[cfg(test)]
mod tests {
    use std::alloc::{GlobalAlloc, Layout};

    use super::*;
    use crate::heap::Allocation;
    use crate::{Heap, Kind};

    fn bytes(size: usize) -> Layout {
        Layout::from_size_align(size, 1).unwrap()
    }

    #[test]
    fn a_watch_ends_with_its_block_even_if_the_address_is_reused() {
        let heap = Heap::new();
        for size in [20, 5000, 300_000, 9 << 20] {
            // SAFETY: each block is resized and freed with its own layout.
            unsafe {
                let [block, neighbour] = [(); 2].map(|()| heap.alloc(bytes(size)));
                let watches = [0, size - 1].map(|offset| watch(block as usize + offset).unwrap());
                heap.dealloc(neighbour, bytes(size));
                assert!(watches.iter().all(Watch::is_live));
                heap.dealloc(block, bytes(size));

                let next = heap.alloc(bytes(size));
                let before_shrinking = watch(next as usize).unwrap();
                assert!(before_shrinking.is_live() && !watches.iter().any(Watch::is_live));
                let next = heap.realloc(next, bytes(size), size - 1);
                assert!(!before_shrinking.is_live());
                assert_eq!(take_moved(next as usize), Some(before_shrinking.ticket));

                let before_growing = watch(next as usize).unwrap();
                let grown = heap.realloc(next, bytes(size - 1), 3 * size);
                assert_eq!(before_growing.is_live(), grown == next);
                let origin = (grown != next).then_some(before_growing.ticket);
                assert_eq!(take_moved(grown as usize + size), origin);
                assert_eq!(take_moved(grown as usize), None);
                heap.dealloc(grown, bytes(3 * size));
                assert!(!before_growing.is_live());
            }
        }
    }

    #[test]
    fn many_watches_end_one_by_one() {
        let new = |index: usize| Allocation::new(Kind::Plain, bytes(index % 900), false).unwrap();
        let mut blocks: Vec<_> = (0..100_000).map(|index| Some(new(index))).collect();
        let start = |block: &Allocation| watch(block.ptr().addr().get()).unwrap();
        let watches: Vec<_> = blocks.iter().flatten().map(start).collect();
        blocks.iter_mut().step_by(3).for_each(|block| *block = None);
        let is_live = watches.iter().map(Watch::is_live);
        assert!(is_live.eq(blocks.iter().map(Option::is_some)));
    }

    #[test]
    fn other_memory_cannot_be_watched() {
        assert!(watch(std::ptr::from_ref(&*Box::new(1u8)).addr()).is_none());
    }
}
