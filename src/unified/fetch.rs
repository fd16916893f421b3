//! Makes new extents.

use std::ptr;
use std::sync::Arc;

use super::buffer::{Locked, Side};
use super::evict::Search;
use super::extent::{Extent, Resident};
use super::hold::{Need, Target};
use super::pager::{History, Listing, Pager, Wish};
use super::transfer::Reason;
use super::{Offsets, covers, size_of_span};
use crate::base::RangeSet;
use crate::gpu::{DeviceMemory, budget, no_room};
use crate::profile::Cause;
use crate::{Error, ErrorKind, Queue, Result};

/// Extents start at multiples of this, as the driver's blocks do. So a view is aligned alike in all.
const ALIGNMENT: u64 = 256;
/// A buffer of up to one part in this many of a GPU gets one extent, if that evicts nothing.
const SMALL_SHARE: usize = 4;

/// The smallest extent for `span`.
pub(super) fn aligned(span: &Offsets) -> Offsets {
    span.start / ALIGNMENT * ALIGNMENT..span.end
}

/// A call that needs a new extent.
pub(super) struct Fetch<'a> {
    pub(super) target: &'a Target<'a>,
    /// The extents that it holds already.
    pub(super) held: &'a [Option<Arc<Resident>>],
    pub(super) is_last_resort: bool,
}

impl Fetch<'_> {
    /// Makes and holds an extent that has room for `need`.
    pub(super) fn extent_for(&self, need: &Need) -> Result<Arc<Resident>> {
        let (buffer, gpu, span) = (need.buffer, self.target.gpu, aligned(&need.span));
        if buffer.element.align() as u64 > ALIGNMENT {
            let message =
                format!("device memory is aligned to {ALIGNMENT} bytes, and the type needs more");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (pager, ceiling) = (Pager::of(gpu), budget::ceiling(gpu)?);
        let queue = self.target.queue_for(size_of_span(&span))?;
        let mut state = buffer.lock();
        let (size, capacity) = (state.size, state.capacity);
        // Views that overlap each other would otherwise keep many copies of the same bytes.
        let is_there = |index: usize| ptr::eq(state.extents[index].gpu, gpu);
        let overlaps = state.extents.overlapping(&need.span).any(is_there);
        let is_comfortable = capacity as usize <= ceiling / SMALL_SHARE || overlaps;
        if is_comfortable && !state.was_evicted && !self.is_last_resort && span != (0..capacity) {
            let listing = pager.list(state.histories.get(pager, buffer, 0..size));
            drop(state);
            match DeviceMemory::without_evicting(queue.home(), capacity as usize) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => drop(listing),
                memory => return self.install(need, memory?, listing, &queue),
            }
            state = buffer.lock();
        }
        let listing = pager.list(state.histories.get(pager, buffer, span.clone()));
        drop(state);
        let size = size_of_span(&span);
        let search = Search {
            stream: queue.home(),
            client: self.target.client,
            wish: pager.wish(listing.history(), size),
            newcomer: Some(listing.history()),
            held: self.held,
            is_patient: self.is_last_resort,
        };
        let memory = search.run(|| DeviceMemory::without_evicting(queue.home(), size));
        let memory = memory.map_err(|error| no_room(gpu, size, error))?;
        self.install(need, memory, listing, &queue)
    }

    /// Adds an extent, which takes over from those that lie within it.
    fn install(
        &self,
        need: &Need,
        memory: DeviceMemory,
        listing: Listing,
        queue: &Queue,
    ) -> Result<Arc<Resident>> {
        let mut state = need.buffer.enter(need.access);
        let new = state.add_extent(memory, listing);
        let (resident, span) = (
            state.extents[new].resident.clone(),
            state.extents[new].span.clone(),
        );
        for index in state.extents.near(&span).rev() {
            let old = &state.extents[index];
            if ptr::eq(old.gpu, self.target.gpu) && covers(&span, &old.span) && !old.is_held() {
                let (mut missing, new) = (old.current.clone(), state.extents.index_of(&resident));
                missing.take_common(state.current(Side::Extent(new)));
                state.fill(new, missing, queue, self.target.reason)?;
                state.extents.remove(index);
            }
        }
        Ok(resident)
    }
}

impl Locked<'_> {
    /// Gives its index.
    fn add_extent(&mut self, memory: DeviceMemory, mut listing: Listing) -> usize {
        let (start, size) = (listing.history().span.start, size_of_span(&memory.bytes()));
        listing.note_allocation(size);
        let resident = Arc::new(Resident {
            memory,
            start,
            listing,
        });
        self.extents.insert(Extent {
            span: start..start + size as u64,
            gpu: resident.gpu(),
            current: RangeSet::default(),
            resident,
        })
    }

    /// Whether `span` can be fetched by a call that does not borrow the buffer. Nothing may be writing it:
    /// neither the host, nor work that has been given an address and is not queued yet.
    fn may_fetch_ahead(&mut self, target: &Target, span: &Offsets) -> Result<bool> {
        self.collect_returned_loans()?;
        Ok(!self.host_may_write
            && span.end <= self.size
            && self.extents.covering(target.gpu, span).next().is_none()
            && !(self.extents.overlapping(span)).any(|index| self.extents[index].is_held()))
    }
}

/// Makes the range of `history` resident, if that needs no wait and displaces nothing that is in use.
#[cold]
pub(super) fn ahead(target: &Target, history: Arc<History>, wish: Wish) -> Result<()> {
    let (Some(buffer), span) = (history.buffer.upgrade(), history.span.clone()) else {
        return Ok(());
    };
    let lock_if_due = || match buffer.try_lock() {
        Some(mut state) => (state.may_fetch_ahead(target, &span)).map(|may| may.then_some(state)),
        None => Ok(None),
    };
    if lock_if_due()?.is_none() {
        return Ok(());
    }
    let queue = super::movers::up(target.gpu, target.client)?;
    let listing = Pager::of(target.gpu).list(history);
    let search = Search {
        stream: queue.home(),
        client: target.client,
        wish,
        newcomer: Some(listing.history()),
        held: &[],
        is_patient: false,
    };
    let memory = search.run(|| DeviceMemory::without_evicting(queue.home(), wish.size))?;
    let Some(mut state) = lock_if_due()? else {
        drop(memory);
        return Ok(());
    };
    let index = state.add_extent(memory, listing);
    let (site, cause) = (buffer.site, Cause::FetchAhead);
    let all = RangeSet::default().lacking(std::slice::from_ref(&span));
    state.fill(index, all, &queue, Reason { site, cause })
}
