//! Takes extents off a GPU.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::buffer::{Buffer, Locked};
use super::extent::Resident;
use super::movers::Client;
use super::pager::{History, Pager, Wish};
use super::size_of_span;
use super::transfer::Reason;
use crate::base::reclaim::{self, Depth, Request};
use crate::counters::UNIFIED;
use crate::gpu::{Access, Stream};
use crate::profile::Cause;
use crate::{ErrorKind, Kind, Result};

/// How long a call that finds no room waits for other threads' calls to let go of their extents.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_micros(100);

/// A search for room for one allocation on `stream`, whose context must be current.
pub(super) struct Search<'a> {
    pub(super) stream: &'a Stream,
    pub(super) client: Client,
    pub(super) wish: Wish,
    /// The range that the room is for, if it is listed.
    pub(super) newcomer: Option<&'a Arc<History>>,
    /// The extents that the caller holds itself.
    pub(super) held: &'a [Option<Arc<Resident>>],
    /// Whether to wait for other calls. Two calls that held extents and both waited would deadlock.
    pub(super) is_patient: bool,
}

/// How an attempt to evict ended.
enum Attempt {
    Evicted,
    /// Another call is using it, and will soon be done.
    Busy,
    Kept,
}

/// The evictor for all device memory but extents.
pub(super) fn make_room_for_others(
    stream: &Stream,
    size: usize,
    allocate: &mut dyn FnMut() -> Result<u64>,
) -> Result<u64> {
    let search = Search {
        stream,
        client: Client::of(stream.raw()),
        wish: Wish {
            size,
            stale_before: 0,
            is_guess: false,
        },
        newcomer: None,
        held: &[],
        is_patient: true,
    };
    search.run(allocate)
}

impl Search<'_> {
    /// Evicts until `allocate` has room, or nothing is left that can go.
    pub(super) fn run<R>(&self, mut allocate: impl FnMut() -> Result<R>) -> Result<R> {
        let (pager, mut deadline) = (Pager::of(self.stream.gpu()), None);
        // Emptying the caches costs milliseconds, so it is done once before any eviction, and after
        // that only as a last resort.
        let mut has_emptied_caches = false;
        loop {
            let frees = pager.frees();
            let refusal = match allocate() {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                outcome => return outcome,
            };
            let outcome = match has_emptied_caches || pager.has_evicted.load(Relaxed) {
                true => self.evict_one(pager)?,
                false => Attempt::Kept,
            };
            match outcome {
                Attempt::Evicted => {}
                _ if pager.frees() != frees => {}
                _ if self.wish.is_guess => return Err(refusal),
                Attempt::Kept if !has_emptied_caches => {
                    has_emptied_caches = true;
                    reclaim::run(Request {
                        kind: Some(Kind::Device),
                        gpu: Some(self.stream.gpu().ordinal()),
                        bytes: self.wish.size,
                        depth: Depth::Pools,
                    });
                }
                Attempt::Busy
                    if self.is_patient
                        && Instant::now() < *deadline.get_or_insert(Instant::now() + PATIENCE) =>
                {
                    thread::sleep(PAUSE);
                }
                _ => return Err(refusal),
            }
        }
    }

    fn evict_one(&self, pager: &Pager) -> Result<Attempt> {
        let mut outcome = Attempt::Kept;
        for (history, listings) in pager.victims(self.wish) {
            match self
                .evict(&history, listings)
                .map_err(|error| error.context("an eviction failed"))?
            {
                Attempt::Evicted => {
                    pager.has_evicted.store(true, Relaxed);
                    (self.newcomer).inspect(|newcomer| newcomer.note_victim(&history, self.wish));
                    return Ok(Attempt::Evicted);
                }
                Attempt::Busy => outcome = Attempt::Busy,
                Attempt::Kept => {}
            }
        }
        Ok(outcome)
    }

    /// Evicts an extent of `history`, which has this many listings.
    fn evict(&self, history: &Arc<History>, listings: usize) -> Result<Attempt> {
        let is_it = |other: &Arc<History>| Arc::ptr_eq(other, history);
        let buffer = history.buffer.upgrade();
        let Some(mut state) = buffer.as_deref().and_then(Buffer::try_lock) else {
            return Ok(Attempt::Busy);
        };
        state.collect_returned_loans()?;
        // A download could overtake a copy that is being queued into the same bytes of the pages.
        let is_being_filled = state.host_may_write
            && (state.pages.as_ref()).is_some_and(|pages| Arc::strong_count(pages) > 1);
        let (mut kept, mut victim) = (usize::from(self.newcomer.is_some_and(is_it)), None);
        for index in state.extents.near(&history.span) {
            let extent = &state.extents[index];
            let is_own = |held: &Arc<Resident>| Arc::ptr_eq(held, &extent.resident);
            if !is_it(extent.resident.history()) {
                continue;
            } else if !extent.is_held() {
                victim = Some(index).filter(|_| !is_being_filled);
            } else if self.held.iter().flatten().any(is_own)
                || state.is_lent_for_long(&extent.resident)
            {
                kept += 1;
            }
        }
        let Some(index) = victim else {
            return Ok(if kept < listings {
                Attempt::Busy
            } else {
                Attempt::Kept
            });
        };
        let resident = state.evict(index, self.client)?;
        state.was_evicted = true;
        drop(state);
        let Resident {
            memory, listing, ..
        } = resident;
        let freed = memory.give_way(self.stream);
        drop(listing);
        freed.map(|()| Attempt::Evicted)
    }
}

impl Locked<'_> {
    /// Queues a download of what only extent `index` has, and then gives up the extent, which nobody holds.
    fn evict(&mut self, index: usize, client: Client) -> Result<Resident> {
        let extent = &self.extents[index];
        let mut only_here = extent.current.clone();
        only_here.take_common(&self.on_host);
        only_here.take_common(&self.zeros);
        for other in (self.extents.overlapping(&extent.span)).filter(|&other| other != index) {
            only_here.take_common(&self.extents[other].current);
        }
        let (site, cause) = (self.buffer.site, Cause::Eviction);
        self.bring_to_host(only_here, Some(client), Reason { site, cause })?;
        let extent = self.extents.remove(index);
        UNIFIED.evicted.record(size_of_span(&extent.span));
        Ok(Arc::into_inner(extent.resident).expect("nobody holds it"))
    }
}

impl Buffer {
    /// Evicts every extent that nobody holds, and waits until their memory is free. The caller borrows
    /// the buffer.
    pub(super) fn evict(&self) -> Result<()> {
        let (mut state, mut evicted) = (self.enter(Access::Read), Vec::new());
        state.collect_returned_loans()?;
        let client = Client::NO_STREAM;
        for index in (0..state.extents.len()).rev() {
            if !state.extents[index].is_held() {
                evicted.push(state.evict(index, client)?);
            }
        }
        drop(state);
        (evicted.iter()).try_for_each(|resident| resident.place().whole.with(Access::Write).wait())
    }
}
