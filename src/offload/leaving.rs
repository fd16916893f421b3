//! The leaving half of a list of clauses.

use std::sync::Arc;

use smallvec::SmallVec;

use super::construct::{Construct, HeldCounts};
use super::erased::ErasedClause;
use super::mapping::Mapping;
use super::section::{HostRange, Section, is_shared};
use super::table::{Counter, Entries, Found};
use super::transfer::Wanted;
use super::{fault, losses};
use crate::{ErrorKind, Result};

/// Up to this many clauses, comparing each pair is quicker than sorting.
const FEW: usize = 8;

/// A clause that leaves a mapping.
struct Leaver<'a> {
    clause: &'a ErasedClause,
    mapping: &'a Arc<Mapping>,
    /// In the first of a mapping's leavers: whether its results have been seen to.
    is_settled: bool,
}

impl Leaver<'_> {
    #[inline]
    fn is_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.mapping, other.mapping)
    }
}

/// By how much `clause` lowers `counter`.
#[inline]
fn weight(clause: &ErasedClause, counter: Counter) -> usize {
    match clause.finalizes && counter == Counter::Dynamic {
        true => usize::MAX,
        false => 1,
    }
}

/// The usual case: if no clause has anything to do but lower a count, lowers them and gives true.
#[inline]
fn release_if_held(
    entries: &mut Entries,
    clauses: &[ErasedClause],
    mappings: &[Option<Arc<Mapping>>],
    counter: Counter,
) -> bool {
    let is_held = |(clause, mapping): (&ErasedClause, &Option<Arc<Mapping>>)| {
        let Some(mapping) = mapping else { return true };
        let sharing = (mappings.iter().flatten()).filter(|other| Arc::ptr_eq(other, mapping));
        !clause.always && !clause.finalizes && !entries.would_end(mapping, counter, sharing.count())
    };
    let are_held = clauses.len() <= FEW && clauses.iter().zip(mappings).all(is_held);
    if are_held {
        (mappings.iter().flatten()).for_each(|mapping| entries.release(mapping, counter, 1));
    }
    are_held
}

impl Construct<'_> {
    /// Lowers dynamic counts. After an error, they are as they were.
    ///
    /// # Safety
    /// As for [`leave`](Self::leave).
    pub(super) unsafe fn exit(&mut self, clauses: &[ErasedClause]) -> Result<()> {
        let mut mappings = SmallVec::<[_; 4]>::new();
        let mut entries = self.table.lock()?;
        for clause in clauses {
            mappings.push(self.find_to_exit(&mut entries, &clause.host)?);
        }
        let mappings = mappings.as_mut_slice();
        if mappings.iter().all(Option::is_some)
            && release_if_held(&mut entries, clauses, mappings, Counter::Dynamic)
        {
            return Ok(());
        }
        let mut absent = SmallVec::<[_; 4]>::new();
        for (clause, mapping) in clauses.iter().zip(&mut *mappings) {
            if mapping.is_none() {
                absent.push(clause);
            }
            mapping.take_if(|mapping| entries.count(mapping, Counter::Dynamic) == 0);
        }
        drop(entries);
        (absent.iter()).try_for_each(|clause| self.check_absent(clause))?;
        // SAFETY: the caller keeps the clauses' memory borrowed as they say until `copy` has ended.
        unsafe { self.release(clauses, mappings, Counter::Dynamic) }?;
        for clause in absent {
            let holds = weight(clause, Counter::Dynamic);
            self.table.lock()?.unmirrored.exit(&clause.host, holds);
        }
        Ok(())
    }

    #[inline]
    fn find_to_exit(
        &self,
        entries: &mut Entries,
        host: &HostRange,
    ) -> Result<Option<Arc<Mapping>>> {
        if host.size > 0 {
            return Ok(match entries.find(self.site, host)? {
                Found::Present(mapping) => Some(mapping),
                Found::Absent(_) => None,
            });
        }
        // A `Vec` that was emptied after its `enter` still starts where its mapping does.
        let was_entered_empty = entries.unmirrored.was_entered_empty(host.address);
        Ok((entries.starting_at(host.address)).filter(|_| !was_entered_empty))
    }

    /// Fails if `clause`, whose data has no mapping, is to download results that have been lost.
    #[cold]
    fn check_absent(&self, clause: &ErasedClause) -> Result<()> {
        let host = &clause.host;
        if host.size == 0 {
            return Ok(());
        }
        let moved = losses::check(self.site, host);
        if clause.discards {
            return Ok(());
        }
        moved?;
        match clause.downloads && !clause.is_unified && !is_shared(host) {
            true => losses::check_replaced(self.site, host),
            false => Ok(()),
        }
    }

    /// Ends a region. It releases `holds` even after an error.
    ///
    /// # Safety
    /// The clauses' memory is borrowed until `copy` has ended, and exclusively if they download. No
    /// earlier copy is still writing that of a clause which neither downloads nor discards.
    #[inline]
    pub(super) unsafe fn leave(
        &mut self,
        clauses: &[ErasedClause],
        mut holds: HeldCounts,
    ) -> Result<()> {
        let (mappings, counter) = (holds.mappings.as_slice(), holds.counter);
        if !release_if_held(&mut *self.table.lock()?, clauses, mappings, counter) {
            // SAFETY: the caller keeps the clauses' memory borrowed as they say until `copy` has ended.
            unsafe { self.release(clauses, mappings, counter) }?;
        }
        holds.mappings.clear();
        Ok(())
    }

    /// Sees to the results of the mappings that end, and then, if all went well, lowers the counts.
    ///
    /// # Safety
    /// As for [`leave`](Self::leave).
    #[inline(never)]
    unsafe fn release(
        &mut self,
        clauses: &[ErasedClause],
        mappings: &[Option<Arc<Mapping>>],
        counter: Counter,
    ) -> Result<()> {
        let mut leavers = SmallVec::<[Leaver; 4]>::new();
        let mut outcome = Ok(());
        for (clause, mapping) in clauses.iter().zip(mappings) {
            let Some(mapping) = mapping else { continue };
            if clause.downloads && clause.always {
                // SAFETY: the caller has this clause's memory to itself until `copy` has ended.
                outcome = outcome.and(unsafe { self.download(clause, mapping) });
            }
            leavers.push(Leaver {
                clause,
                mapping,
                is_settled: false,
            });
        }
        let leavers = leavers.as_mut_slice();
        leavers.sort_unstable_by_key(|leaver| leaver.mapping.host.address);
        // Other threads change the counts during a download, so each round looks at them anew.
        loop {
            let mut entries = self.table.lock()?;
            let mut groups = leavers.chunk_by_mut(Leaver::is_with);
            let due = groups.find(|group| !group[0].is_settled && is_due(&entries, group, counter));
            let Some(group) = due else {
                outcome?;
                for leaver in leavers {
                    entries.release(leaver.mapping, counter, weight(leaver.clause, counter));
                }
                return Ok(());
            };
            let rest = groups.filter(|it| !it[0].is_settled && is_due(&entries, it, counter));
            let due: SmallVec<[_; 4]> = [group].into_iter().chain(rest).collect();
            drop(entries);
            for group in due {
                group[0].is_settled = true;
                // SAFETY: the caller keeps the clauses' memory borrowed as they say.
                outcome = outcome.and(unsafe { self.settle(group) });
            }
        }
    }

    /// Downloads what the last `leavers` of a mapping ask for, and fails if that leaves results which
    /// they do not give up.
    ///
    /// # Safety
    /// As for [`leave`](Self::leave).
    #[inline(never)]
    unsafe fn settle(&mut self, leavers: &[Leaver]) -> Result<()> {
        let (mapping, mut outcome) = (leavers[0].mapping, Ok(()));
        let clauses = || leavers.iter().map(|leaver| leaver.clause);
        for clause in clauses().filter(|clause| clause.downloads && !clause.always) {
            // SAFETY: the caller has this clause's memory to itself until `copy` has ended.
            outcome = outcome.and(unsafe { self.download(clause, mapping) });
        }
        if outcome.is_err() || clauses().any(|clause| clause.discards) {
            return outcome;
        }
        let lost = |part| Err(fault::lost_results(self.site, part, mapping));
        let mut unnamed = mapping.lock(&mapping.host).results().clone();
        clauses().for_each(|clause| unnamed.remove(clause.host.bytes()));
        if let Some(part) = unnamed.iter().next() {
            return lost(part);
        }
        // A kernel need not change all that it was given to write, and then nothing is lost.
        for clause in clauses().filter(|clause| !clause.downloads) {
            for part in mapping.possible_results(&clause.host) {
                // SAFETY: the part lies in this clause's memory, which no copy is writing.
                if !unsafe { mapping.agrees_with_host(self.queue, &self.call()?, part.clone()) }? {
                    return lost(part);
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The clause's memory is borrowed exclusively until `copy` has ended.
    unsafe fn download(&mut self, clause: &ErasedClause, mapping: &Mapping) -> Result<()> {
        if clause.host.size == 0 {
            return Ok(());
        }
        let (call, section) = (self.call()?, Section::whole(clause.host));
        // SAFETY: the fence goes in `copy`, until whose end the caller keeps the memory.
        match unsafe { mapping.download(self.queue, &call, &section, Wanted::Results, self.timing) }
        {
            Ok(fence) => self.copy = fence,
            // The buffer has values of its own, and its clause downloads without being asked.
            Err(error) if clause.is_unified && error.kind() == ErrorKind::NeverWritten => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Whether the `leavers` of one mapping end it, and have a download or results to see to.
#[inline]
fn is_due(entries: &Entries, leavers: &[Leaver], counter: Counter) -> bool {
    let (mapping, clauses) = (leavers[0].mapping, || leavers.iter().map(|it| it.clause));
    let holds = clauses().fold(0, |sum: usize, it| sum.saturating_add(weight(it, counter)));
    entries.would_end(mapping, counter, holds)
        && (clauses().any(|clause| clause.downloads)
            || !clauses().any(|clause| clause.discards)
                && (mapping.is_exposed() || mapping.has_results()))
}
