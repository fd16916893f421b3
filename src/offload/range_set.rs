//! A set of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// Maps the start of each range to its end. No two ranges overlap or touch.
#[derive(Default)]
pub(super) struct RangeSet(BTreeMap<u64, u64>);

impl RangeSet {
    pub(super) fn insert(&mut self, mut range: Range<u64>) {
        while let Some((&start, &end)) = self.0.range(..=range.end).next_back()
            && end >= range.start
        {
            self.0.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        self.0.insert(range.start, range.end);
    }

    /// The parts of `range` that are in the set, in order.
    pub(super) fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.range(..=range.start).next_back();
        let from = first.map_or(range.start, |(&start, _)| start);
        (self.0.range(from..range.end))
            .map(move |(&start, &end)| start.max(range.start)..end.min(range.end))
            .filter(|part| !part.is_empty())
    }

    /// The first part of `range` that is not in the set.
    pub(super) fn first_gap(&self, range: Range<u64>) -> Option<Range<u64>> {
        let mut parts = self.within(range.clone()).peekable();
        let head = parts.next_if(|part| part.start == range.start);
        let start = head.map_or(range.start, |head| head.end);
        let gap = start..parts.next().map_or(range.end, |next| next.start);
        (!gap.is_empty()).then_some(gap)
    }
}
