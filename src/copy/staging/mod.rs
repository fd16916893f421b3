//! Pageable memory at the link's speed: several threads copy it through pinned memory, while the
//! copy engine moves what they have finished.

mod descriptor;
mod lone;
mod memcopy;
mod pipeline;
mod populate;
mod reader;
mod ring;
mod scheduling;
mod sink;
mod slots;
mod streamed;
mod tally;
mod workers;

pub(super) use pipeline::drive;
pub(crate) use populate::ask_for_huge_pages;
pub(super) use reader::Reader;
pub(super) use ring::{SLOTS, wait_for_extra_lane};
pub(super) use sink::Sink;
pub(super) use streamed::{
    MOST_BACKLOG, queue_on_host, stream, through_slot, through_slot_in_order,
};

use std::io;
use std::ops::Range;

use smallvec::SmallVec;

use super::dma;
use super::shape::{Direction, Run, Shape, Tape};
use super::strategy::WORTH_SHARING;
use crate::backing::{self, Ask};
use crate::gpu::Stream;
use crate::{Error, Path, Result};
use memcopy::Stores;

/// What the CPU does with the host's side of a tape.
#[derive(Clone, Copy)]
pub(super) enum Flow<'a> {
    Memory(Direction),
    /// An upload whose source addresses are offsets in this file.
    Load(&'a Reader<'a>),
    /// A download whose destination addresses are offsets in this file.
    Save(&'a Sink<'a>),
}

impl Flow<'_> {
    pub(super) fn direction(self) -> Direction {
        match self {
            Self::Memory(direction) => direction,
            Self::Load(_) => Direction::Up,
            Self::Save(_) => Direction::Down,
        }
    }

    /// Moves bytes between `buffer` and the file at `offset`.
    pub(super) fn transfer(self, buffer: &mut [u8], offset: u64) -> Result<()> {
        match self {
            Self::Load(reader) => reader.read(buffer, offset).map_err(unreadable),
            Self::Save(sink) => sink.write(buffer, offset).map_err(unwritable),
            Self::Memory(_) => unreachable!("memory is shuttled"),
        }
    }
}

/// With streaming stores, this many workers move all that memory and the link can.
const STREAMING_WORKERS: usize = 8;
/// With fewer workers than this, shared stores are the slower kind.
const SHARED_WORKERS: usize = 9;

/// Shared stores gain nothing on a copy that ends before the link is at full speed.
const SHARED_SIZE: usize = 2 << 20;

/// How the CPU does its part of a copy.
#[derive(Clone, Copy)]
struct Method {
    stores: Stores,
    /// How many workers are of use.
    workers: usize,
}

impl Method {
    /// The most bytes for the CPU's time.
    const STREAMING: Self = Self {
        stores: Stores::Streaming,
        workers: STREAMING_WORKERS,
    };

    /// The quickest for a copy of `size` bytes that has the link and the workers to itself.
    fn quickest(direction: Direction, size: usize) -> Self {
        let may_share = size >= SHARED_SIZE && memcopy::can_store_shared();
        match direction {
            Direction::Up if may_share && workers::count() >= SHARED_WORKERS => Self {
                stores: Stores::Shared,
                workers: usize::MAX,
            },
            _ => Self::STREAMING,
        }
    }
}

/// The bytes that a thread takes at a time: few enough that the first DMA starts early.
fn piece_size(total: usize) -> usize {
    (total / 512).next_power_of_two().clamp(32 << 10, 64 << 10)
}

/// Moves `range` of `tape` between the user's memory and staging memory at `slot`.
///
/// # Safety
/// Both are valid, and no other thread or DMA conflicts with this one there.
unsafe fn shuttle(
    tape: &Tape,
    range: Range<usize>,
    slot: u64,
    direction: Direction,
    stores: Stores,
) {
    tape.for_each_run(range, |offset, run| {
        let staged = slot + offset as u64;
        let run = match direction {
            Direction::Up => Run { dst: staged, ..run },
            Direction::Down => Run { src: staged, ..run },
        };
        // SAFETY: the run lies in the two ranges that the caller has to itself.
        unsafe { memcopy::copy(run, stores) };
    });
    memcopy::publish();
}

/// Queues the DMA of `range` of `tape`, between the device and staging memory at `slot`.
///
/// # Safety
/// Both stay valid until `stream` has passed this point.
#[inline]
unsafe fn queue_dma(
    stream: &Stream,
    tape: &Tape,
    direction: Direction,
    range: Range<usize>,
    slot: u64,
) -> Result<()> {
    let shapes = tape.through_slot(range, slot, direction);
    // SAFETY: the shapes join the tape's device memory to the slot, and the caller keeps both.
    (shapes.iter()).try_for_each(|shape| unsafe { dma::direct(stream, shape) })
}

fn unreadable(error: io::Error) -> Error {
    Error::from(error).context("the file could not be read")
}

pub(super) fn unwritable(error: io::Error) -> Error {
    Error::from(error).context("the file could not be written")
}

/// Moves `range` of `tape` between the file of `flow` and staging memory at `slot`.
///
/// # Safety
/// As for [`shuttle`].
unsafe fn shuttle_file(flow: Flow, tape: &Tape, range: Range<usize>, slot: u64) -> Result<()> {
    // Runs that follow each other in the file take one system call.
    let mut stretches = SmallVec::<[(u64, Range<usize>); 4]>::new();
    tape.for_each_run(range.clone(), |at, run| {
        let offset = run.host(flow.direction());
        match stretches.last_mut() {
            Some((start, place)) if *start + place.len() as u64 == offset => place.end += run.len,
            _ => stretches.push((offset, at..at + run.len)),
        }
    });
    // SAFETY: this part of the slot is the caller's alone. Staging memory is mapped, so its bytes have
    // values.
    let buffer = unsafe { std::slice::from_raw_parts_mut(slot as *mut u8, range.len()) };
    (stretches.into_iter())
        .try_for_each(|(offset, place)| flow.transfer(&mut buffer[place], offset))
}

/// Copies pageable memory behind the stream's work, waits, and tells which path that took.
///
/// # Safety
/// The tape's memory is valid, and borrowed for this direction. The context is current.
pub(super) unsafe fn copy_and_wait(
    stream: &Stream,
    tape: &Tape,
    direction: Direction,
) -> Result<Path> {
    // SAFETY: the caller has borrowed the tape's memory, and both ways wait for their copies.
    let is_staged = unsafe {
        (goes_alone(tape.len()) && lone::copy(stream, tape, direction)?)
            || drive(stream, tape, Flow::Memory(direction), &mut |_| ())?
    };
    if is_staged {
        return Ok(Path::Pageable);
    }
    // The driver's copy must not run out of a registration, which the plan may not have seen.
    let mut runs = Vec::new();
    tape.for_each_run(0..tape.len(), |_, mut run| {
        while run.len > 0 {
            let host = run.host(direction);
            let stretch = backing::classify_without_waiting(host, run.len, Ask::Driver);
            let len = run.len.min((stretch.addresses.end - host) as usize);
            runs.push(run.part(0, len));
            run = run.part(len, run.len - len);
        }
    });
    // SAFETY: the runs are the tape's, and the wait outlasts their copies.
    let queued = unsafe { dma::pageable(stream, &Shape::Runs(runs.into()), direction) };
    queued
        .and(stream.synchronize())
        .map(|()| Path::NoStagingMemory)
}

/// Whether a copy of `size` bytes is one that workers would share, were they awake.
fn goes_alone(size: usize) -> bool {
    size >= WORTH_SHARING && !workers::is_worth_waking(size)
}

/// Calls `work` on every piece of `range`, on several threads if that pays.
fn for_each_piece(range: Range<usize>, workers: usize, work: impl Fn(Range<usize>) + Sync) {
    if range.len() < WORTH_SHARING {
        return work(range);
    }
    let size = piece_size(range.len());
    workers::for_each(
        range.len().div_ceil(size),
        workers::worth_waking(range.len(), workers),
        &|index| {
            let start = range.start + index * size;
            work(start..range.end.min(start + size));
        },
    );
}

/// # Safety
/// Both sides of `tape` are valid host memory, borrowed for reading and for writing.
pub(super) unsafe fn copy_on_host(tape: &Tape) {
    // A small destination is left in the caches, for the program to read next.
    let stores = if tape.len() < 2 << 20 {
        Stores::Cached
    } else {
        Stores::Streaming
    };
    for_each_piece(0..tape.len(), STREAMING_WORKERS, |piece| {
        // SAFETY: the caller has borrowed both sides, and the pieces are disjoint.
        tape.for_each_run(piece, |_, run| unsafe { memcopy::copy(run, stores) });
        memcopy::publish();
    });
}
