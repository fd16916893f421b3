//! The counts of data that has no mapping: managed memory, and empty slices.
//!
//! They decide nothing but whether a later clause finds that data held, as it would if it had one.

use std::collections::BTreeMap;
use std::ops::Range;

use super::section::HostRange;
use super::table::Counter;
use crate::heap::{self, Watch};
use crate::lookup;

#[derive(Default)]
pub(super) struct Unmirrored {
    /// By start and end. Ranges may overlap.
    counts: BTreeMap<(u64, u64, Counter), Count>,
    /// The number of counts after those of freed memory were last removed.
    last_live: usize,
}

struct Count {
    holds: usize,
    watch: Option<Watch>,
}

impl Count {
    fn is_live(&self) -> bool {
        self.watch.as_ref().is_none_or(Watch::is_live)
    }
}

impl Unmirrored {
    pub(super) fn hold(&mut self, host: &HostRange, counter: Counter) {
        if self.counts.len() > 2 * self.last_live {
            self.counts.retain(|_, count| count.is_live());
            self.last_live = self.counts.len();
        }
        // An empty slice may point just past its block, and a region keeps its data alive.
        let is_watched = host.size > 0 && counter == Counter::Dynamic;
        let new = || Count {
            holds: 0,
            watch: is_watched.then(|| heap::watch(host.address as _)).flatten(),
        };
        let key = (host.address, host.bytes().end, counter);
        let count = self.counts.entry(key).or_insert_with(new);
        if !count.is_live() {
            *count = new();
        }
        count.holds += 1;
    }

    pub(super) fn release(&mut self, bytes: &Range<u64>, counter: Counter, holds: usize) {
        let key = (bytes.start, bytes.end, counter);
        if let Some(count) = self.counts.get_mut(&key) {
            count.holds = count.holds.saturating_sub(holds);
            if count.holds == 0 {
                self.counts.remove(&key);
            }
        }
    }

    pub(super) fn holds(&self, host: &HostRange) -> bool {
        self.around(host).next().is_some()
    }

    pub(super) fn was_entered_empty(&self, address: u64) -> bool {
        (self.counts).contains_key(&(address, address, Counter::Dynamic))
    }

    /// Undoes `holds` of the `enter`s that an `exit` of `host` matches best.
    pub(super) fn exit(&mut self, host: &HostRange, holds: usize) {
        let entered = (self.around(host))
            .filter(|(bytes, _)| host.size > 0 || bytes.start == host.address)
            .filter_map(|(bytes, counter)| (counter == Counter::Dynamic).then_some(bytes))
            .min_by_key(|bytes| bytes.end - bytes.start);
        // Otherwise it may be a `Vec` that was entered empty and has been filled since.
        let bytes = entered.unwrap_or(host.address..host.address);
        self.release(&bytes, Counter::Dynamic, holds);
    }

    /// The live counts that cover all of `host`.
    fn around(&self, host: &HostRange) -> impl Iterator<Item = (Range<u64>, Counter)> {
        let block = lookup(host.address as *const u8);
        let first = block.map_or(0, |block| block.base() as u64);
        let keys = (first, 0, Counter::Structured)..=(host.address, u64::MAX, Counter::Dynamic);
        (self.counts.range(keys))
            .filter(|((_, end, _), count)| host.bytes().end <= *end && count.is_live())
            .map(|(&(start, end, counter), _)| (start..end, counter))
    }
}
