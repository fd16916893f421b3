//! A set of addresses or offsets.

use std::collections::BTreeMap;
use std::ops::Range;

/// Maps the start of each range to its end. No two ranges overlap or touch.
#[derive(Clone, Default)]
pub(crate) struct RangeSet(BTreeMap<u64, u64>);

impl RangeSet {
    pub(crate) fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        while let Some((&start, &end)) = self.0.range(..=range.end).next_back()
            && end >= range.start
        {
            self.0.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        self.0.insert(range.start, range.end);
    }

    #[inline]
    pub(crate) fn remove(&mut self, range: Range<u64>) {
        while !self.0.is_empty()
            && !range.is_empty()
            && let Some((&start, &end)) = self.0.range(..range.end).next_back()
            && end > range.start
        {
            self.0.remove(&start);
            let ends = [(start, range.start), (range.end, end)];
            (self.0).extend(ends.into_iter().filter(|(start, end)| start < end));
        }
    }

    /// Removes what `other` has too, and gives that, in order.
    pub(crate) fn take_common(&mut self, other: &Self) -> Vec<Range<u64>> {
        let common: Vec<_> = self.iter().flat_map(|part| other.within(part)).collect();
        common.iter().for_each(|part| self.remove(part.clone()));
        common
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(&start, &end)| start..end)
    }

    /// From its first number to its last.
    pub(crate) fn hull(&self) -> Range<u64> {
        let ends = self.0.first_key_value().zip(self.0.last_key_value());
        ends.map_or(0..0, |((&start, _), (_, &end))| start..end)
    }

    /// The one range of the set that holds all of `range`, if there is one.
    #[inline]
    pub(crate) fn around(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let (&start, &end) = self.0.range(..=range.start).next_back()?;
        (range.end <= end).then_some(start..end)
    }

    /// The widest range around `range` that has nothing of the set, if `range` has nothing.
    pub(crate) fn gap_around(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let before = self.0.range(..range.end).next_back();
        let start = before.map_or(0, |(_, &end)| end);
        let after = self.0.range(range.end..).next();
        (start <= range.start).then(|| start..after.map_or(u64::MAX, |(&next, _)| next))
    }

    /// What `ranges` have and the set lacks.
    pub(crate) fn lacking(&self, ranges: &[Range<u64>]) -> Self {
        let mut lacking = Self::default();
        for range in ranges.iter().filter(|range| self.around(range).is_none()) {
            lacking.insert(range.clone());
            (self.within(range.clone())).for_each(|part| lacking.remove(part));
        }
        lacking
    }

    /// The parts of `range` that are in the set, in order.
    pub(crate) fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.range(..=range.start).next_back();
        let from = first.map_or(range.start, |(&start, _)| start);
        (self.0.range(from..range.end))
            .map(move |(&start, &end)| start.max(range.start)..end.min(range.end))
            .filter(|part| !part.is_empty())
    }

    /// The first part of `range` that is not in the set.
    pub(crate) fn first_gap(&self, range: Range<u64>) -> Option<Range<u64>> {
        let mut parts = self.within(range.clone()).peekable();
        let head = parts.next_if(|part| part.start == range.start);
        let start = head.map_or(range.start, |head| head.end);
        let gap = start..parts.next().map_or(range.end, |next| next.start);
        (!gap.is_empty()).then_some(gap)
    }
}
