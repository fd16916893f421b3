//! A staged copy that is queued whole, so that it needs nothing more from its caller.
//!
//! Each chunk is a DMA and a stream callback that copies it on the CPU. A callback waits for nothing
//! and calls no driver function, so it cannot deadlock. The copy is then ordinary stream work: what
//! cudarc, cuBLAS or a slice's drop puts on the stream afterwards comes after it.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys;

use super::ring::{self, Lane, SLOTS};
use super::{Method, copy_on_host, crew, for_each_piece, shuttle};
use crate::order::{Epilogue, Gpu, Stream};
use crate::transfer::dma::{self, Held};
use crate::transfer::path::STAGING_THRESHOLD;
use crate::transfer::queue::Queue;
use crate::transfer::shape::{Direction, Tape};
use crate::{Result, driver};

/// A callback costs the stream some 60 µs, which a smaller chunk does not earn back.
const SMALLEST_CHUNK: usize = 2 << 20;
/// The largest chunk of a copy that is queued behind another.
const SERIES_CHUNK: usize = 8 << 20;
/// A copy up to this size has pinned memory of its own rather than a lane.
const OWN_SLOT: usize = 1 << 20;
/// With this many copies queued on a lane, the next call waits for the oldest.
const MOST_BACKLOG: usize = 16;

/// The host end of a queued copy.
pub(in crate::transfer) enum HostEnd {
    /// Other queued work may use it, so the CPU may touch it only in the stream's order.
    Shared,
    /// Nothing else uses it until the copy's fence has passed. A small copy can then do without a
    /// callback: the caller reads a source at once, and an epilogue fills a destination.
    Exclusive(Option<Epilogue>),
}

/// Queues `tape` on `queue`. False, with nothing queued, if there is no staging memory to be had at
/// once.
///
/// # Safety
/// The tape's memory stays valid and borrowed, and `held` alive, until the queue's stream has passed
/// this point and the epilogue, if any, has run. The context is current.
pub(in crate::transfer) unsafe fn queue(
    queue: &Queue,
    tape: Tape,
    direction: Direction,
    held: &mut Held,
    host: &mut HostEnd,
) -> Result<bool> {
    let (stream, len) = (queue.line(), tape.len());
    let mut copy = Chunks {
        tape: Arc::new(tape),
        direction,
        method: Method::quickest(direction, len),
    };
    if len >= STAGING_THRESHOLD {
        crew::size();
    }
    if len <= OWN_SLOT {
        let Some(slot) = held.pin(len) else {
            return Ok(false);
        };
        // SAFETY: by the caller's promise, and the slot is this copy's alone.
        return unsafe { copy.queue_small(stream, slot, held, host) }.map(|()| true);
    }
    let Some(mut taken) = ring::take_to_stream(stream) else {
        return Ok(false);
    };
    let lane = taken.lane();
    if !lane.is_free() && lane.backlog.len() >= MOST_BACKLOG {
        lane.backlog[0].wait()?;
        lane.backlog.pop_front();
    }
    if let Some(last) = lane.backlog.back() {
        stream.wait_for(last)?;
        // In a pipeline, it is the CPU that runs short.
        copy.method = Method::STREAMING;
    }
    // SAFETY: by the caller's promise, and the stream is behind the lane's earlier copies.
    let queued = unsafe { copy.queue_through(lane, queue, held) }.and_then(|()| stream.fence());
    lane.backlog
        .push_back(queued.inspect_err(|_| drop(stream.synchronize()))?);
    Ok(true)
}

/// Queues a copy between two host ranges.
///
/// # Safety
/// Both stay valid and borrowed until `stream` has passed this point.
pub(in crate::transfer) unsafe fn queue_on_host(stream: &Stream, tape: Tape) -> Result<()> {
    if tape.len() >= STAGING_THRESHOLD {
        crew::size();
    }
    // SAFETY: by the caller's promise.
    queue_callback(stream, move || unsafe { copy_on_host(&tape) })
}

struct Chunks {
    tape: Arc<Tape>,
    direction: Direction,
    method: Method,
}

impl Chunks {
    /// # Safety
    /// As for [`queue_chunk`](Self::queue_chunk).
    unsafe fn queue_small(
        &self,
        stream: &Stream,
        slot: (u64, u64),
        held: &mut Held,
        host: &mut HostEnd,
    ) -> Result<()> {
        let all = 0..self.tape.len();
        let HostEnd::Exclusive(epilogue) = host else {
            // SAFETY: by the caller's promise.
            return unsafe { self.queue_chunk(stream, all, slot, held) };
        };
        // SAFETY: by the caller's promise.
        let on_cpu = unsafe { self.on_cpu(all.clone(), slot.0) };
        match self.direction {
            Direction::Up => on_cpu(),
            Direction::Down => *epilogue = Some(Box::new(on_cpu)),
        }
        // SAFETY: by the caller's promise.
        unsafe { self.queue_dma(stream, all, slot.1, held) }
    }

    /// The CPU's half of one chunk.
    ///
    /// # Safety
    /// When it is called, the tape's memory and the slot are valid, and this chunk's alone.
    unsafe fn on_cpu(&self, chunk: Range<usize>, slot: u64) -> impl FnOnce() + Send + use<> {
        let (tape, direction, method) = (self.tape.clone(), self.direction, self.method);
        move || {
            for_each_piece(chunk.clone(), method.helpers, |piece| {
                let place = slot + (piece.start - chunk.start) as u64;
                // SAFETY: by the caller's promise, and the pieces are disjoint.
                unsafe { shuttle(&tape, piece, place, direction, method.stores) };
            });
        }
    }

    /// Gives each slot of the lane a stream of its own, so that one slot's callback runs beside
    /// another's DMA.
    ///
    /// # Safety
    /// As for [`queue`], and the queue's stream is behind all other uses of the lane.
    unsafe fn queue_through(&self, lane: &mut Lane, queue: &Queue, held: &mut Held) -> Result<()> {
        let (stream, len) = (queue.line(), self.tape.len());
        let slot_size = lane.size / SLOTS;
        // Behind another copy, this one has no start to speed up, and few chunks cost least.
        let is_in_series = !lane.backlog.is_empty();
        let chunk_size = (if is_in_series {
            SERIES_CHUNK.min(len / 2)
        } else {
            len / 16
        })
        .max(SMALLEST_CHUNK)
        .next_multiple_of(4096)
        .min(slot_size);
        // Each chunk takes the next part of its slot, for the reason that the cursor is there.
        let mut place = |index: usize| {
            let slot = index % SLOTS;
            if slot == 0 {
                let next = lane.cursor + chunk_size;
                lane.cursor = if next + chunk_size <= slot_size {
                    next
                } else {
                    0
                };
            }
            lane.addresses(slot * slot_size + lane.cursor)
        };
        if len <= chunk_size {
            // SAFETY: by the caller's promise.
            return unsafe { self.queue_chunk(stream, 0..len, place(0), held) };
        }
        let sides = &queue.side_streams()?[..len.div_ceil(chunk_size).min(SLOTS)];
        let mut fork_and_join = || {
            let start = stream.fence()?;
            sides.iter().try_for_each(|side| side.wait_for(&start))?;
            for (index, offset) in (0..len).step_by(chunk_size).enumerate() {
                let (side, slot) = (&sides[index % SLOTS], place(index));
                // SAFETY: by the caller's promise, and the slot's uses are in order on its stream.
                unsafe {
                    self.queue_chunk(side, offset..len.min(offset + chunk_size), slot, held)
                }?;
            }
            sides
                .iter()
                .try_for_each(|side| stream.wait_for(&side.fence()?))
        };
        fork_and_join().inspect_err(|_| sides.iter().for_each(|side| drop(side.synchronize())))
    }

    /// Queues both halves of one chunk, which passes through the slot at these host and GPU addresses.
    ///
    /// # Safety
    /// As for [`queue`], and the slot is this chunk's until `stream` has passed this point.
    unsafe fn queue_chunk(
        &self,
        stream: &Stream,
        bytes: Range<usize>,
        (slot, slot_on_gpu): (u64, u64),
        held: &mut Held,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        let on_cpu = unsafe { self.on_cpu(bytes.clone(), slot) };
        // SAFETY: by the caller's promise.
        let on_link = || unsafe { self.queue_dma(stream, bytes, slot_on_gpu, held) };
        match self.direction {
            Direction::Up => queue_callback(stream, on_cpu).and_then(|()| on_link()),
            Direction::Down => on_link().and_then(|()| queue_callback(stream, on_cpu)),
        }
    }

    /// # Safety
    /// As for [`queue_chunk`](Self::queue_chunk).
    unsafe fn queue_dma(
        &self,
        stream: &Stream,
        bytes: Range<usize>,
        slot: u64,
        held: &mut Held,
    ) -> Result<()> {
        let shapes = self.tape.through_slot(bytes, slot, self.direction);
        // SAFETY: by the caller's promise.
        (shapes.iter()).try_for_each(|shape| unsafe { dma::direct(stream, shape, held) })
    }
}

fn queue_callback<F: FnOnce() + Send + 'static>(stream: &Stream, body: F) -> Result<()> {
    unsafe extern "C" fn call<F: FnOnce()>(data: *mut c_void) {
        let _no_driver = driver::forbid_on_this_thread();
        // SAFETY: this is the box made below, and the driver calls back at most once.
        let (gpu, body) = *unsafe { Box::from_raw(data.cast::<(&Gpu, F)>()) };
        gpu.unless_dead(body);
    }

    let data = Box::into_raw(Box::new((stream.gpu(), body)));
    // SAFETY: `call` takes the box over.
    let queued = unsafe { sys::cuLaunchHostFunc(stream.raw(), Some(call::<F>), data.cast()) };
    queued.result().map_err(|error| {
        // SAFETY: nothing was queued, so the box is still ours.
        drop(unsafe { Box::from_raw(data) });
        error.into()
    })
}
