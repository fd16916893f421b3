//! A staged copy that is queued whole, so that it needs nothing more from its caller.
//!
//! Each chunk is a DMA and a stream callback that copies it on the CPU. A callback waits for nothing
//! and calls no driver function, so it cannot deadlock. The copy is then ordinary stream work: what
//! cudarc, cuBLAS or a slice's drop puts on the stream afterwards comes after it.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys;

use super::memcopy::{self, Stores};
use super::ring::{self, Lane, SLOTS};
use super::{Method, copy_on_host, for_each_piece, goes_alone, queue_dma, shuttle};
use super::{lone, scheduling, slots, workers};
use crate::copy::dma::Scratch;
use crate::copy::queue::Queue;
use crate::copy::shape::{Direction, Tape};
use crate::copy::strategy::WORTH_SHARING;
use crate::error::Named;
use crate::gpu::{Epilogue, Gpu, Stream};
use crate::{Result, driver};

/// A callback costs the stream some 60 µs, which a smaller chunk does not earn back.
const SMALLEST_CHUNK: usize = 2 << 20;
/// From this size, the DMAs of two chunks outlast the callback of a third, so the link never waits.
const AMPLE_CHUNK: usize = 4 << 20;
/// The largest chunk of a copy that is queued behind another.
const SERIES_CHUNK: usize = 8 << 20;
/// About as much as a core can fetch while a small DMA runs.
const LONGEST_PREFETCH: usize = 64 << 10;
/// With this many copies queued on a lane, the next call waits for the oldest.
pub(in crate::copy) const MOST_BACKLOG: usize = 16;

/// Queues `tape` through pinned memory of its own, and does the CPU's half outside the stream's
/// order: an upload's now, and a download's in `epilogue`. False, with nothing queued, if that memory
/// cannot be had.
///
/// # Safety
/// No other work conflicts with the host's side from now on. Both sides stay valid, and `scratch`
/// alive, until `stream` has passed this point and the epilogue has run. The context is current.
pub(in crate::copy) unsafe fn through_slot(
    stream: &Stream,
    tape: Tape,
    direction: Direction,
    scratch: &mut Scratch,
    caller_will_wait: bool,
    epilogue: &mut Option<Epilogue>,
) -> Result<bool> {
    let all = 0..tape.len();
    let slot = match direction {
        Direction::Up => scratch.pin(all.len()),
        Direction::Down => slots::take(all.len(), scratch),
    };
    let Some((slot, slot_on_gpu)) = slot else {
        return Ok(false);
    };
    if direction == Direction::Up && goes_alone(all.len()) {
        // SAFETY: the slot is this copy's alone, and the caller orders the source and keeps the rest.
        return unsafe { lone::queue_upload(stream, &tape, (slot, slot_on_gpu)) }.map(|()| true);
    }
    let mut method = Method::quickest(direction, all.len());
    // SAFETY: the caller keeps the device's side and the slot until the stream has passed.
    let on_link = || unsafe { queue_dma(stream, &tape, direction, all.clone(), slot_on_gpu) };
    if direction == Direction::Up {
        // SAFETY: the slot is this copy's alone, and the caller orders the host's side.
        unsafe { on_cpu(&tape, direction, method, all.clone(), slot) };
        return on_link().map(|()| true);
    }
    on_link()?;
    // A waiting core would idle while the DMA runs, so it fetches a short destination meanwhile.
    if let Some(run) =
        (tape.contiguous()).filter(|run| caller_will_wait && run.len <= LONGEST_PREFETCH)
    {
        memcopy::prefetch_for_writing(run.dst, run.len);
        method.stores = Stores::Cached;
    }
    // SAFETY: the epilogue runs once the DMA has ended, and until then the caller keeps both sides.
    *epilogue = Some(Box::new(move || unsafe {
        on_cpu(&tape, direction, method, all, slot)
    }));
    Ok(true)
}

/// As [`through_slot`], with the CPU's half in a stream callback.
///
/// # Safety
/// The tape's memory stays valid, and `scratch` alive, until `stream` has passed this point. The
/// context is current.
pub(in crate::copy) unsafe fn through_slot_in_order(
    stream: &Stream,
    tape: Tape,
    direction: Direction,
    scratch: &mut Scratch,
) -> Result<bool> {
    let all = 0..tape.len();
    let Some(slot) = scratch.pin(all.len()) else {
        return Ok(false);
    };
    // SAFETY: the caller keeps the tape's memory, and the slot is this copy's alone.
    unsafe { Chunks::new(tape, direction).queue_chunk(stream, all, slot) }.map(|()| true)
}

/// Queues `tape` on `queue`, through a lane. False, with nothing queued, if none is to be had at once.
///
/// # Safety
/// The tape's memory stays valid until the queue's stream has passed this point. The context is current.
pub(in crate::copy) unsafe fn stream(
    queue: &Queue,
    tape: Tape,
    direction: Direction,
) -> Result<bool> {
    let (stream, mut copy) = (queue.home(), Chunks::new(tape, direction));
    scheduling::serve(stream.gpu());
    let Some(mut taken) = ring::take_to_stream(stream, copy.tape.len()) else {
        return Ok(false);
    };
    let lane = taken.lane();
    if !lane.is_free() {
        lane.backlog.shrink_to(MOST_BACKLOG - 1);
    }
    if let Some(last) = lane.backlog.newest() {
        stream.wait_for(last)?;
        // Copies that follow each other are bound by the CPU, so they take the method that costs it least.
        copy.method = Method::STREAMING;
    }
    // SAFETY: the caller keeps the tape's memory, and the stream is behind the lane's earlier copies.
    let queued = unsafe { copy.queue_through(lane, queue) }.and_then(|()| stream.fence());
    // The lane goes back to the ring before the submission sees an error, so it must be free by then.
    (lane.backlog).push(queued.inspect_err(|_| drop(stream.synchronize()))?, 1);
    Ok(true)
}

/// Queues a copy between two host ranges.
///
/// # Safety
/// Both stay valid and borrowed until `stream` has passed this point.
pub(in crate::copy) unsafe fn queue_on_host(stream: &Stream, tape: Tape) -> Result<()> {
    if tape.len() >= WORTH_SHARING {
        workers::start();
    }
    // SAFETY: the callback runs before the stream passes this point, and until then the caller
    // keeps both ranges.
    queue_callback(stream, move || unsafe { copy_on_host(&tape) })
}

struct Chunks {
    tape: Arc<Tape>,
    direction: Direction,
    method: Method,
}

impl Chunks {
    fn new(tape: Tape, direction: Direction) -> Self {
        // A callback must not start threads.
        if tape.len() >= WORTH_SHARING {
            workers::start();
        }
        Self {
            method: Method::quickest(direction, tape.len()),
            tape: Arc::new(tape),
            direction,
        }
    }

    /// Gives each slot of the lane a stream of its own, so that one slot's callback runs beside
    /// another's DMA.
    ///
    /// # Safety
    /// As for [`stream`], and the queue's stream is behind all other uses of the lane.
    unsafe fn queue_through(&self, lane: &mut Lane, queue: &Queue) -> Result<()> {
        let (stream, len) = (queue.home(), self.tape.len());
        let slot_size = lane.chunk_size();
        // Behind another copy, this one has no start to speed up, and few chunks cost least.
        let is_in_series = lane.backlog.newest().is_some();
        let chunk_size = (if is_in_series {
            SERIES_CHUNK.min(len / 2)
        } else {
            // Nothing overlaps the first chunk's one half and the last one's other, so there are several.
            (len / 16).max(AMPLE_CHUNK.min(len / 6))
        })
        .max(SMALLEST_CHUNK)
        .next_multiple_of(4096)
        .min(slot_size);
        // The GPU is slow to write lines that a core still caches, so each chunk takes the next part
        // of its slot.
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
            // SAFETY: the caller keeps the tape's memory, and the stream has the lane to itself.
            return unsafe { self.queue_chunk(stream, 0..len, place(0)) };
        }
        let sides = &queue.chunk_streams()?[..len.div_ceil(chunk_size).min(SLOTS)];
        let mut fork_and_join = || {
            let start = stream.fence()?;
            sides.iter().try_for_each(|side| side.wait_for(&start))?;
            for (index, offset) in (0..len).step_by(chunk_size).enumerate() {
                let (side, slot) = (&sides[index % SLOTS], place(index));
                // SAFETY: the queue's stream joins this one below, and the slot's uses are in order on its stream.
                unsafe { self.queue_chunk(side, offset..len.min(offset + chunk_size), slot) }?;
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
    /// As for [`stream`], and the slot is this chunk's until `stream` has passed this point.
    unsafe fn queue_chunk(
        &self,
        stream: &Stream,
        bytes: Range<usize>,
        (slot, slot_on_gpu): (u64, u64),
    ) -> Result<()> {
        let (tape, direction, method) = (self.tape.clone(), self.direction, self.method);
        let chunk = bytes.clone();
        // SAFETY: it runs in a callback on the stream, where the slot is this chunk's.
        let on_cpu = move || unsafe { on_cpu(&tape, direction, method, chunk, slot) };
        // SAFETY: the caller keeps the tape's memory and the slot until the stream has passed.
        let on_link = || unsafe { queue_dma(stream, &self.tape, direction, bytes, slot_on_gpu) };
        match direction {
            Direction::Up => queue_callback(stream, on_cpu).and_then(|()| on_link()),
            Direction::Down => on_link().and_then(|()| queue_callback(stream, on_cpu)),
        }
    }
}

/// The CPU's half of `chunk`, which passes through `slot`.
///
/// # Safety
/// The tape's memory and the slot are valid, and this chunk's alone.
unsafe fn on_cpu(
    tape: &Tape,
    direction: Direction,
    method: Method,
    chunk: Range<usize>,
    slot: u64,
) {
    for_each_piece(chunk.clone(), method.workers, |piece| {
        let place = slot + (piece.start - chunk.start) as u64;
        // SAFETY: the chunk and the slot are this call's alone, and the pieces are disjoint.
        unsafe { shuttle(tape, piece, place, direction, method.stores) };
    });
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
    // SAFETY: after an error nothing was queued, so the box is still ours.
    (queued.named("cuLaunchHostFunc")).inspect_err(|_| drop(unsafe { Box::from_raw(data) }))
}
