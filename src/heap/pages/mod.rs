//! An arena's free pages: best fit from lists by size, with splitting and merging.

mod search;
mod top;

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::allowance::Allowance;
use super::shard::CACHED_SPAN_MAX;
use super::span::Span;
use crate::backing::{Backing, Segment};
use crate::base::list::List;
use crate::registry::meta::Zeroed;
use crate::registry::{self, CHUNK, PAGE};

pub(super) use search::Fit;
use search::SHARED_SEGMENT_MAX;

const LISTS: usize = 256;

/// The sets of free lists, of which the first is searched first. Plain spans are in it if they are
/// dirty, and so resident already. Others are in it unless their segment's first block was large.
/// The two sorts keep apart: small ones would fragment a segment, and large ones would crowd them out.
const FIRST: usize = 0;
const SECOND: usize = 1;
/// In segments that have turned plain. They are never used, and wait for the segment to empty.
const DEMOTED: usize = 2;

/// Eight lists to each doubling.
fn list_for(len: usize) -> usize {
    let pages = len / PAGE;
    let shift = (pages | 8).ilog2() as usize - 3;
    (8 * shift + (pages >> shift)).min(LISTS - 1)
}

struct FreeLists {
    lists: [List<Span>; LISTS],
    /// Bit `i` says that `lists[i]` is not empty.
    filled: [u64; LISTS / 64],
}

impl FreeLists {
    fn next_filled(&self, from: usize) -> Option<usize> {
        (from / 64..LISTS / 64).find_map(|word| {
            let bits = self.filled[word] & u64::MAX << from.saturating_sub(word * 64);
            (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
        })
    }
}

pub(super) struct Pages {
    sets: [FreeLists; 3],
    spare: List<Span>,
    /// The sum of the free spans' dirty ranges.
    pub dirty: usize,
    /// The least that `dirty` has been since the janitor's last round: what nobody needed.
    pub unneeded: usize,
    pub allowance: Allowance,
    /// The plain segment that grows when the free pages have no room.
    pub growing: Option<&'static Segment>,
    /// The segment that holds `CUHEAP_RESERVE`.
    pub reserve: Option<&'static Segment>,
}

impl Pages {
    pub const fn new() -> Self {
        Self {
            sets: [const {
                FreeLists {
                    lists: [const { List::new() }; LISTS],
                    filled: [0; LISTS / 64],
                }
            }; 3],
            spare: List::new(),
            dirty: 0,
            unneeded: 0,
            allowance: Allowance::new(),
            growing: None,
            reserve: None,
        }
    }

    fn file(&mut self, span: &'static Span) {
        let second = match span.backing.get() {
            Backing::Plain => span.dirty().is_empty(),
            _ => span
                .segment
                .get()
                .is_some_and(|segment| segment.for_large.load(Relaxed)),
        };
        let set = if span.is_demoted() {
            DEMOTED
        } else {
            usize::from(second)
        };
        let index = list_for(span.len.get());
        self.sets[set].lists[index].push_front(span);
        self.sets[set].filled[index / 64] |= 1 << (index % 64);
        span.filed.set(set as u8 + 1);
        span.idle.set(0);
        self.dirty += span.dirty().len();
    }

    fn unfile(&mut self, span: &Span) {
        let set = &mut self.sets[usize::from(span.filed.take()) - 1];
        let index = list_for(span.len.get());
        set.lists[index].remove(span);
        if set.lists[index].first().is_none() {
            set.filled[index / 64] &= !(1 << (index % 64));
        }
        self.dirty -= span.dirty().len();
    }

    /// Cuts a span that is in no list at `addr`, and gives the upper part. The lower part keeps
    /// the record, as in a merge, so a segment's first record never changes.
    fn split(&mut self, span: &'static Span, addr: usize) -> Option<&'static Span> {
        let upper = self.spare.pop_front().or_else(Span::leak)?;
        let (range, dirty) = (span.range(), span.dirty());
        upper.entry.set_base(addr);
        upper.len.set(range.end - addr);
        upper.segment.set(span.segment.get());
        upper.backing.set(span.backing.get());
        span.len.set(addr - range.start);
        upper.set_dirty(dirty.clone());
        span.set_dirty(dirty);
        join(upper, span.after.get());
        join(span, Some(upper));
        Some(upper)
    }

    /// Makes a span that is in no list take in the next, which is in none either.
    fn merge(&mut self, span: &'static Span, upper: &'static Span) {
        span.len.update(|len| len + upper.len.get());
        span.set_dirty(match (span.dirty(), upper.dirty()) {
            (only, none) | (none, only) if none.is_empty() => only,
            (low, high) => low.start..high.end,
        });
        join(span, upper.after.get());
        self.spare.push_front(upper);
    }

    /// Files a span that is in no list, merged with its free neighbours, and gives the whole.
    pub fn restore(&mut self, mut span: &'static Span) -> &'static Span {
        if let Some(after) = span.after.get().filter(|after| after.is_free()) {
            self.unfile(after);
            self.merge(span, after);
        }
        if let Some(before) = span.before.get().filter(|before| before.is_free()) {
            self.unfile(before);
            self.merge(before, span);
            span = before;
        }
        self.file(span);
        span
    }

    /// Adds a new segment's pages. `None` if there is no room for a record.
    pub fn adopt(&mut self, segment: &'static Segment) -> Option<&'static Span> {
        let span = self.spare.pop_front().or_else(Span::leak)?;
        span.describe(segment, segment.entry.range());
        span.before.set(None);
        join(span, None);
        segment.for_large.store(false, Relaxed);
        (segment.first_span).store(ptr::from_ref(span) as usize, Relaxed);
        self.file(span);
        Some(span)
    }

    pub fn is_reserve(&self, span: &Span) -> bool {
        self.reserve.is_some_and(|segment| span.is_in(segment))
    }

    /// Takes `len` bytes at a multiple of `align` out of a free span that has them.
    pub fn carve(
        &mut self,
        span: &'static Span,
        len: usize,
        align: usize,
    ) -> Option<&'static Span> {
        self.carve_for(span, len, align, len)
    }

    /// As [`carve`](Self::carve), for a block that may grow to `room`. That decides what an empty
    /// segment is kept for.
    fn carve_for(
        &mut self,
        mut span: &'static Span,
        len: usize,
        align: usize,
        room: usize,
    ) -> Option<&'static Span> {
        self.unfile(span);
        if let Some(segment) = span.segment.get().filter(|_| span.is_whole_segment()) {
            let is_large = room > CACHED_SPAN_MAX || span.len.get() > SHARED_SEGMENT_MAX;
            (segment.for_large).store(is_large && !self.is_reserve(span), Relaxed);
        }
        let start = span.base().next_multiple_of(align);
        if start > span.base() {
            let upper = self.split(span, start);
            self.file(span);
            span = upper?;
        }
        if len < span.len.get() {
            let Some(rest) = self.split(span, start + len) else {
                self.restore(span);
                return None;
            };
            self.file(rest);
        }
        self.unneeded = self.unneeded.min(self.dirty);
        (self.allowance).on_take(span.len.get(), span.len.get() - span.dirty().len());
        account(span, span.len.get(), 0);
        Some(span)
    }

    /// Takes back a span that has been used.
    pub fn give(&mut self, span: &'static Span) {
        self.allowance.on_give(span.len.get());
        account(span, 0, span.len.get());
        span.set_dirty(span.range());
        self.restore(span);
    }

    /// Changes a large block's length where it lies, if its neighbour allows.
    pub fn resize(&mut self, span: &'static Span, len: usize) -> Option<()> {
        let old = span.range();
        let changed = if len < old.len() {
            let tail = self.split(span, old.start + len)?;
            self.give(tail);
            span.range().end - PAGE
        } else {
            let more = len - old.len();
            let free_after = span.after.get().filter(|after| after.is_free());
            let room = match free_after {
                Some(after) if after.len.get() >= more => after,
                _ if free_after.unwrap_or(span).after.get().is_some() => return None,
                _ => self.extend(span.segment.get()?, more)?,
            };
            let added = self.carve(room, more, PAGE)?;
            span.set_dirty(old.clone());
            self.merge(span, added);
            old.end
        };
        let from = (changed / CHUNK * CHUNK).max(old.start);
        registry::enter_span(from..span.range().end, &span.entry);
        span.open_large();
        Some(())
    }

    /// Takes out up to `most` dirty bytes to be purged, from the top of the largest dirty span,
    /// which is what best fit would use last.
    pub fn take_dirty(&mut self, backing: Backing, most: usize) -> Option<&'static Span> {
        let sets = match backing {
            Backing::Plain => &self.sets[FIRST..=FIRST],
            Backing::TwinHeap | Backing::TwinOnUse => &self.sets[..],
            _ => return None,
        };
        let lists = sets.iter().rev().flat_map(|set| set.lists.iter().rev());
        let span = lists.flat_map(List::iter_from_back).find(|span| {
            let is_kept = self.is_reserve(span) && !span.is_demoted();
            !span.dirty().is_empty()
                && !is_kept
                && span.segment.get().is_some_and(Segment::is_pageable)
        })?;
        self.unfile(span);
        let dirty = span.dirty();
        // On a chunk, so that the cut breaks no huge page.
        let cut = dirty.end.saturating_sub(most) / CHUNK * CHUNK;
        if cut > dirty.start
            && let Some(upper) = self.split(span, cut)
        {
            self.file(span);
            return Some(upper);
        }
        Some(span)
    }

    /// Takes out the wholly free segments that `chosen` picks.
    pub fn take_vacant(&mut self, chosen: impl Fn(&Self, &Span) -> bool) -> List<Span> {
        let mut vacant = List::new();
        for set in [FIRST, SECOND, DEMOTED] {
            for index in 0..LISTS {
                for span in self.sets[set].lists[index].iter() {
                    if span.is_whole_segment() && chosen(self, span) {
                        self.unfile(span);
                        self.growing.take_if(|segment| span.is_in(segment));
                        vacant.push_back(span);
                    }
                }
            }
        }
        self.unneeded = self.unneeded.min(self.dirty);
        vacant
    }

    /// Forgets a span from `take_vacant` whose segment has been released.
    pub fn forget(&mut self, span: &'static Span) {
        if self.is_reserve(span) {
            self.reserve = None;
        }
        self.spare.push_front(span);
    }

    /// Every free span, with whether it is in the list where it belongs.
    pub fn filed(&self) -> impl Iterator<Item = (&'static Span, bool)> {
        self.sets.iter().enumerate().flat_map(|(number, set)| {
            set.lists.iter().enumerate().flat_map(move |(index, list)| {
                list.iter().map(move |span| {
                    let found = set.next_filled(list_for(span.len.get())) == Some(index);
                    (span, found && usize::from(span.filed.get()) == number + 1)
                })
            })
        })
    }
}

fn join(span: &'static Span, after: Option<&'static Span>) {
    span.after.set(after);
    match (after, span.segment.get()) {
        (Some(after), _) => after.before.set(Some(span)),
        (None, Some(segment)) => (segment.last_span).store(ptr::from_ref(span) as usize, Relaxed),
        (None, None) => {}
    }
}

fn account(span: &Span, taken: usize, given: usize) {
    let in_use = &span.backing.get().kind().counters().in_use;
    if taken > 0 {
        in_use.add(taken);
    } else {
        in_use.sub(given);
    }
    if let Some(segment) = span.segment.get() {
        // Only the page lock's holder writes it.
        (segment.used).store(segment.used.load(Relaxed) + taken - given, Relaxed);
    }
}
