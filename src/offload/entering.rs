//! The entering half of a list of clauses.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use super::construct::{Construct, HeldCounts};
use super::erased::{ErasedClause, IfAbsent};
use super::mapping::{Mapping, overlap};
use super::mirror::MirrorMemory;
use super::section::{HostRange, Section, has_fallen_back, is_checked, is_shared};
use super::table::{Counter, Found};
use super::transfer::Filling;
use super::{fault, losses, sweeper};
use crate::gpu::{Call, DeviceMemory};
use crate::{Result, heap};

impl Construct<'_> {
    /// After an error, the counts are as they were.
    ///
    /// # Safety
    /// The clauses' memory is borrowed until `copy` has ended.
    pub(super) unsafe fn enter(
        &mut self,
        clauses: &[ErasedClause],
        counter: Counter,
    ) -> Result<HeldCounts> {
        let _own = heap::Scope::for_own_state();
        let mut holds = HeldCounts {
            table: self.table,
            counter,
            mappings: SmallVec::new(),
            unmirrored: Vec::new(),
        };
        let mut order = SmallVec::<[usize; 4]>::new();
        for index in 0..clauses.len() {
            order.push(index);
            holds.mappings.push(None);
        }
        // Clauses may name the same data, and their order must not matter.
        order.sort_unstable_by_key(|&index| {
            let clause = &clauses[index];
            (
                clause.if_absent,
                Reverse(clause.host.size),
                !clause.uploads,
                !clause.zeroes,
            )
        });
        // The mappings that this call has made without an upload, which later clauses may fill.
        let mut blank = SmallVec::<[HostRange; 4]>::new();
        for &index in &order {
            let clause = &clauses[index];
            // SAFETY: the caller keeps each clause's memory borrowed until `copy` has ended.
            if unsafe { self.hold_or_map(clauses, index, &mut holds) }? {
                blank.extend((!clause.uploads).then_some(clause.host));
            } else if let Some(mapping) = &holds.mappings[index]
                && (clause.uploads || clause.zeroes)
                && (clause.uploads && clause.always
                    || blank.iter().any(|blank| blank.contains(&clause.host)))
            {
                let call = self.call()?;
                let filling = mapping.begin_filling(Section::whole(clause.host));
                // SAFETY: the section is this clause's memory, which the caller keeps borrowed.
                unsafe { self.fill(&call, clause, filling) }?;
            }
        }
        Ok(holds)
    }

    /// Puts the count of one clause in `holds`, and tells whether it made a mapping.
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    #[inline]
    unsafe fn hold_or_map(
        &mut self,
        clauses: &[ErasedClause],
        index: usize,
        holds: &mut HeldCounts,
    ) -> Result<bool> {
        let (clause, counter) = (&clauses[index], holds.counter);
        let host = &clause.host;
        if clause.is_unified && counter == Counter::Dynamic {
            return match clause.needs_own_mirror() {
                true => Err(fault::unified_mirror(self.site)),
                false => Ok(false),
            };
        }
        if host.size == 0 {
            return self.hold_unmirrored(host, holds).map(|()| false);
        }
        let mut entries = self.table.lock()?;
        match entries.find(self.site, host)? {
            Found::Present(mapping) => {
                self.watch(&mapping, counter, host)?;
                entries.hold(holds.mappings[index].insert(mapping), counter);
                Ok(false)
            }
            Found::Absent(stale) => {
                drop(entries);
                // SAFETY: the caller keeps each clause's memory borrowed until `copy` has ended.
                unsafe { self.map(clauses, index, holds, stale.as_deref()) }
            }
        }
    }

    /// As [`hold_or_map`](Self::hold_or_map), for absent data.
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    #[inline(never)]
    unsafe fn map(
        &mut self,
        clauses: &[ErasedClause],
        index: usize,
        holds: &mut HeldCounts,
        stale: Option<&Mapping>,
    ) -> Result<bool> {
        let (clause, counter) = (&clauses[index], holds.counter);
        let host = &clause.host;
        losses::check(self.site, host)?;
        if clause.if_absent == IfAbsent::Skip {
            return Ok(false);
        }
        let any_on_this_data = |asks: fn(&ErasedClause) -> bool| {
            let is_here = |other: &ErasedClause| overlap(&other.host.bytes(), &host.bytes());
            clauses.iter().any(|other| asks(other) && is_here(other))
        };
        // Data that is held already would be present under any other policy, and so get no new mirror.
        if is_shared(host)
            && (clause.if_absent == IfAbsent::Refuse
                || !any_on_this_data(ErasedClause::needs_own_mirror)
                || self.table.lock()?.unmirrored.holds(host))
        {
            return self.hold_unmirrored(host, holds).map(|()| false);
        }
        if clause.if_absent == IfAbsent::Refuse {
            return Err(fault::absent(self.site, host, self.queue.ordinal(), stale));
        }
        let is_unmanaged = has_fallen_back(host);
        let is_compared =
            (is_checked() || is_unmanaged) && !any_on_this_data(|other| other.separates);
        // A region brings its results back or fails. After `enter`, nothing shows that the host
        // reads values which it would have had under managed memory.
        if is_unmanaged
            && counter == Counter::Dynamic
            && !any_on_this_data(ErasedClause::needs_own_mirror)
        {
            return Err(fault::fallen_back(self.site, host));
        }

        let call = self.call()?;
        let mirror = MirrorMemory::Own(DeviceMemory::new::<u8>(self.queue.home(), host.size)?);
        let new = Arc::new(Mapping::new(self.site, *host, mirror, is_compared));
        self.watch(&new, counter, host)?;
        // Begun before other threads can find the mapping, so that they wait for its contents.
        let filling = new.begin_filling(Section::whole(*host));
        let (mut entries, held) = (self.table.lock()?, &mut holds.mappings[index]);
        if let Found::Present(winner) = entries.find(self.site, host)? {
            self.watch(&winner, counter, host)?;
            entries.hold(held.insert(winner), counter);
            return Ok(false);
        }
        entries.insert(new.clone());
        entries.hold(held.insert(new.clone()), counter);
        drop(entries);
        // SAFETY: the section is the clause's memory, which the caller keeps borrowed.
        unsafe { self.fill(&call, clause, filling) }.map(|()| true)
    }

    #[inline(never)]
    fn hold_unmirrored(&self, host: &HostRange, holds: &mut HeldCounts) -> Result<()> {
        // Only an `exit` asks about empty data.
        if host.size > 0 || holds.counter == Counter::Dynamic {
            self.table.lock()?.unmirrored.hold(host, holds.counter);
            holds.unmirrored.push(host.bytes());
        }
        Ok(())
    }

    /// Gives the mirror of `clause` the contents that it asks for, if any.
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    unsafe fn fill(&mut self, call: &Call, clause: &ErasedClause, filling: Filling) -> Result<()> {
        if clause.uploads {
            // SAFETY: the fence goes in `copy`, until whose end the caller keeps the memory.
            self.copy = unsafe { filling.upload(self.queue, call, self.timing) }?;
        } else if clause.zeroes {
            // SAFETY: the caller keeps the memory borrowed.
            unsafe { filling.zero(call) }?;
        }
        Ok(())
    }

    /// A dynamic count outlives its borrow, so the allocator has to tell of the block's end.
    #[inline]
    pub(super) fn watch(
        &self,
        mapping: &Arc<Mapping>,
        counter: Counter,
        host: &HostRange,
    ) -> Result<()> {
        if counter == Counter::Dynamic && mapping.watch.get().is_none() {
            let watch = heap::watch(mapping.host.address as usize);
            let watch = watch.ok_or_else(|| fault::untracked(self.site, host))?;
            if mapping.watch.set(watch.clone()).is_ok() {
                sweeper::follow(self.table, mapping, watch);
            }
        }
        Ok(())
    }
}
