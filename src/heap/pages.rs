//! An arena's free pages: best fit from lists by size, with splitting and merging.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::shard::CACHED_SPAN_MAX;
use super::span::Span;
use crate::backing::{Backing, Segment};
use crate::base::list::List;
use crate::registry::meta::Zeroed;
use crate::registry::{self, PAGE};

const LISTS: usize = 256;
/// How far down one list an ordinary search looks.
const PATIENCE: usize = 12;
/// A larger segment that costs memory was made for one block. Small tenants would keep it from
/// being released, so it takes only blocks of an eighth of its size or more.
pub(super) const SHARED_SEGMENT_MAX: usize = 32 << 20;
/// A growing block is best placed where it can become this many times as long.
const AMPLE: usize = 16;

/// The sets of free lists, of which the first is searched first. Plain spans are in it if they are
/// dirty, and so resident already. Others are in it unless their segment was made for a large
/// block: slabs and cached spans stay out of those, which they would fragment.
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

/// How hard a search tries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    /// Only pages that cost no fault.
    Resident,
    Good,
    /// Anything at all, because no new segment can be had.
    Any,
}

pub(super) struct Pages {
    sets: [FreeLists; 3],
    spare: List<Span>,
    /// The sum of the free spans' dirty ranges.
    pub dirty: usize,
    /// The least that `dirty` has been since the janitor's last round: what nobody needed.
    pub unneeded: usize,
    /// The bytes in this arena's segments.
    pub size: usize,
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
            size: 0,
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

    /// Files a span that is in no list, merged with its free neighbours.
    pub fn restore(&mut self, mut span: &'static Span) {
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
    }

    /// Adds a new segment's pages. `None` if there is no room for a record.
    pub fn adopt(&mut self, segment: &'static Segment) -> Option<&'static Span> {
        let span = self.spare.pop_front().or_else(Span::leak)?;
        span.entry.set_base(segment.entry.range().start);
        span.len.set(segment.len());
        span.segment.set(Some(segment));
        span.backing.set(segment.backing());
        span.before.set(None);
        span.after.set(None);
        // The system's memory comes zeroed, and the driver's does not.
        let zeroed = segment.backing() != Backing::Managed;
        span.set_dirty(if zeroed { 0..0 } else { span.range() });
        (segment.first_span).store(ptr::from_ref(span) as usize, Relaxed);
        self.size += segment.len();
        self.file(span);
        Some(span)
    }

    /// Takes `len` bytes at a multiple of `align`.
    pub fn take(&mut self, len: usize, align: usize, fit: Fit) -> Option<&'static Span> {
        let span = self.find(len, align, fit)?;
        self.carve(span, len, align)
    }

    /// As `take`, from the start of a much longer span, so that the block can grow where it lies.
    pub fn take_with_room(&mut self, len: usize, align: usize) -> Option<&'static Span> {
        let mut lens = [AMPLE, 4, 2]
            .into_iter()
            .map(|times| len.saturating_mul(times));
        let span = lens.find_map(|room| self.find(room, align, Fit::Resident))?;
        self.carve(span, len, align)
    }

    /// Whether a block that is growing by leaps to `len` should move to ample room now, while it is
    /// short, rather than be copied once it has filled the room that it has.
    pub fn has_better_room(&mut self, span: &Span, len: usize) -> bool {
        let (old, ample) = (span.len.get(), len.saturating_mul(AMPLE));
        let free_after = span.after.get().filter(|after| after.is_free());
        len >= old + old / 2
            && old + free_after.map_or(0, |after| after.len.get()) < ample
            && self.find(ample, PAGE, Fit::Resident).is_some()
    }

    fn find(&mut self, len: usize, align: usize, fit: Fit) -> Option<&'static Span> {
        let mut sets = [FIRST, SECOND].into_iter();
        sets.find_map(|set| self.find_in(set, len, align, fit))
    }

    fn find_in(&mut self, set: usize, len: usize, align: usize, fit: Fit) -> Option<&'static Span> {
        let patience = if fit == Fit::Any {
            usize::MAX
        } else {
            PATIENCE
        };
        let mut from = list_for(len);
        while let Some(index) = self.sets[set].next_filled(from) {
            for span in self.sets[set].lists[index].iter().take(patience) {
                if span.is_demoted() {
                    self.unfile(span);
                    self.file(span);
                } else if span.base().next_multiple_of(align).saturating_add(len)
                    <= span.range().end
                    && self.suits(span, len, fit)
                {
                    return Some(span);
                }
            }
            from = index + 1;
        }
        None
    }

    fn suits(&self, span: &Span, len: usize, fit: Fit) -> bool {
        match (fit, span.backing.get()) {
            (Fit::Any, _) | (Fit::Good, Backing::Plain) => true,
            (_, Backing::Plain) => span.dirty().start == span.base() && span.dirty().len() >= len,
            _ => {
                let size = span.segment.get().map_or(0, Segment::len);
                usize::from(span.filed.get()) == FIRST + 1
                    || len > CACHED_SPAN_MAX && (size <= SHARED_SEGMENT_MAX || len >= size / 8)
            }
        }
    }

    pub fn is_reserve(&self, span: &Span) -> bool {
        (self.reserve.zip(span.segment.get())).is_some_and(|(a, b)| ptr::eq(a, b))
    }

    /// Takes `len` bytes at a multiple of `align` out of a free span that has them.
    pub fn carve(
        &mut self,
        mut span: &'static Span,
        len: usize,
        align: usize,
    ) -> Option<&'static Span> {
        self.unfile(span);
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
        account(span, span.len.get(), 0);
        Some(span)
    }

    /// Takes back a span that has been used.
    pub fn give(&mut self, span: &'static Span) {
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
            let fits = |after: &&Span| after.is_free() && after.len.get() >= more;
            let added = self.carve(span.after.get().filter(fits)?, more, PAGE)?;
            self.merge(span, added);
            old.end
        };
        let from = (changed / registry::CHUNK * registry::CHUNK).max(old.start);
        registry::enter_span(from..span.range().end, &span.entry);
        span.open_large();
        Some(())
    }

    /// Takes out up to `most` dirty bytes to be purged, from the top of the largest dirty span,
    /// which is what best fit would use last.
    pub fn take_dirty(&mut self, most: usize) -> Option<&'static Span> {
        let mut lists = self.sets[FIRST].lists.iter().rev();
        let span = lists.find_map(List::last)?;
        self.unfile(span);
        let dirty = span.dirty();
        // On a chunk, so that the cut breaks no huge page.
        let cut = dirty.end.saturating_sub(most) / registry::CHUNK * registry::CHUNK;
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
        self.size -= span.len.get();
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
    if let Some(after) = after {
        after.before.set(Some(span));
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
