//! A staged copy that its caller drives: it alone talks to the driver, and copies when that is idle.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::memcopy::Stores;
use super::ring::{self, Lane};
use super::workers::{self, Pause, Posted};
use super::{
    Flow, Method, piece_size, populate, queue_dma, scheduling, shuttle, shuttle_file, sink,
};
use crate::copy::shape::{Direction, Tape};
use crate::gpu::{Fence, Stream};
use crate::{Error, Result};

/// DMAs in flight. More would only make each smaller.
const DEPTH: usize = 3;
/// A smaller DMA is sent only when the link would otherwise be idle.
const SMALLEST_DMA: usize = 256 << 10;
/// Shared stores use only this much of a lane, which the shared cache then keeps.
const SHARED_WINDOW: usize = 12 << 20;
/// Reads of this size are as quick as any, however the page cache holds the file.
const LONGEST_READ: usize = 1 << 20;
/// A copy that has moved this much gives its lane to one that waits.
const TURN: usize = 128 << 20;

/// Copies `tape` behind the stream's work, and waits. `progress` gets the bytes done so far.
/// False, with nothing done, if there is no staging memory.
///
/// # Safety
/// The tape's memory is valid, and borrowed for this direction. The context is current.
pub(in crate::copy) unsafe fn drive(
    stream: &Stream,
    tape: &Tape,
    flow: Flow,
    progress: &mut dyn FnMut(usize),
) -> Result<bool> {
    scheduling::serve(stream.gpu());
    if let (Flow::Memory(Direction::Down), Some(run)) = (flow, tape.contiguous()) {
        populate::if_fresh(run.dst as usize, run.len);
    }
    stream.synchronize()?;
    let mut done = 0;
    while done < tape.len() {
        let Some(mut taken) = ring::take(tape.len() - done) else {
            // The caller starts again by another path, which writes the same bytes.
            return Ok(false);
        };
        // SAFETY: the caller has borrowed the tape's memory, and the lane is this call's.
        done = unsafe { take_turn(stream, tape, done, flow, taken.lane(), progress) }?;
    }
    Ok(true)
}

/// Where the pieces of a tape lie in a lane.
struct Grid {
    /// The part of the tape that is left to copy.
    bytes: Range<usize>,
    piece_size: usize,
    /// The bytes that piece 0 leaves free at the start of its place.
    lead: usize,
    /// The pieces that the lane holds, and the place of piece 0 among them.
    places: usize,
    first_place: usize,
}

impl Grid {
    fn count(&self) -> usize {
        (self.lead + self.bytes.len()).div_ceil(self.piece_size)
    }

    fn offset(&self, piece: usize) -> usize {
        let before = (piece * self.piece_size).saturating_sub(self.lead);
        self.bytes.end.min(self.bytes.start + before)
    }

    fn place(&self, piece: usize) -> usize {
        (self.first_place + piece) % self.places
    }

    fn offset_in_lane(&self, piece: usize) -> usize {
        self.place(piece) * self.piece_size + if piece == 0 { self.lead } else { 0 }
    }

    fn pieces_in(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.piece_size)
    }
}

/// Copies from `start` on, until the end or until another copy should have the lane. Tells how far
/// it got.
///
/// # Safety
/// As for [`drive`].
unsafe fn take_turn(
    stream: &Stream,
    tape: &Tape,
    start: usize,
    flow: Flow,
    lane: &mut Lane,
    progress: &mut dyn FnMut(usize),
) -> Result<usize> {
    let (piece_size, stores, workers) = match flow {
        Flow::Memory(direction) => {
            let Method { stores, workers } = Method::quickest(direction, tape.len());
            (
                piece_size(tape.len()),
                stores,
                workers::worth_waking(tape.len(), workers),
            )
        }
        Flow::Load(_) | Flow::Save(_) => {
            let longest = match flow {
                Flow::Save(_) => sink::HUGE_PAGE,
                _ => LONGEST_READ,
            };
            let most = longest.min(lane.chunk_size());
            let size = (tape.len() / 64).next_multiple_of(ring::CHUNK_UNIT);
            (
                size.clamp(ring::CHUNK_UNIT, most),
                Stores::Cached,
                usize::MAX,
            )
        }
    };
    let window = match stores {
        Stores::Shared => lane.size.min(SHARED_WINDOW),
        _ => lane.size,
    };
    let grid = Grid {
        bytes: start..tape.len(),
        piece_size,
        lead: match flow {
            Flow::Load(reader) => reader.lead(tape, start..tape.len()),
            Flow::Memory(_) | Flow::Save(_) => 0,
        },
        places: window / piece_size,
        first_place: lane.cursor.div_ceil(piece_size),
    };
    // For each place in use, one more than the last piece that the CPU has finished there.
    let marks: Vec<_> = (0..grid.places.min(grid.count()))
        .map(|_| AtomicUsize::new(0))
        .collect();
    let file_error = OnceLock::new();
    let lane_start = lane.addresses(0).0;
    let work = |piece: usize| {
        let bytes = grid.offset(piece)..grid.offset(piece + 1);
        let slot = lane_start + grid.offset_in_lane(piece) as u64;
        let outcome = match flow {
            // SAFETY: the pipeline opens a piece only while no DMA uses its place.
            Flow::Load(_) | Flow::Save(_) => unsafe { shuttle_file(flow, tape, bytes, slot) },
            Flow::Memory(direction) => {
                // SAFETY: the same goes for memory, whose other side the caller has borrowed.
                unsafe { shuttle(tape, bytes, slot, direction, stores) };
                Ok(())
            }
        };
        match outcome {
            Ok(()) => marks[piece % marks.len()].store(piece + 1, Ordering::Release),
            Err(error) => drop(file_error.set(error)),
        }
    };
    let mut pipeline = Pipeline {
        stream,
        tape,
        direction: flow.direction(),
        grid: &grid,
        lane,
        marks: &marks,
        end: grid.count(),
        copied: 0,
        sent: 0,
        landed: 0,
        in_flight: VecDeque::with_capacity(DEPTH),
    };
    workers::post(&work, workers, |posted| {
        let (mut reported, mut pause) = (0, Pause::default());
        while pipeline.finished() < pipeline.end {
            if let Some(error) = file_error.get() {
                return Err(Error::clone(error));
            }
            // SAFETY: the caller has borrowed the tape's memory, and dropping the pipeline waits for its DMAs.
            match unsafe { pipeline.step(posted) }? || posted.help() {
                true => pause = Pause::default(),
                false => pause.briefly(),
            }
            if pipeline.finished() > reported {
                reported = pipeline.finished();
                progress(grid.offset(reported));
            }
        }
        Ok(())
    })?;
    let end = pipeline.end;
    drop(pipeline);
    lane.cursor = grid.place(end) * piece_size;
    Ok(grid.offset(end))
}

/// The counts are of pieces, from the start of the grid. On the way up, `landed <= sent <= copied`;
/// on the way down, `copied <= landed <= sent`. The ends of that order are at most a lane apart.
struct Pipeline<'a> {
    stream: &'a Stream,
    tape: &'a Tape,
    direction: Direction,
    grid: &'a Grid,
    lane: &'a Lane,
    marks: &'a [AtomicUsize],
    /// Where this turn stops.
    end: usize,
    copied: usize,
    sent: usize,
    landed: usize,
    /// The DMAs between `landed` and `sent`, each with the count that it reaches.
    in_flight: VecDeque<(Fence, usize)>,
}

impl Pipeline<'_> {
    /// The pieces that have reached their destination.
    fn finished(&self) -> usize {
        self.copied.min(self.landed)
    }

    /// The pieces that have, or have had, a place in the lane.
    fn placed(&self) -> usize {
        self.end.min(self.finished() + self.grid.places)
    }

    /// Moves things on as far as it can without waiting, and tells whether it sent a DMA.
    ///
    /// # Safety
    /// As for [`drive`].
    unsafe fn step(&mut self, posted: &Posted) -> Result<bool> {
        let mark = |piece: usize| self.marks[piece % self.marks.len()].load(Ordering::Acquire);
        while mark(self.copied) == self.copied + 1 {
            self.copied += 1;
        }
        while let Some((fence, reached)) = self.in_flight.front()
            && fence.poll()?
        {
            let (before, turn) = (self.landed, self.grid.pieces_in(TURN));
            self.landed = *reached;
            self.in_flight.pop_front();
            if before / turn != self.landed / turn && ring::is_contended() {
                self.end = self.placed();
            }
        }
        posted.open(match self.direction {
            Direction::Up => self.placed(),
            Direction::Down => self.landed,
        });
        let pieces = self.next_dma();
        if !pieces.is_empty() {
            // SAFETY: the caller has borrowed the tape's memory, and no thread is at work on these places.
            unsafe { self.send(pieces.clone()) }?;
        }
        Ok(!pieces.is_empty())
    }

    fn next_dma(&self) -> Range<usize> {
        let (grid, sent) = (self.grid, self.sent);
        let smallest = grid.pieces_in(SMALLEST_DMA);
        let (ready, wanted) = match self.direction {
            Direction::Up => (self.copied, usize::MAX),
            // Short at the start, so that the workers begin early, and at the end, so that they
            // have little left to do when the link falls idle.
            Direction::Down => (self.placed(), sent.min((self.end - sent) / 2).max(smallest)),
        };
        let to_lane_end = grid.places - grid.place(sent);
        let most = wanted
            .min(grid.places.div_ceil(6))
            .min(to_lane_end)
            .min(self.end - sent);
        let count = most.min(ready - sent);
        let worth_sending = count >= smallest.min(most) || self.in_flight.is_empty();
        match worth_sending && self.in_flight.len() < DEPTH {
            true => sent..sent + count,
            false => sent..sent,
        }
    }

    /// # Safety
    /// As for [`drive`], and the places of `pieces` are free for a DMA.
    unsafe fn send(&mut self, pieces: Range<usize>) -> Result<()> {
        let grid = self.grid;
        let (_, slot) = self.lane.addresses(grid.offset_in_lane(pieces.start));
        let bytes = grid.offset(pieces.start)..grid.offset(pieces.end);
        self.sent = pieces.end;
        let Self {
            stream,
            tape,
            direction,
            ..
        } = *self;
        // SAFETY: the pipeline's drop waits for this DMA before the lane or the tape can go.
        unsafe { queue_dma(stream, tape, direction, bytes, slot) }?;
        self.in_flight.push_back((self.stream.fence()?, pieces.end));
        Ok(())
    }
}

impl Drop for Pipeline<'_> {
    /// After an error or a panic, the lane must not go back with a DMA still on it.
    fn drop(&mut self) {
        if self.landed < self.sent {
            let _ = self.stream.synchronize();
        }
    }
}
