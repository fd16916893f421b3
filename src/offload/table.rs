//! The present table: one GPU's mappings, by host address.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once};

use super::mapping::Mapping;
use super::mirror::MirrorMemory;
use super::unmirrored::Unmirrored;
use super::{Site, fault, losses};
use crate::base::lock;
use crate::base::reclaim::Request;
use crate::gpu::{ByteRange, Gpu, PerGpu, watcher};
use crate::{Kind, Queue, Result, driver};

const RECENT_BITS: u32 = 8;
/// Stale mappings are looked for when the mirrors have doubled, and grown by this much more.
const SWEEP_SLACK: usize = 64 << 20;
/// What a mapping counts for at least, since small ones cost more than their bytes.
const LEAST_WEIGHT: usize = 4096;

static TABLES: PerGpu<Table> = PerGpu::new();

/// A mapping lives until both of its counts are zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Counter {
    /// Regions.
    Structured,
    /// `enter` and `exit`.
    Dynamic,
}

pub(super) struct Table(Mutex<Entries>);

impl Table {
    pub(super) fn of(queue: &Queue) -> &'static Self {
        TABLES.get_or_init(queue.home().gpu(), || {
            static CACHE: Once = Once::new();
            CACHE.call_once(|| watcher::add_cache(sweep_unlocked));
            Self(Mutex::new(Entries {
                by_start: BTreeMap::new(),
                recent: [const { None }; 1 << RECENT_BITS],
                bytes_until_sweep: SWEEP_SLACK,
                unmirrored: Unmirrored::default(),
            }))
        })
    }

    /// The lock is never held while work is waited for. It is refused in a forked child, where the
    /// mirrors are out of reach and the lock may belong to a thread that is not there.
    #[inline]
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, Entries>> {
        if !driver::usable() {
            return Err(driver::Refusal::Closed.into());
        }
        Ok(lock(&self.0))
    }
}

/// Frees the mirrors of freed memory, on every GPU.
pub(super) fn sweep_all() -> Result<()> {
    (TABLES.all()).try_for_each(|(_, table)| table.lock().map(|mut entries| _ = entries.sweep()))
}

/// The reclaimer. Memory may have run short on a thread that holds a lock, so it skips what is
/// locked.
fn sweep_unlocked(request: &Request) -> usize {
    let is_asked = |gpu: &Gpu| request.wants(Kind::Device, Some(gpu.ordinal()));
    let tables = TABLES
        .all()
        .filter(|(gpu, _)| is_asked(gpu) && !losses::are_locked());
    tables
        .filter_map(|(_, table)| Some(table.0.try_lock().ok()?.sweep()))
        .sum()
}

pub(super) struct Entries {
    /// No two overlap.
    by_start: BTreeMap<u64, Arc<Mapping>>,
    /// Some of `by_start`, by a hash of an address that was looked up. It makes the cost of a
    /// repeated lookup independent of the table's size.
    recent: [Option<Arc<Mapping>>; 1 << RECENT_BITS],
    bytes_until_sweep: usize,
    pub(super) unmirrored: Unmirrored,
}

pub(super) enum Found {
    Present(Arc<Mapping>),
    /// With the mapping of freed memory that lay there, now removed. The data there may well be
    /// new, so that mapping only explains an absence that is an error anyway.
    Absent(Option<Arc<Mapping>>),
}

impl Entries {
    /// The mapping that holds all of `host`, which must not be empty. An overlap is an error.
    #[inline(always)]
    pub(super) fn find(&mut self, site: Site, host: &ByteRange) -> Result<Found> {
        let slot =
            (host.address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - RECENT_BITS)) as usize;
        if let Some(mapping) = &self.recent[slot]
            && mapping.host.contains(host)
            && !mapping.is_stale()
        {
            return Ok(Found::Present(mapping.clone()));
        }
        let found = self.search(site, host)?;
        if let Found::Present(mapping) = &found {
            self.recent[slot] = Some(mapping.clone());
        }
        Ok(found)
    }

    #[inline(never)]
    fn search(&mut self, site: Site, host: &ByteRange) -> Result<Found> {
        let mut stale = None;
        while let Some(mapping) = self.last_overlapping(host).cloned() {
            if mapping.is_stale() {
                self.remove(&mapping);
                losses::note(&mapping);
                stale = Some(mapping);
            } else if mapping.host.contains(host) {
                return Ok(Found::Present(mapping));
            } else {
                return Err(fault::partly_present(site, host, &mapping));
            }
        }
        Ok(Found::Absent(stale))
    }

    fn last_overlapping(&self, host: &ByteRange) -> Option<&Arc<Mapping>> {
        let (_, last) = self.by_start.range(..host.bytes().end).next_back()?;
        (last.host.bytes().end > host.address).then_some(last)
    }

    pub(super) fn holds(&self, host: &ByteRange) -> bool {
        let mapping = self.last_overlapping(host);
        mapping.is_some_and(|mapping| mapping.host.contains(host) && !mapping.is_stale())
    }

    pub(super) fn starting_at(&self, address: u64) -> Option<Arc<Mapping>> {
        let mapping = self.by_start.get(&address)?;
        (!mapping.is_stale()).then(|| mapping.clone())
    }

    /// The mappings that are not stale, in order of address.
    pub(super) fn live(&self) -> impl Iterator<Item = &Arc<Mapping>> {
        self.by_start.values().filter(|mapping| !mapping.is_stale())
    }

    /// `find` must have found its range absent under this lock.
    pub(super) fn insert(&mut self, mapping: Arc<Mapping>) {
        match self.bytes_until_sweep.checked_sub(weight(&mapping)) {
            Some(left) => self.bytes_until_sweep = left,
            None => _ = self.sweep(),
        }
        self.by_start.insert(mapping.host.address, mapping);
    }

    pub(super) fn count(&self, mapping: &Mapping, counter: Counter) -> usize {
        mapping.counts[counter as usize].load(Relaxed)
    }

    pub(super) fn hold(&mut self, mapping: &Mapping, counter: Counter) {
        mapping.counts[counter as usize].store(self.count(mapping, counter) + 1, Relaxed);
    }

    /// Whether lowering `counter` by `holds` would end the mapping.
    pub(super) fn would_end(&self, mapping: &Mapping, counter: Counter, holds: usize) -> bool {
        let others = mapping.counts[1 - counter as usize].load(Relaxed);
        others == 0 && self.count(mapping, counter) <= holds
    }

    #[inline]
    pub(super) fn release(&mut self, mapping: &Arc<Mapping>, counter: Counter, holds: usize) {
        let left = self.count(mapping, counter).saturating_sub(holds);
        mapping.counts[counter as usize].store(left, Relaxed);
        if self.would_end(mapping, counter, 0) {
            self.remove(mapping);
        }
    }

    /// Another thread may have ended `mapping` already, and mapped its range again, which gives false.
    #[inline(never)]
    fn remove(&mut self, mapping: &Arc<Mapping>) -> bool {
        let is_it = |other: &Arc<Mapping>| Arc::ptr_eq(other, mapping);
        let is_here = self.by_start.get(&mapping.host.address).is_some_and(is_it);
        if is_here {
            self.by_start.remove(&mapping.host.address);
            for slot in &mut self.recent {
                slot.take_if(|recent| is_it(recent));
            }
        }
        is_here
    }

    /// Lets go of a stale mapping, and keeps a record of it that has no mirror.
    pub(super) fn take_mirror_of(&mut self, stale: &Arc<Mapping>) {
        if self.remove(stale) {
            losses::note(stale);
            (self.by_start).insert(stale.host.address, Arc::new(stale.without_mirror()));
        }
    }

    /// Frees the mirrors of freed memory, and gives their size.
    fn sweep(&mut self) -> usize {
        let mut freed = 0;
        self.by_start.retain(|_, mapping| {
            let is_stale = mapping.is_stale();
            if is_stale {
                losses::note(mapping);
                if !matches!(mapping.mirror, MirrorMemory::Freed) {
                    freed += mapping.host.size;
                }
            }
            !is_stale
        });
        self.recent.fill(None);
        let live: usize = self.by_start.values().map(weight).sum();
        self.bytes_until_sweep = live + SWEEP_SLACK;
        freed
    }
}

fn weight(mapping: &Arc<Mapping>) -> usize {
    mapping.host.size.max(LEAST_WEIGHT)
}
