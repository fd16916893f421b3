//! Makes ranges resident on a GPU, and keeps them so while their work is being queued.

use std::cmp::Reverse;
use std::sync::Arc;
use std::{ptr, slice};

use smallvec::SmallVec;

use super::buffer::{Buffer, Side};
use super::extent::Resident;
use super::fetch::{self, Fetch, aligned};
use super::movers::{self, Client};
use super::pager::{History, Pager, Wish};
use super::read_ahead::ReadAhead;
use super::transfer::Reason;
use super::{Offsets, covers, size_of_span};
use crate::base::{Bytes, lock};
use crate::gpu::{Access, ByteRange, Call, Gpu, budget};
use crate::profile::Cause;
use crate::{Error, ErrorKind, Queue, Result};

/// A smaller move is over before a second stream would have begun it.
const WORTH_OVERLAPPING: usize = 256 << 10;
/// With no more ranges than this, a call keeps its lists on the stack.
const USUAL: usize = 4;

/// Where ranges are wanted, and for whom. The GPU must be current.
pub(crate) struct Target<'a> {
    pub(super) gpu: &'static Gpu,
    pub(super) client: Client,
    /// The queue that will use them, unless it is a bare stream.
    pub(super) queue: Option<&'a Queue>,
    pub(super) reason: Reason,
}

impl<'a> Target<'a> {
    #[inline]
    pub(crate) fn of(queue: &'a Queue, call: &Call) -> Self {
        let (site, cause) = (call.site(), Cause::Demand);
        Self {
            gpu: call.stream().gpu(),
            client: Client::of(call.stream().raw()),
            queue: Some(queue),
            reason: Reason { site, cause },
        }
    }

    /// The queue on which to bring `size` bytes.
    pub(super) fn queue_for(&self, size: usize) -> Result<Queue> {
        match self.queue.filter(|_| size < WORTH_OVERLAPPING) {
            Some(queue) => Ok(queue.clone()),
            None => movers::up(self.gpu, self.client),
        }
    }
}

/// A range that work is about to use. Its buffer is borrowed as `access` says.
pub(super) struct Need<'a> {
    pub(super) buffer: &'a Buffer,
    /// Not empty.
    pub(super) span: Offsets,
    /// The parts of `span` that are used, unless all of it is.
    pub(super) parts: Option<&'a [Offsets]>,
    pub(super) access: Access,
    /// Whether the work needs the values, as it does unless it overwrites them all.
    pub(super) is_read: bool,
    /// Whether `end_write` is due once the work has been queued.
    pub(super) is_unfinished: bool,
}

impl<'a> Need<'a> {
    #[inline]
    pub(super) fn new(range: &ByteRange<'a>, is_read: bool) -> Self {
        Self {
            buffer: Buffer::of(range).expect("the range is of a `Unified` buffer"),
            span: range.bytes(),
            parts: None,
            access: range.access,
            is_read,
            is_unfinished: false,
        }
    }

    #[inline]
    fn parts(&self) -> &[Offsets] {
        self.parts.unwrap_or(slice::from_ref(&self.span))
    }

    /// Readies and holds an extent that has room for the range, if there is one that `suits`.
    #[inline]
    pub(super) fn hold(
        &mut self,
        target: &Target,
        suits: impl Fn(&Resident) -> bool,
    ) -> Result<Option<Arc<Resident>>> {
        let mut state = self.buffer.enter(self.access);
        let suits = |&index: &usize| suits(&state.extents[index].resident);
        let Some(index) = state.extents.covering(target.gpu, &self.span).find(suits) else {
            return Ok(None);
        };
        let side = Side::Extent(index);
        if self.is_read && !state.has(side, self.parts()) {
            let missing = state.current(side).lacking(self.parts());
            let queue = target.queue_for(missing.iter().map(|span| size_of_span(&span)).sum())?;
            state.fill(index, missing, &queue, target.reason)?;
        }
        if self.access == Access::Write {
            self.is_unfinished = state.begin_write(side, self.parts());
        }
        state.read_ahead = ReadAhead::default();
        Ok(Some(state.extents[index].resident.clone()))
    }
}

/// The ranges of one launch or copy. From [`take`](Self::take) until it is dropped, none is evicted.
#[derive(Default)]
pub(crate) struct Holds<'a> {
    needs: SmallVec<[Need<'a>; USUAL]>,
    held: SmallVec<[Option<Arc<Resident>>; USUAL]>,
}

impl<'a> Holds<'a> {
    /// Adds `range`, which is `Unified` and not empty, and gives its index.
    #[inline]
    pub(crate) fn add(&mut self, range: &ByteRange<'a>, is_read: bool) -> usize {
        self.push(Need::new(range, is_read))
    }

    #[inline]
    pub(super) fn push(&mut self, need: Need<'a>) -> usize {
        self.needs.push(need);
        self.held.push(None);
        self.needs.len() - 1
    }

    /// Holds the ranges that already have device memory, and tells whether all do. That comes first,
    /// so that none of them is evicted for another.
    #[inline]
    pub(super) fn take_resident(&mut self, target: &Target) -> Result<bool> {
        for (need, held) in self.needs.iter_mut().zip(&mut self.held) {
            *held = need.hold(target, |_| true)?;
        }
        Ok(self.held.iter().all(Option::is_some))
    }

    /// Makes every range resident, with the values that it needs queued.
    #[inline]
    pub(crate) fn take(&mut self, target: &Target) -> Result<()> {
        match self.take_resident(target)? {
            true => Ok(()),
            false => self.take_missing(target, true),
        }
    }

    /// As [`take`](Self::take), for a caller that can do without: it waits for no other thread.
    pub(super) fn take_at_once(&mut self, target: &Target) -> Result<()> {
        match self.take_resident(target)? {
            true => Ok(()),
            false => self.take_missing(target, false),
        }
    }

    #[cold]
    fn take_missing(&mut self, target: &Target, insists: bool) -> Result<()> {
        // A range comes before those that lie within it, which then share its extent.
        let mut order: Vec<_> = (0..self.needs.len()).collect();
        order.sort_unstable_by_key(|&index| {
            let Need { buffer, span, .. } = &self.needs[index];
            (ptr::from_ref(*buffer), span.start, Reverse(span.end))
        });
        let mut outer: Vec<_> = order.iter().map(|&index| &self.needs[index]).collect();
        outer.dedup_by(|next, last| {
            ptr::eq(next.buffer, last.buffer) && covers(&last.span, &next.span)
        });
        let total: usize = outer
            .iter()
            .map(|need| size_of_span(&aligned(&need.span)))
            .sum();
        let (ceiling, site) = (budget::ceiling(target.gpu)?, target.reason.site);
        if total > ceiling {
            let (total, ceiling, ordinal) = (Bytes(total), Bytes(ceiling), target.gpu.ordinal());
            let message = format!(
                "{site}: this call names {total} of `Unified` data, and cuheap can have at most \
                 {ceiling} on GPU {ordinal}; pass views of smaller parts, one after another, or raise \
                 CUHEAP_DEVICE_LIMIT if it is set"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        match self.fetch_in(&order, target, false) {
            Err(error) if insists && error.kind() == ErrorKind::OutOfMemory => self.held.fill(None),
            outcome => return outcome,
        }
        let _alone = lock(&Pager::of(target.gpu).last_resort);
        let outcome = self.fetch_in(&order, target, true);
        outcome.map_err(|error| {
            error.context(format_args!(
                "{site}: cannot make {} of `Unified` data resident",
                Bytes(total)
            ))
        })
    }

    /// As a last resort it waits for other threads, and holds no extent that is larger than its range.
    fn fetch_in(&mut self, order: &[usize], target: &Target, is_last_resort: bool) -> Result<()> {
        for &index in order {
            if self.held[index].is_none() {
                let (need, held) = (&mut self.needs[index], &self.held);
                let most = size_of_span(&aligned(&need.span));
                let suits = |resident: &Resident| {
                    !is_last_resort
                        || resident.place().whole.size <= most
                        || held.iter().flatten().any(|held| ptr::eq(&**held, resident))
                };
                self.held[index] = match need.hold(target, suits)? {
                    Some(resident) => Some(resident),
                    None => {
                        let new = Fetch {
                            target,
                            held,
                            is_last_resort,
                        }
                        .extent_for(need)?;
                        need.hold(target, |resident| ptr::eq(resident, &*new))?
                    }
                };
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn resident(&self, index: usize) -> &Arc<Resident> {
        self.held[index].as_ref().expect("the ranges were taken")
    }

    /// The device memory of range `index`.
    #[inline]
    pub(crate) fn range(&self, index: usize) -> ByteRange<'_> {
        let need = &self.needs[index];
        self.resident(index).place().part(&need.span, need.access)
    }

    /// Notes that the work has been queued, lets the ranges go, and fetches what is expected next.
    #[inline]
    pub(crate) fn finish(&mut self, target: &Target) {
        let mut expected: Vec<(Arc<History>, Wish)> = Vec::new();
        for (need, held) in self.needs.iter().zip(&mut self.held) {
            let resident = held.take().expect("the ranges were taken");
            if need.is_unfinished {
                let mut state = need.buffer.lock();
                let side = Side::Extent(state.extents.index_of(&resident));
                state.end_write(side, need.parts());
            }
            expected.extend(resident.listing.note_use(need.access, need.is_read));
        }
        for (history, wish) in expected {
            // Only a guess: a range that is needed is fetched then, and reports any error.
            let _ = fetch::ahead(target, history, wish);
        }
    }
}
