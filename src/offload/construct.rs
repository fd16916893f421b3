//! The two halves of a list of clauses. Data that stays present costs no driver call.

use std::cmp::Reverse;
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use super::lend::Clauses;
use super::mapping::{Claim, Mapping};
use super::section::{HostRange, Section, is_shared};
use super::table::{Counter, Found, Table};
use super::{Site, fault, losses};
use crate::copy::Timing;
use crate::gpu::{Call, Fence};
use crate::profile::Cause;
use crate::{Queue, Result, heap};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum IfAbsent {
    Map,
    Refuse,
    Skip,
}

/// A clause with its types erased.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub(super) host: HostRange,
    pub(super) align: usize,
    pub(super) is_writable: bool,
    pub(super) if_absent: IfAbsent,
    pub(super) uploads: bool,
    /// Only if `is_writable`.
    pub(super) downloads: bool,
    pub(super) zeroes: bool,
    pub(super) always: bool,
    pub(super) finalizes: bool,
}

pub type Requests = SmallVec<[Request; 4]>;

impl Request {
    pub(super) fn new(host: HostRange, if_absent: IfAbsent) -> Self {
        Self {
            host,
            align: 1,
            is_writable: false,
            if_absent,
            uploads: false,
            downloads: false,
            zeroes: false,
            always: false,
            finalizes: false,
        }
    }

    #[inline]
    pub(super) fn all(clauses: impl Clauses) -> Requests {
        let mut requests = Requests::new();
        clauses.list(&mut requests);
        requests
    }
}

/// One count on the mapping of each request that has one. Dropping it releases them.
pub(super) struct Holds {
    table: &'static Table,
    counter: Counter,
    pub(super) mappings: SmallVec<[Option<Arc<Mapping>>; 4]>,
}

impl Holds {
    /// Leaves the counts as they are.
    pub(super) fn keep(mut self) {
        self.mappings.clear();
    }
}

impl Drop for Holds {
    #[inline]
    fn drop(&mut self) {
        if !self.mappings.is_empty()
            && let Ok(mut entries) = self.table.lock()
        {
            for mapping in self.mappings.iter().flatten() {
                entries.release(mapping, self.counter, 1);
            }
        }
    }
}

/// One public call that carries out clauses.
pub(super) struct Construct<'a> {
    queue: &'a Queue,
    pub(super) site: Site,
    table: &'static Table,
    timing: Timing,
    /// The latest copy, whether or not the call went on to fail.
    pub(super) copy: Option<Fence>,
}

impl<'a> Construct<'a> {
    /// With `Timing::Queued`, it must be given one request only.
    #[inline]
    #[track_caller]
    pub(super) fn new(queue: &'a Queue, timing: Timing) -> Self {
        let (site, table) = (Location::caller(), Table::of(queue));
        Self {
            queue,
            site,
            table,
            timing,
            copy: None,
        }
    }

    pub(super) fn call(&self) -> Result<Call<'a>> {
        Ok(self.queue.call()?.on_behalf_of(self.site, Cause::Mapping))
    }

    /// The entering half. After an error, the counts are as they were.
    ///
    /// # Safety
    /// The requests' memory is borrowed until `copy` has ended.
    pub(super) unsafe fn enter(&mut self, requests: &[Request], counter: Counter) -> Result<Holds> {
        let mut holds = Holds {
            table: self.table,
            counter,
            mappings: SmallVec::new(),
        };
        let mut order = SmallVec::<[usize; 4]>::new();
        for index in 0..requests.len() {
            order.push(index);
            holds.mappings.push(None);
        }
        // Clauses may name the same data, and their order must not matter.
        order.sort_unstable_by_key(|&index| {
            let request = &requests[index];
            (
                request.if_absent,
                Reverse(request.host.size),
                !request.uploads,
                !request.zeroes,
            )
        });
        // The mappings that this call has made without an upload, which later clauses may fill.
        let mut blank = SmallVec::<[HostRange; 4]>::new();
        for &index in &order {
            let (request, held) = (&requests[index], &mut holds.mappings[index]);
            // SAFETY: the caller keeps each request's memory borrowed until `copy` has ended.
            if request.host.size > 0 && unsafe { self.hold_or_map(request, counter, held) }? {
                blank.extend((!request.uploads).then_some(request.host));
            } else if let Some(mapping) = held
                && (request.uploads || request.zeroes)
                && (request.uploads && request.always
                    || blank.iter().any(|blank| blank.contains(&request.host)))
            {
                let call = self.call()?;
                // SAFETY: the claim is on this request's memory, which the caller keeps borrowed.
                unsafe { self.fill(&call, request, mapping.claim(Section::whole(request.host))) }?;
            }
        }
        Ok(holds)
    }

    /// Puts the mapping of `request` in `held` once it is counted, and tells whether it is new.
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    unsafe fn hold_or_map(
        &mut self,
        request: &Request,
        counter: Counter,
        held: &mut Option<Arc<Mapping>>,
    ) -> Result<bool> {
        let host = &request.host;
        let mut entries = self.table.lock()?;
        let stale = match entries.find(self.site, host)? {
            Found::Present(mapping) => {
                self.watch(&mapping, counter, host)?;
                entries.hold(held.insert(mapping), counter);
                return Ok(false);
            }
            Found::Absent(stale) => stale,
        };
        drop(entries);
        losses::check(self.site, host)?;
        if request.if_absent == IfAbsent::Skip || is_shared(host) {
            return Ok(false);
        }
        if request.if_absent == IfAbsent::Refuse {
            let ordinal = self.queue.ordinal();
            return Err(fault::absent(self.site, host, ordinal, stale.as_deref()));
        }

        let call = self.call()?;
        let new = Arc::new(Mapping::new(self.queue, &call, *host)?);
        self.watch(&new, counter, host)?;
        // Claimed before other threads can find it, so that they wait for its contents.
        let claim = new.claim(Section::whole(*host));
        let mut entries = self.table.lock()?;
        if let Found::Present(winner) = entries.find(self.site, host)? {
            self.watch(&winner, counter, host)?;
            entries.hold(held.insert(winner), counter);
            return Ok(false);
        }
        entries.insert(new.clone());
        entries.hold(held.insert(new.clone()), counter);
        drop(entries);
        // SAFETY: the claim is on the request's memory, which the caller keeps borrowed.
        unsafe { self.fill(&call, request, claim) }.map(|()| true)
    }

    /// Gives the mirror of `request` the contents that it asks for, if any.
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    unsafe fn fill(&mut self, call: &Call, request: &Request, claim: Claim) -> Result<()> {
        if request.uploads {
            // SAFETY: the fence goes in `copy`, until whose end the caller keeps the memory.
            self.copy = unsafe { claim.upload(self.queue, call, self.timing) }?;
        } else if request.zeroes {
            claim.fill_with_zeros(call)?;
        }
        Ok(())
    }

    /// A dynamic count outlives its borrow, so the allocator has to tell of the block's end.
    fn watch(&self, mapping: &Mapping, counter: Counter, host: &HostRange) -> Result<()> {
        if counter == Counter::Dynamic && mapping.watch.get().is_none() {
            let watch = heap::watch(mapping.host.address as usize);
            let _ = (mapping.watch).set(watch.ok_or_else(|| fault::untracked(self.site, host))?);
        }
        Ok(())
    }

    /// The leaving half, for dynamic counts. After an error, the counts are as they were.
    ///
    /// # Safety
    /// As for [`leave`](Self::leave).
    pub(super) unsafe fn exit(&mut self, requests: &[Request]) -> Result<()> {
        let mut mappings = SmallVec::<[_; 4]>::new();
        let mut entries = self.table.lock()?;
        for Request { host, .. } in requests {
            let found = (host.size > 0).then(|| entries.find(self.site, host));
            mappings.push(match found.transpose()? {
                Some(Found::Present(mapping)) => {
                    (entries.count(&mapping, Counter::Dynamic) > 0).then_some(mapping)
                }
                _ => None,
            });
        }
        drop(entries);
        for (request, mapping) in requests.iter().zip(&mappings) {
            if mapping.is_none() && request.host.size > 0 {
                let checked = losses::check(self.site, &request.host);
                // Leaving without a download gives the results up.
                if request.downloads {
                    checked?;
                }
            }
        }
        // SAFETY: the caller has the memory of the downloads to itself until `copy` has ended.
        unsafe { self.release(requests, &mappings, Counter::Dynamic) }
    }

    /// The leaving half of a region. It releases `holds` even after an error.
    ///
    /// # Safety
    /// The memory of the requests that download is borrowed exclusively until `copy` has ended.
    pub(super) unsafe fn leave(&mut self, requests: &[Request], holds: Holds) -> Result<()> {
        // SAFETY: the caller has the memory of the downloads to itself until `copy` has ended.
        unsafe { self.release(requests, &holds.mappings, holds.counter) }.map(|()| holds.keep())
    }

    /// Makes the downloads that are due, and then, if they all went well, lowers the counts.
    ///
    /// # Safety
    /// As for [`leave`](Self::leave).
    unsafe fn release(
        &mut self,
        requests: &[Request],
        mappings: &[Option<Arc<Mapping>>],
        counter: Counter,
    ) -> Result<()> {
        let held = || {
            let pairs = requests.iter().zip(mappings);
            pairs.filter_map(|(request, mapping)| Some((request, mapping.as_ref()?)))
        };
        let weight = |request: &Request| match request.finalizes && counter == Counter::Dynamic {
            true => usize::MAX,
            false => 1,
        };
        let holds_on = |mapping| {
            let own = held().filter(|(_, other)| Arc::ptr_eq(other, mapping));
            own.fold(0, |sum: usize, (request, _)| {
                sum.saturating_add(weight(request))
            })
        };
        let mut waiting = SmallVec::<[_; 4]>::new();
        (held().filter(|(request, _)| request.downloads)).for_each(|pair| waiting.push(pair));
        let mut outcome = Ok(());
        // Other threads change the counts during a download, so each round looks at them anew.
        loop {
            let mut entries = self.table.lock()?;
            let due = waiting.iter().position(|&(request, mapping)| {
                request.always || entries.would_end(mapping, counter, holds_on(mapping))
            });
            let Some(due) = due else {
                outcome?;
                held().for_each(|(request, mapping)| {
                    entries.release(mapping, counter, weight(request))
                });
                return Ok(());
            };
            drop(entries);
            let (request, mapping) = waiting.remove(due);
            let copied = self.call().and_then(|call| {
                // SAFETY: the fence goes in `copy`, until whose end the caller keeps the memory.
                unsafe {
                    mapping.download(
                        self.queue,
                        &call,
                        &Section::whole(request.host),
                        self.timing,
                    )
                }
            });
            outcome = outcome.and(copied.map(|fence| self.copy = fence));
        }
    }
}
