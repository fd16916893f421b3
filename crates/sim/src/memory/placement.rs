//! Where managed pages are. The bytes never move: this is the book that the driver would keep.
//!
//! The rules are those that cuda.h gives for `cuMemAdvise` and `cuMemPrefetchAsync`. The simulator
//! cannot see the CPU's loads and stores, so a new page counts as being on the host, and a test
//! declares any later access by the CPU that it wants counted.

use std::collections::BTreeMap;

use super::mapping::page_size;
use super::space::Region;
use crate::abi::{Advice, Memory, Migrations, Page, Place};
use crate::settings::PLATFORM;
use crate::state;

/// One piece of advice, set or unset.
#[derive(Clone, Copy)]
pub(super) enum Change {
    ReadMostly(bool),
    Preferred(Place),
    AccessedBy(Place, bool),
}

impl Page {
    /// One of the places that have a copy: the preferred one if it has.
    fn home(&self) -> Place {
        match self.copies.trailing_zeros() {
            _ if self.is_in(self.advice.preferred) => self.advice.preferred,
            0 => Place::Host,
            bit => Place::Gpu(bit as usize - 1),
        }
    }

    /// Whether `processor` uses the page where it lies, rather than fault on it.
    fn is_mapped_for(&self, processor: Place) -> bool {
        let (advice, home) = (self.advice, self.home());
        let Place::Gpu(gpu) = processor else {
            return false;
        };
        let is_wanted = advice.preferred == home || advice.accessed_by_gpus & (1 << gpu) != 0;
        is_wanted
            && !advice.read_mostly
            && advice.preferred != processor
            && (home == Place::Host || PLATFORM.has_peers)
    }

    /// Says whether the bytes had to travel.
    fn bring(&mut self, to: Place, write: bool) -> bool {
        let travels = !self.is_in(to);
        let keeps_others = self.advice.read_mostly && !write;
        self.copies = to.bit() | if keeps_others { self.copies } else { 0 };
        travels
    }

    fn advise(&mut self, change: Change) {
        let advice = &mut self.advice;
        match change {
            Change::ReadMostly(on) => advice.read_mostly = on,
            Change::Preferred(place) => advice.preferred = place,
            Change::AccessedBy(Place::Gpu(gpu), true) => advice.accessed_by_gpus |= 1 << gpu,
            Change::AccessedBy(Place::Gpu(gpu), false) => advice.accessed_by_gpus &= !(1 << gpu),
            Change::AccessedBy(_, on) => advice.accessed_by_host = on,
        }
        if !self.advice.read_mostly {
            self.copies = self.home().bit();
        }
    }
}

#[derive(Default)]
pub struct Placement {
    /// The pages of each managed allocation, by the number of its first. No two share a page.
    allocations: BTreeMap<usize, Vec<Page>>,
    pub migrations: Migrations,
}

impl Placement {
    pub(super) fn add(&mut self, region: &Region) {
        let first = region.start / page_size();
        let end = (region.start + region.len).div_ceil(page_size());
        let page = Page {
            copies: Place::Host.bit(),
            advice: Advice::default(),
        };
        self.allocations.insert(first, vec![page; end - first]);
    }

    pub(super) fn forget(&mut self, region: &Region) {
        self.allocations.remove(&(region.start / page_size()));
    }

    /// The pages that hold any of a range, as far as the allocation goes that it starts in.
    pub fn pages(&mut self, address: usize, len: usize) -> &mut [Page] {
        let start = address / page_size();
        match self.allocations.range_mut(..=start).next_back() {
            Some((first, pages)) if len > 0 => {
                let end = address.saturating_add(len).div_ceil(page_size());
                let end = pages.len().min(end - first);
                pages.get_mut(start - first..end).unwrap_or_default()
            }
            _ => &mut [],
        }
    }

    pub(super) fn advise(&mut self, address: usize, len: usize, change: Change) {
        let pages = self.pages(address, len);
        pages.iter_mut().for_each(|page| page.advise(change));
    }

    /// Counts one migration for each run of neighbours that `travels`, and gives their bytes.
    fn migrate(
        &mut self,
        (address, len): (usize, usize),
        to: Place,
        travels: impl Fn(&mut Page) -> bool,
    ) -> usize {
        let (mut runs, mut pages, mut in_run) = (0, 0, false);
        for page in self.pages(address, len) {
            let travelled = travels(page);
            runs += usize::from(travelled && !in_run);
            pages += usize::from(travelled);
            in_run = travelled;
        }
        let bytes = pages * page_size();
        self.migrations.count += runs;
        match to {
            Place::Host => self.migrations.bytes_to_host += bytes,
            _ => self.migrations.bytes_to_gpus += bytes,
        }
        bytes
    }

    pub(super) fn prefetch(&mut self, address: usize, len: usize, to: Place) {
        self.migrate((address, len), to, |page| page.bring(to, false));
    }

    pub fn access(&mut self, address: usize, len: usize, by: Place, write: bool) {
        self.migrations.faulted_bytes += self.migrate((address, len), by, |page| {
            !page.is_mapped_for(by) && page.bring(by, write)
        });
    }
}

impl Region {
    /// Notes that running work uses this part of the region. It takes the driver's lock.
    pub fn note_access(&self, address: usize, len: usize, by: Place, write: bool) {
        if self.memory == Memory::Managed {
            (state::lock().memory.placement).access(address, len, by, write);
        }
    }
}
