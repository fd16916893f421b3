//! Pageable memory at the link's speed: several threads copy it through pinned memory, while the
//! copy engine moves what they have finished.

mod blocking;
mod crew;
mod memcopy;
mod populate;
mod ring;
mod streamed;
mod tally;

pub(super) use blocking::run;
pub(super) use populate::ask_for_huge_pages;
pub(super) use ring::SLOTS;
pub(super) use streamed::{HostEnd, queue, queue_on_host};

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::path::STAGING_THRESHOLD;
use super::shape::{Direction, Run, Tape};
use crate::{Error, ErrorKind};
use memcopy::Stores;

/// What the CPU does with the host's side of a tape.
#[derive(Clone, Copy)]
pub(super) enum Flow<'a> {
    Memory(Direction),
    /// An upload whose source addresses are offsets in this file.
    File(&'a File),
}

impl Flow<'_> {
    fn direction(self) -> Direction {
        match self {
            Self::Memory(direction) => direction,
            Self::File(_) => Direction::Up,
        }
    }
}

/// With streaming stores, this many helpers move all that memory and the link can.
const STREAMING_HELPERS: usize = 8;
/// With fewer helpers than this, shared stores are the slower kind.
const SHARED_HELPERS: usize = 9;

/// Shared stores gain nothing on a copy that ends before the link is at full speed.
const SHARED_SIZE: usize = 2 << 20;

/// How the CPU does its part of a copy.
#[derive(Clone, Copy)]
struct Method {
    stores: Stores,
    /// How many helpers are of use.
    helpers: usize,
}

impl Method {
    /// The most bytes for the CPU's time.
    const STREAMING: Self = Self {
        stores: Stores::Streaming,
        helpers: STREAMING_HELPERS,
    };

    /// The quickest for a copy of `size` bytes that has the link and the helpers to itself.
    fn quickest(direction: Direction, size: usize) -> Self {
        let may_share = size >= SHARED_SIZE && memcopy::can_store_shared();
        match direction {
            Direction::Up if may_share && crew::size() >= SHARED_HELPERS => Self {
                stores: Stores::Shared,
                helpers: usize::MAX,
            },
            Direction::Down if size < STAGING_THRESHOLD => Self {
                stores: Stores::Cached,
                helpers: 0,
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
        // SAFETY: by the caller's promise.
        unsafe { memcopy::copy(run, stores) };
    });
    memcopy::publish();
}

pub(super) fn unreadable(error: io::Error) -> Error {
    let message = format_args!("the file could not be read: {error}");
    Error::new(ErrorKind::Io(error.kind()), message)
}

/// Reads `range` of `tape` from `file` into staging memory at `slot`.
///
/// # Safety
/// As for [`shuttle`].
unsafe fn read(file: &File, tape: &Tape, range: Range<usize>, slot: u64) -> io::Result<()> {
    let mut outcome = Ok(());
    tape.for_each_run(range, |offset, run| {
        let start = (slot + offset as u64) as *mut u8;
        // SAFETY: by the caller's promise. Staging memory is mapped, so its bytes have values.
        let buffer = unsafe { std::slice::from_raw_parts_mut(start, run.len) };
        if outcome.is_ok() {
            outcome = file.read_exact_at(buffer, run.src);
        }
    });
    outcome
}

/// Calls `work` on every piece of `range`, on several threads if that pays.
fn for_each_piece(range: Range<usize>, helpers: usize, work: impl Fn(Range<usize>) + Sync) {
    if range.len() < STAGING_THRESHOLD {
        return work(range);
    }
    let size = piece_size(range.len());
    crew::for_each(
        range.len().div_ceil(size),
        crew::worth_waking(range.len(), helpers),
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
    for_each_piece(0..tape.len(), STREAMING_HELPERS, |piece| {
        // SAFETY: by the caller's promise, and the pieces are disjoint.
        tape.for_each_run(piece, |_, run| unsafe { memcopy::copy(run, stores) });
        memcopy::publish();
    });
}
