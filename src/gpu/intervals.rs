//! Pending fences by address range. An access costs only what it overlaps, however many others are
//! outstanding.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;

use smallvec::SmallVec;

use super::fence::Fence;
use super::fences::Fences;

/// Finished work is swept out after this many new intervals.
const SWEEP_EVERY: usize = 16;
/// The intervals that one sweep looks at. It must outrun the new ones.
const SWEEP_LENGTH: usize = 2 * SWEEP_EVERY;

/// What work does to memory. Two reads do not conflict; any other pair does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read = 1,
    Write = 2,
}

/// Bytes that all have the same pending work.
#[derive(Clone)]
struct Interval {
    end: u64,
    write: Option<Fence>,
    /// Each comes after `write`.
    reads: Fences,
}

impl Interval {
    fn new(end: u64, access: Access, fence: &Fence) -> Self {
        let (write, reads) = Default::default();
        let mut interval = Self { end, write, reads };
        interval.add(access, fence);
        interval
    }

    #[inline]
    fn add(&mut self, access: Access, fence: &Fence) {
        match access {
            Access::Read => self.reads.insert_and_prune(fence),
            Access::Write => (self.write, self.reads) = (Some(fence.clone()), Fences::default()),
        }
    }

    /// Forgets the fences that `has_ended` picks, and tells whether any is left.
    fn prune(&mut self, has_ended: impl Fn(&Fence) -> bool) -> bool {
        self.write.take_if(|fence| has_ended(fence));
        self.reads.retain(|fence| !has_ended(fence));
        self.write.is_some() || !self.reads.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Intervals {
    /// By first address. No two overlap.
    by_start: BTreeMap<u64, Interval>,
    /// How many of them have a write.
    writes: usize,
    /// How many have been added since the last sweep.
    unswept: usize,
    /// Where the next sweep starts.
    sweep_from: u64,
}

impl Intervals {
    /// The strongest access that is pending anywhere.
    pub(super) fn strongest(&self) -> Option<Access> {
        match self.writes {
            0 => (!self.by_start.is_empty()).then_some(Access::Read),
            _ => Some(Access::Write),
        }
    }

    /// Whether no work is pending outside `bytes`.
    #[inline]
    pub(super) fn lies_within(&self, bytes: &Range<u64>) -> bool {
        let (first, last) = (
            self.by_start.first_key_value(),
            self.by_start.last_key_value(),
        );
        (first.zip(last))
            .is_none_or(|((&start, _), (_, last))| bytes.start <= start && last.end <= bytes.end)
    }

    #[inline]
    fn overlapping(&self, bytes: &Range<u64>) -> impl Iterator<Item = (&u64, &Interval)> {
        let before_end = self.by_start.range(..bytes.end).rev();
        before_end.take_while(|(_, interval)| interval.end > bytes.start)
    }

    /// Calls `visit` on the work that conflicts with `access` to `bytes`, which is not empty.
    #[inline]
    pub(super) fn for_each_conflict(
        &self,
        bytes: &Range<u64>,
        access: Access,
        mut visit: impl FnMut(&Fence),
    ) {
        for (_, interval) in self.overlapping(bytes) {
            interval.write.iter().for_each(&mut visit);
            if access == Access::Write {
                interval.reads.iter().for_each(&mut visit);
            }
        }
    }

    /// Remembers `fence`, whose work was ordered after what it conflicts with.
    #[inline]
    pub(super) fn add(&mut self, bytes: Range<u64>, access: Access, fence: &Fence) {
        let before_end = self.by_start.range_mut(..bytes.end).next_back();
        match before_end {
            Some((&start, same)) if (start..same.end) == bytes => {
                self.writes += usize::from(access == Access::Write && same.write.is_none());
                same.add(access, fence);
            }
            Some((_, other)) if other.end > bytes.start => {
                self.add_across(bytes, access, fence);
                self.note_new();
            }
            _ => {
                self.insert(bytes.start, Interval::new(bytes.end, access, fence));
                self.note_new();
            }
        }
    }

    fn add_across(&mut self, bytes: Range<u64>, access: Access, fence: &Fence) {
        // A write replaces all that it covers. A read joins it, but for the reads that it follows
        // anyway: their intervals fall away, which keeps the map from staying in fragments.
        let mut done = bytes.start;
        for (start, mut old) in self.cut_out(&bytes) {
            old.reads.retain(|read| !fence.follows(read));
            if access == Access::Read && old.prune(Fence::has_passed) {
                self.insert(done, Interval::new(start, access, fence));
                done = old.end;
                old.add(access, fence);
                self.insert(start, old);
            }
        }
        self.insert(done, Interval::new(bytes.end, access, fence));
    }

    fn note_new(&mut self) {
        self.unswept += 1;
        if self.unswept >= SWEEP_EVERY {
            self.sweep();
        }
    }

    /// Forgets finished work in the next few intervals, so that no one call pays for the whole map.
    #[cold]
    fn sweep(&mut self) {
        let next = self.by_start.range(self.sweep_from..).nth(SWEEP_LENGTH);
        let next = next.map(|(&start, _)| start);
        // Asking the driver takes up to a microsecond, so the first "not yet" ends the asking.
        let asks = Cell::new(true);
        self.prune(self.sweep_from..next.unwrap_or(u64::MAX), |fence| {
            asks.set(asks.get() && fence.poll() == Ok(true));
            fence.has_passed()
        });
        (self.unswept, self.sweep_from) = (0, next.unwrap_or(0));
    }

    /// Forgets the fences that `has_ended` picks, in the intervals that overlap `bytes`.
    pub(super) fn prune(&mut self, bytes: Range<u64>, has_ended: impl Fn(&Fence) -> bool) {
        let Some((&first, _)) = self.overlapping(&bytes).last() else {
            return;
        };
        let mut spent = SmallVec::<[u64; SWEEP_LENGTH]>::new();
        for (&start, interval) in self.by_start.range_mut(first..bytes.end) {
            let had_write = interval.write.is_some();
            if !interval.prune(&has_ended) {
                spent.push(start);
            }
            self.writes -= usize::from(had_write && interval.write.is_none());
        }
        for start in spent {
            self.by_start.remove(&start);
        }
    }

    /// A copy of the intervals that overlap `bytes`.
    pub(super) fn of_part(&self, bytes: &Range<u64>) -> Self {
        let mut part = Self::default();
        (self.overlapping(bytes))
            .for_each(|(&start, interval)| part.insert(start, interval.clone()));
        part
    }

    fn insert(&mut self, start: u64, interval: Interval) {
        if start < interval.end {
            self.writes += usize::from(interval.write.is_some());
            self.by_start.insert(start, interval);
        }
    }

    /// Removes what lies within `bytes`, in order. Intervals that cross either end are cut there.
    fn cut_out(&mut self, bytes: &Range<u64>) -> Vec<(u64, Interval)> {
        for edge in [bytes.start, bytes.end] {
            if let Some((_, crossing)) = self.by_start.range_mut(..edge).next_back()
                && crossing.end > edge
            {
                let tail = crossing.clone();
                crossing.end = edge;
                self.insert(edge, tail);
            }
        }
        let take_first = || {
            let (&start, _) = self.by_start.range(bytes.clone()).next()?;
            self.by_start.remove_entry(&start)
        };
        let within: Vec<_> = iter::from_fn(take_first).collect();
        self.writes -= within.iter().filter(|(_, old)| old.write.is_some()).count();
        within
    }
}
