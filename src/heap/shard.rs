//! One thread's part of an arena: its slabs, and the spans that it freed last.
//!
//! A shard has a lock, so any thread can free to it or empty it at once, whether its own thread is
//! busy, asleep or gone. The lock is taken once for a batch of blocks, and is nearly always free.

use super::class::{CLASSES, Class};
use super::span::Span;
use crate::base::list::List;
use crate::registry::PAGE;

/// The longest span that a shard keeps.
pub(super) const CACHED_SPAN_MAX: usize = 64 * PAGE;
/// The bytes of spans that any shard may keep.
const BUDGET: usize = 4 << 20;
/// How much more it may keep once it has had to fetch slabs that it had given up.
const EXTRA_MAX: usize = 28 << 20;
/// The most bytes of slabs that are fetched at once.
const FETCH_MAX: usize = 32 * PAGE;

pub(super) struct Shard {
    /// By class, the slabs that have a free block. Blocks come from the front, and a slab joins at
    /// the back, so that it has time to gather more.
    pub slabs: [List<Span>; CLASSES],
    /// By number of pages less one, newest first.
    pub spans: [List<Span>; CACHED_SPAN_MAX / PAGE],
    /// Bit `i` says that `spans[i]` is not empty.
    lengths: u64,
    /// The bytes in `spans`.
    pub cached: usize,
    /// What it may keep beyond `BUDGET`.
    extra: usize,
    /// Bytes given up for being over budget, and not fetched again.
    evicted: usize,
    /// Bytes of slabs fetched since it was last drained.
    fetched: usize,
    /// Bit `i` says that a slab of class `i` has been filled.
    filled: u64,
    /// Bit `i` says that a thread of another shard has freed blocks of class `i` to this one.
    traded: u64,
    /// Bytes handed out less bytes freed, wrapping: a large block is freed to the freer's shard.
    pub live: usize,
}

impl Shard {
    pub const fn new() -> Self {
        Self {
            slabs: [const { List::new() }; CLASSES],
            spans: [const { List::new() }; CACHED_SPAN_MAX / PAGE],
            lengths: 0,
            cached: 0,
            extra: 0,
            evicted: 0,
            fetched: 0,
            filled: 0,
            traded: 0,
            live: 0,
        }
    }

    /// Takes blocks until `out` is full or the slabs are, and gives their number.
    #[inline]
    pub fn take_blocks(&mut self, class: Class, out: &mut [usize]) -> usize {
        let (slabs, mut taken) = (&mut self.slabs[class.index()], 0);
        while taken < out.len()
            && let Some(slab) = slabs.first()
        {
            taken += slab.take_blocks(&mut out[taken..]);
            if slab.free.get() == 0 {
                slabs.remove(slab);
                self.filled |= 1 << class.index();
            }
        }
        self.live = self.live.wrapping_add(taken * class.layout().size);
        taken
    }

    /// Frees the leading `blocks` that are in `slab`, one of this shard's, and gives their number.
    #[inline]
    pub fn put_blocks(&mut self, class: Class, slab: &'static Span, blocks: &[usize]) -> usize {
        let (layout, slabs) = (class.layout(), &mut self.slabs[class.index()]);
        if slab.free.get() == 0 {
            slabs.push_back(slab);
        }
        let count = slab.put_blocks(blocks);
        self.live = self.live.wrapping_sub(count * layout.size);
        // The last slab of a class stays, so that one block coming and going costs no slab.
        if slab.free.get() == layout.blocks && slabs.iter().nth(1).is_some() {
            slabs.remove(slab);
            self.keep(slab);
        }
        count
    }

    /// How many slabs of `len` bytes to fetch from the page heap, whose lock all threads share. It
    /// grows with use, and so does the budget of a thread that builds and drops the same again.
    pub fn plan_fetch(&mut self, len: usize) -> usize {
        let count = ((self.fetched / 16).min(FETCH_MAX) / len).max(1);
        let again = self.evicted.min(count * len);
        self.fetched = self.fetched.saturating_add(count * len);
        self.evicted -= again;
        self.extra = (self.extra + again).min(EXTRA_MAX);
        count
    }

    pub fn has_filled(&self, class: Class) -> bool {
        self.filled >> class.index() & 1 != 0
    }

    #[inline]
    pub fn note_traded(&mut self, class: Class) {
        self.traded |= 1 << class.index();
    }

    pub fn has_traded(&self, class: Class) -> bool {
        self.traded >> class.index() & 1 != 0
    }

    /// As [`take_blocks`](Self::take_blocks), for another shard, if this one has plenty. Blocks that only
    /// its own threads use stay with them, so that those share no cache line with others.
    pub fn take_surplus(&mut self, class: Class, out: &mut [usize]) -> usize {
        let slabs = self.slabs[class.index()].iter().take(out.len());
        let free: usize = slabs.map(|slab| usize::from(slab.free.get())).sum();
        match self.has_traded(class) && free >= 2 * out.len() {
            true => self.take_blocks(class, out),
            false => 0,
        }
    }

    pub fn has_extra(&self) -> bool {
        self.extra > 0
    }

    /// Goes back to the ordinary budget, and takes out what is over it.
    pub fn give_up_extra(&mut self) -> List<Span> {
        (self.extra, self.evicted) = (0, 0);
        self.shrink_to(BUDGET)
    }

    /// Caches a span of at most `CACHED_SPAN_MAX` bytes.
    #[inline]
    pub fn keep(&mut self, span: &'static Span) {
        let index = (span.len.get() / PAGE - 1) % self.spans.len();
        span.entry.close();
        self.spans[index].push_front(span);
        self.lengths |= 1 << index;
        self.cached += span.len.get();
    }

    /// A cached span of `len` bytes, or up to `slack` more.
    #[inline]
    pub fn reuse(&mut self, len: usize, slack: usize, align: usize) -> Option<&'static Span> {
        let least = len / PAGE - 1;
        let longer = self.lengths.checked_shr(least as u32)?.trailing_zeros() as usize;
        let span = self.spans.get(least + longer)?.first()?;
        if longer * PAGE > slack || span.base() & (align - 1) != 0 || span.is_demoted() {
            return None;
        }
        self.remove(least + longer, span);
        span.set_dirty(span.range());
        Some(span)
    }

    #[inline]
    fn remove(&mut self, index: usize, span: &Span) {
        self.spans[index].remove(span);
        if self.spans[index].first().is_none() {
            self.lengths &= !(1 << index);
        }
        self.cached -= span.len.get();
    }

    /// Once the cache is over its budget, takes out a batch of its oldest spans for the page heap.
    #[inline]
    pub fn overflow(&mut self) -> Option<List<Span>> {
        (self.cached > BUDGET + self.extra).then(|| {
            self.evicted = (self.evicted + BUDGET / 2).min(EXTRA_MAX);
            self.shrink_to(self.extra + BUDGET / 2)
        })
    }

    pub fn shrink_to(&mut self, bytes: usize) -> List<Span> {
        let (mut evicted, mut round) = (List::new(), 0);
        while self.cached > bytes {
            if round == 0 {
                round = self.lengths;
            }
            let index = round.ilog2() as usize;
            round ^= 1 << index;
            if let Some(oldest) = self.spans[index].last() {
                self.remove(index, oldest);
                evicted.push_back(oldest);
            }
        }
        evicted
    }

    /// Takes out every span that holds no block.
    pub fn drain(&mut self) -> List<Span> {
        for class in Class::all() {
            // Only a slab that was once alone can be empty, and it is still at the front.
            let slabs = &mut self.slabs[class.index()];
            if let Some(slab) = slabs.first()
                && slab.free.get() == class.layout().blocks
            {
                slabs.remove(slab);
                self.keep(slab);
            }
        }
        (self.extra, self.evicted, self.fetched) = (0, 0, 0);
        self.shrink_to(0)
    }
}
