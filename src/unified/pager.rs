//! What to evict from a GPU, and what to fetch ahead.
//!
//! A cycle through more than fits defeats least-recently-used, which always evicts what comes next.
//! Here each range has a fixed rank, and the lowest goes first, so the highest stay for good. Ranks are
//! multiples of the golden ratio in order of first use, so whatever share of a cycle is left to pass
//! through is spread evenly over it, and its moves overlap the kernels on the rest.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::{mem, ptr};

use super::buffer::Buffer;
use super::{Offsets, size_of_span};
use crate::base::lock;
use crate::counters::UNIFIED;
use crate::driver;
use crate::gpu::{Access, Gpu, PerGpu};

/// The fraction of the golden ratio, in 64 bits.
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
/// A range that comes back this many times sooner than the others do outranks them all.
const HOT: u64 = 4;
/// How many ranges of its size a program may ask for ahead, before the first can be evicted again.
const HINTS_AHEAD: u64 = 8;
/// A buffer remembers about this many ranges that are not resident.
const MOST_HISTORIES: usize = 1 << 14;

/// How a range of a buffer has been used on one GPU. It outlives the range's extents.
pub(super) struct History {
    pub(super) buffer: Weak<Buffer>,
    pub(super) span: Offsets,
    rank: u64,
    is_hot: AtomicBool,
    /// Whether it came back at the cost of another range of the working set.
    is_passing: AtomicBool,
    /// By the pager's clock; 0 for never.
    last_use: AtomicU64,
    /// The pager's `fetched` at its latest use or fetch.
    fetched_then: AtomicU64,
    /// Whether it has been fetched, and not used since.
    is_fresh: AtomicBool,
    /// Whether it has been written since it was fetched.
    is_written: AtomicBool,
    /// Whether its first use after the latest fetch needed its values.
    is_read: AtomicBool,
    /// The fetched range that was used after it last time.
    next: Mutex<Weak<History>>,
}

impl History {
    /// Notes that `victim` gave way to this range's `wish`.
    pub(super) fn note_victim(&self, victim: &History, wish: Wish) {
        let is_back = self.last_use.load(Relaxed) > 0;
        let was_in_working_set = victim.last_use.load(Relaxed) >= wish.stale_before;
        self.is_passing
            .store(is_back && was_in_working_set, Relaxed);
    }
}

/// The histories of one buffer, by GPU and span.
#[derive(Default)]
pub(super) struct Histories {
    all: BTreeMap<(usize, u64, u64), Arc<History>>,
    left_by_pruning: usize,
}

impl Histories {
    pub(super) fn get(&mut self, pager: &Pager, buffer: &Buffer, span: Offsets) -> Arc<History> {
        if self.all.len() >= MOST_HISTORIES.max(2 * self.left_by_pruning) {
            self.all.retain(|_, history| Arc::strong_count(history) > 1);
            self.left_by_pruning = self.all.len();
        }
        let key = (ptr::from_ref(pager).addr(), span.start, span.end);
        let new = || History {
            buffer: buffer.itself.clone(),
            span,
            rank: pager.ranked.fetch_add(1, Relaxed).wrapping_mul(GOLDEN),
            is_hot: false.into(),
            is_passing: false.into(),
            last_use: 0.into(),
            fetched_then: 0.into(),
            is_fresh: false.into(),
            is_written: false.into(),
            is_read: false.into(),
            next: Mutex::default(),
        };
        self.all
            .entry(key)
            .or_insert_with(|| Arc::new(new()))
            .clone()
    }
}

/// What room is wanted for.
#[derive(Clone, Copy)]
pub(super) struct Wish {
    pub(super) size: usize,
    /// Ranges that have not been used since this time have left the working set.
    pub(super) stale_before: u64,
    /// Whether it is only expected to be needed, and so displaces nothing that is in use.
    pub(super) is_guess: bool,
}

/// Victims go in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Stale {
        last_use: u64,
    },
    /// These go before lower ranks, so that each pass of a cycle repeats the one before.
    Passing {
        rank: u64,
    },
    Ranked {
        is_hot: bool,
        rank: u64,
    },
    /// Its kernel or its download may not have run, and a fetch that waited for that would overlap nothing.
    InUse {
        fetched_then: u64,
        rank: u64,
    },
}

#[derive(Default)]
pub(super) struct Pager {
    /// Counts uses.
    clock: AtomicU64,
    /// The bytes of all the extents that have been made.
    fetched: AtomicU64,
    ranked: AtomicU64,
    /// About how long, by the clock, an evicted range stays away.
    usual_gap: AtomicU64,
    /// How many listings have ended.
    unlisted: AtomicU64,
    pub(super) has_evicted: AtomicBool,
    /// By the address of the history, with the number of its listings.
    listed: Mutex<BTreeMap<usize, (Arc<History>, usize)>>,
    /// The fetched range that was used last.
    latest: Mutex<Weak<History>>,
    /// Held by the one call that may wait for others to let go of their extents.
    pub(super) last_resort: Mutex<()>,
}

/// Shows a range to the pager, from before its memory is allocated until after that is freed. So a call
/// that finds no room can tell whether some may yet come.
pub(super) struct Listing {
    pager: &'static Pager,
    history: Arc<History>,
    /// The size of its memory, once it has some.
    size: usize,
}

impl Listing {
    #[inline]
    pub(super) fn history(&self) -> &Arc<History> {
        &self.history
    }

    pub(super) fn note_allocation(&mut self, size: usize) {
        self.size = size;
        UNIFIED.resident.add(size);
        let fetched = self.pager.fetched.fetch_add(size as u64, Relaxed) + size as u64;
        self.history.fetched_then.store(fetched, Relaxed);
        self.history.is_fresh.store(true, Relaxed);
        self.history.is_written.store(false, Relaxed);
    }

    /// Keeps a range that the program has asked for through the next few fetches, or until its use.
    pub(super) fn note_hint(&self) {
        let until = self.pager.fetched.load(Relaxed) + HINTS_AHEAD * self.size as u64;
        self.history.fetched_then.store(until, Relaxed);
    }

    /// Notes a use, and gives the range to fetch ahead after it, if there is one.
    #[inline]
    pub(super) fn note_use(&self, access: Access, is_read: bool) -> Option<(Arc<History>, Wish)> {
        let (pager, history) = (self.pager, &self.history);
        let now = pager.clock.fetch_add(1, Relaxed) + 1;
        let before = history.last_use.load(Relaxed);
        history.last_use.store(now, Relaxed);
        (history.fetched_then).store(pager.fetched.load(Relaxed), Relaxed);
        if access == Access::Write {
            history.is_written.store(true, Relaxed);
        }
        if !history.is_fresh.load(Relaxed) {
            return None;
        }
        history.is_fresh.store(false, Relaxed);
        history.is_read.store(is_read, Relaxed);
        pager.follow(history, before..now)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        UNIFIED.resident.sub(self.size);
        // In a forked child, the lock may belong to a thread that is not there.
        if driver::usable() {
            let (key, mut listed) = (Arc::as_ptr(&self.history).addr(), lock(&self.pager.listed));
            if let Some((_, count)) = listed.get_mut(&key) {
                *count -= 1;
                if *count == 0 {
                    listed.remove(&key);
                }
            }
            (self.pager.unlisted).fetch_add(u64::from(self.size > 0), Relaxed);
        }
    }
}

impl Pager {
    pub(super) fn of(gpu: &'static Gpu) -> &'static Self {
        static PAGERS: PerGpu<Pager> = PerGpu::new();
        PAGERS.get_or_init(gpu, Self::default)
    }

    pub(super) fn list(&'static self, history: Arc<History>) -> Listing {
        history.is_passing.store(false, Relaxed);
        let (key, mut listed) = (Arc::as_ptr(&history).addr(), lock(&self.listed));
        listed.entry(key).or_insert_with(|| (history.clone(), 0)).1 += 1;
        Listing {
            pager: self,
            history,
            size: 0,
        }
    }

    /// Changes whenever an extent's memory has been freed.
    pub(super) fn frees(&self) -> u64 {
        self.unlisted.load(Relaxed)
    }

    /// The wish of a range that is needed now. What has not been used since its last use is stale, so a
    /// new working set displaces the old one in its second pass.
    pub(super) fn wish(&self, history: &History, size: usize) -> Wish {
        let (now, last_use) = (self.clock.load(Relaxed), history.last_use.load(Relaxed));
        let usual = self.usual_gap.load(Relaxed);
        let stale_before = match (now - last_use.min(now)) * HOT <= usual {
            true => last_use.min(now.saturating_sub(usual)),
            false => last_use,
        };
        Wish {
            size,
            stale_before,
            is_guess: false,
        }
    }

    /// Learns from the first use of a fetched range, which was away for the `gap` of the clock. It gives
    /// the range that came after it last time, if last time's order has held so far.
    #[cold]
    fn follow(&self, history: &Arc<History>, gap: Offsets) -> Option<(Arc<History>, Wish)> {
        if !self.has_evicted.load(Relaxed) {
            return None;
        }
        if gap.start > 0 {
            let (gap, usual) = (
                gap.end.saturating_sub(gap.start),
                self.usual_gap.load(Relaxed),
            );
            history.is_hot.store(gap * HOT <= usual, Relaxed);
            self.usual_gap.store(gap.max(usual - usual / 16), Relaxed);
        }
        let this = Arc::downgrade(history);
        let previous = mem::replace(&mut *lock(&self.latest), this.clone()).upgrade()?;
        let expected = mem::replace(&mut *lock(&previous.next), this.clone());
        let next = lock(&history.next).upgrade()?;
        let wish = Wish {
            size: size_of_span(&next.span),
            stale_before: gap.start.min(next.last_use.load(Relaxed)),
            is_guess: true,
        };
        (expected.ptr_eq(&this) && next.is_read.load(Relaxed)).then_some((next, wish))
    }

    /// The listed ranges that may give way to `wish`, the best first, each with its number of listings.
    pub(super) fn victims(
        &self,
        wish: Wish,
    ) -> impl Iterator<Item = (Arc<History>, usize)> + use<> {
        let fetched = self.fetched.load(Relaxed);
        let standing = |history: &History| {
            let (last_use, rank) = (history.last_use.load(Relaxed), history.rank);
            let fetched_then = history.fetched_then.load(Relaxed);
            // One more fetch overlaps its kernel, and a second its download.
            let fetches = 1 + u64::from(history.is_written.load(Relaxed));
            let margin = fetches * wish.size.max(size_of_span(&history.span)) as u64;
            let is_recent = fetched < fetched_then + margin;
            if last_use < wish.stale_before && !(is_recent && history.is_fresh.load(Relaxed)) {
                Standing::Stale { last_use }
            } else if is_recent {
                Standing::InUse { fetched_then, rank }
            } else {
                let is_hot = history.is_hot.load(Relaxed);
                match history.is_passing.load(Relaxed) && !is_hot {
                    true => Standing::Passing { rank },
                    false => Standing::Ranked { is_hot, rank },
                }
            }
        };
        let mut all: Vec<_> = (lock(&self.listed).values())
            .map(|listed| (standing(&listed.0), listed.clone()))
            .filter(|(standing, _)| !(wish.is_guess && matches!(standing, Standing::InUse { .. })))
            .collect();
        // The first is usually enough, so the rest are not sorted.
        std::iter::from_fn(move || {
            let best = (0..all.len()).min_by_key(|&index| &all[index].0)?;
            Some(all.swap_remove(best).1)
        })
    }
}
