//! All the memory of one backing: allocating, freeing and resizing its blocks.

mod growth;
mod slabs;

use std::alloc::Layout;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use super::class::Class;
use super::pages::{Fit, Pages};
use super::shard::{CACHED_SPAN_MAX, Shard};
use super::span::Span;
use super::{density, marks};
use crate::backing::{Backing, Segment, janitor};
use crate::base::Kind;
use crate::base::list::List;
use crate::base::sync::Lock;
use crate::driver::Refusal;
use crate::registry::{self, CHUNK, PAGE};

/// Threads beyond this many share shards.
pub(super) const SHARDS: usize = 128;
/// What all shards together may keep while the heap grows.
const HOARDED_MAX: usize = 4 << 20;

/// No shard from this number on has ever been used. It grows under the lock on the list of threads.
pub(super) static SHARDS_USED: AtomicUsize = AtomicUsize::new(1);

/// By shard, the threads that use it. It changes under the same lock.
pub(super) static SHARD_USERS: [AtomicUsize; SHARDS] = [const { AtomicUsize::new(0) }; SHARDS];

struct ArenaState {
    pages: CachePadded<Lock<Pages>>,
    shards: [CachePadded<Lock<Shard>>; SHARDS],
    /// The bytes that resident memory has had no room for.
    missed: AtomicUsize,
}

static ARENAS: [ArenaState; Backing::ALL.len()] = [const {
    ArenaState {
        pages: CachePadded::new(Lock::new(Pages::new())),
        shards: [const { CachePadded::new(Lock::new(Shard::new())) }; SHARDS],
        missed: AtomicUsize::new(0),
    }
}; Backing::ALL.len()];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Arena(pub Backing);

/// What is wanted of a new block besides its layout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    Uninitialised,
    Zeroed,
    /// It replaces a smaller block, so a new segment should leave it room to grow again.
    Growing,
}

impl Arena {
    pub const PLAIN: Self = Self(Backing::Plain);

    pub fn all() -> [Self; Backing::ALL.len()] {
        Backing::ALL.map(Self)
    }

    /// The arenas that share the limit of `kind`.
    pub fn of_kind(kind: Kind) -> impl Iterator<Item = Self> {
        (Self::all().into_iter()).filter(move |arena| arena.0.kind() == kind)
    }

    #[inline]
    pub fn of(span: &Span) -> Self {
        Self(span.backing.get())
    }

    #[inline]
    pub fn pages(self) -> &'static Lock<Pages> {
        &ARENAS[self.0 as usize].pages
    }

    #[inline]
    pub fn shard(self, number: u8) -> &'static Lock<Shard> {
        &ARENAS[self.0 as usize].shards[usize::from(number) % SHARDS]
    }

    pub fn shards(self) -> impl Iterator<Item = &'static Lock<Shard>> {
        (0..SHARDS_USED.load(Relaxed)).map(move |number| self.shard(number as u8))
    }

    /// Allocates a block whose size is not 0, past any thread's cache.
    #[inline]
    pub fn allocate(self, layout: Layout, intent: Intent, shard: u8) -> Result<usize, Refusal> {
        let Some(class) = Class::of(layout) else {
            return self.allocate_large(layout, intent, shard);
        };
        let mut block = [0];
        self.take_blocks(class, shard, &mut block)?;
        if intent == Intent::Zeroed {
            // SAFETY: the block is new, and at least this long.
            unsafe { (block[0] as *mut u8).write_bytes(0, layout.size()) };
        }
        Ok(block[0])
    }

    /// The shards whose threads have ended.
    fn orphans(self) -> impl Iterator<Item = &'static Lock<Shard>> {
        let shards = self.shards().zip(&SHARD_USERS);
        shards.filter_map(|(shard, users)| (users.load(Relaxed) == 0).then_some(shard))
    }

    /// Before the heap grows by `len`, takes back what the calling thread and ended ones hoard, and
    /// for each chunk of growth what all others do.
    fn gather_idle(self, shard: u8, len: usize) {
        let spans = self.shard(shard).lock().give_up_extra();
        self.give(spans);
        let missed = ARENAS[self.0 as usize].missed.fetch_add(len, Relaxed);
        if missed % CHUNK + len >= CHUNK {
            for shard in self.shards() {
                let spans = shard
                    .lock()
                    .shrink_to(HOARDED_MAX / SHARDS_USED.load(Relaxed));
                self.give(spans);
            }
        }
        for orphan in self.orphans() {
            let spans = orphan.lock().shrink_to(0);
            self.give(spans);
        }
    }

    /// Up to `count` free spans, entered in the page map.
    fn take_spans(self, len: usize, align: usize, fit: Fit, count: usize) -> List<Span> {
        let (mut pages, mut spans) = (self.pages().lock(), List::new());
        for span in (0..count).map_while(|_| pages.take(len, align, fit)) {
            spans.push_back(span);
        }
        drop(pages);
        for span in spans.iter() {
            registry::enter_span(span.range(), &span.entry);
        }
        spans
    }

    pub fn allocate_large(
        self,
        layout: Layout,
        intent: Intent,
        shard: u8,
    ) -> Result<usize, Refusal> {
        let len = layout.size().next_multiple_of(PAGE);
        // The driver migrates managed memory in chunks.
        let natural = if self.0 == Backing::Managed && len >= CHUNK {
            CHUNK
        } else {
            PAGE
        };
        let align = layout.align().max(natural);
        let reused = (len <= CACHED_SPAN_MAX).then(|| {
            let mut shard = self.shard(shard).lock();
            let span = shard.reuse(len, len / 4, align)?;
            shard.live = shard.live.wrapping_add(span.len.get());
            Some(span)
        });
        let span = match reused.flatten() {
            Some(span) => span,
            None => {
                janitor::stand_in();
                let span = self.take_large(len, align, intent, shard)?;
                if intent != Intent::Zeroed {
                    density::on_new_block(span, intent == Intent::Growing);
                }
                self.count_live(shard, span.len.get(), 0);
                span
            }
        };
        span.open_large();
        if intent == Intent::Zeroed {
            // SAFETY: the span was just taken.
            unsafe { density::zero(span, layout.size()) };
        }
        Ok(span.base())
    }

    fn take_large(
        self,
        len: usize,
        align: usize,
        intent: Intent,
        shard: u8,
    ) -> Result<&'static Span, Refusal> {
        // Plain segments grow, so a growing block soon reaches open space by itself.
        if intent == Intent::Growing && self != Self::PLAIN {
            let roomy = self.pages().lock().take_with_room(len, align);
            if let Some(span) = roomy {
                registry::enter_span(span.range(), &span.entry);
                return Ok(span);
            }
        }
        let take = |fit| self.take_spans(len, align, fit, 1).first();
        let span = take(Fit::Resident).or_else(|| {
            self.gather_idle(shard, len);
            take(Fit::Resident).or_else(|| take(Fit::Good))
        });
        span.map_or_else(|| self.grow(len, align, intent), Ok)
    }

    fn count_live(self, shard: u8, more: usize, less: usize) {
        let mut shard = self.shard(shard).lock();
        shard.live = shard.live.wrapping_add(more).wrapping_sub(less);
    }

    /// Frees any block, past any thread's cache. It never calls the driver.
    ///
    /// # Safety
    /// `addr` is a block that is allocated, and is not used again.
    #[inline]
    pub unsafe fn free(addr: usize, shard: u8) {
        let Some(span) = Span::at(addr) else { return };
        if marks::is_marked(span, addr) && !marks::on_free(span, addr) {
            return;
        }
        let (arena, len) = (Self::of(span), span.len.get());
        let overflow = match span.class.get() {
            Some(class) => {
                let mut shard = arena.shard(span.owner.get()).lock();
                shard.put_blocks(class, span, &[addr]);
                shard.overflow()
            }
            None if len <= CACHED_SPAN_MAX && !span.is_demoted() => {
                let mut shard = arena.shard(shard).lock();
                shard.live = shard.live.wrapping_sub(len);
                shard.keep(span);
                shard.overflow()
            }
            None => {
                arena.count_live(shard, 0, len);
                span.entry.close();
                let mut alone = List::new();
                alone.push_back(span);
                Some(alone)
            }
        };
        if let Some(spans) = overflow {
            arena.give(spans);
        }
    }

    /// Returns closed spans to the page heap.
    #[inline(never)]
    pub fn give(self, mut spans: List<Span>) {
        if spans.first().is_none() {
            return;
        }
        let mut pages = self.pages().lock();
        while let Some(span) = spans.pop_front() {
            pages.give(span);
        }
        self.limit_idle(pages);
    }

    /// Whether a large block should move rather than shrink to `size`, because it would keep a segment
    /// that was made for it, and whose rest cannot be given back.
    pub fn would_strand(span: &Span, size: usize) -> bool {
        let is_made_for_it = |segment: &Segment| {
            let is_mostly_left =
                size < segment.len() / 4 * 3 && span.len.get() >= segment.len() / 2;
            segment.for_large.load(Relaxed) && (is_mostly_left || size <= CACHED_SPAN_MAX)
        };
        Self::of(span) != Self::PLAIN
            && size + CACHED_SPAN_MAX <= span.len.get()
            && span.segment.get().is_some_and(is_made_for_it)
    }

    /// Gives a live block the layout `new` where it lies, if that can be done. `shrinks` says that
    /// its size was larger.
    pub fn resize(span: &'static Span, addr: usize, new: Layout, shrinks: bool, shard: u8) -> bool {
        let marked = marks::is_marked(span, addr);
        if span.class.get() != Class::of(new) || (marked && marks::is_advised(span, addr)) {
            return false;
        }
        let (old_len, len) = (span.len.get(), new.size().next_multiple_of(PAGE));
        let suits = len <= old_len && old_len - len <= (len / 4).min(CHUNK);
        if span.class.get().is_none() && !suits {
            let arena = Self::of(span);
            let mut pages = arena.pages().lock();
            // A forked twin's file is emptied by the page map, which a resize would change meanwhile.
            let moves =
                arena != Self::PLAIN && (span.is_demoted() || pages.has_better_room(span, len));
            if moves || pages.resize(span, len).is_none() {
                return false;
            }
            arena.limit_idle(pages);
            arena.count_live(shard, span.len.get(), old_len);
            if len > old_len {
                density::on_growth(addr..addr + old_len, span);
            }
        }
        if marked && shrinks {
            marks::on_shrink(span, addr);
        }
        true
    }

    /// Returns every shard's spans that hold no block to the page heap.
    pub fn drain_shards(self) {
        for shard in self.shards() {
            let spans = shard.lock().drain();
            self.give(spans);
        }
    }
}

impl Intent {
    #[inline]
    pub fn zeroed_if(zeroed: bool) -> Self {
        if zeroed {
            Self::Zeroed
        } else {
            Self::Uninitialised
        }
    }
}
