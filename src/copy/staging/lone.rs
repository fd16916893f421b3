//! A staged copy that one thread makes alone, because it would be over before a worker had woken.
//!
//! Such a copy follows a pause, so the caches are cold, and each driver call delays the one thread that
//! copies. It is therefore cut in just two parts, and nothing is polled. The link is about four times as
//! quick as a thread, so it moves three quarters while the thread copies the other quarter.

use std::ops::Range;

use super::memcopy::Stores;
use super::{queue_dma, shuttle, workers};
use crate::Result;
use crate::copy::dma::Scratch;
use crate::copy::shape::{Direction, Tape};
use crate::gpu::Stream;

/// The parts in their order. The short one is that whose DMA nothing overlaps.
fn parts(len: usize, direction: Direction) -> [Range<usize>; 2] {
    let middle = match direction {
        Direction::Up => len / 4 * 3,
        Direction::Down => len / 4,
    };
    let middle = middle.next_multiple_of(4096);
    [0..middle, middle..len]
}

/// Copies `tape`, which is large enough to share out, behind the stream's work, and waits. False, with
/// nothing done, if no memory can be pinned.
///
/// # Safety
/// The tape's memory is valid, and borrowed for this direction. The context is current.
pub(super) unsafe fn copy(stream: &Stream, tape: &Tape, direction: Direction) -> Result<bool> {
    let scratch = &mut Scratch::default();
    // With few sizes, the heap gives the same block each time, which a lane would not.
    let Some(slot) = scratch.pin(tape.len().next_power_of_two()) else {
        return Ok(false);
    };
    // SAFETY: the caller has borrowed the tape's memory, and the stream is waited for before the scratch
    // goes. An upload reads its source only once the stream's earlier work has ended.
    let copied = unsafe {
        match direction {
            Direction::Up => (stream.synchronize())
                .and_then(|()| queue_upload(stream, tape, slot))
                .and_then(|()| stream.synchronize()),
            Direction::Down => download(stream, tape, slot),
        }
    };
    (copied.map(|()| true)).inspect_err(|_| drop(stream.synchronize()))
}

/// Reads the source now, and queues its DMAs from the slot at these host and GPU addresses.
///
/// # Safety
/// Nothing writes the source now. The destination and the slot, which is this copy's alone, stay valid
/// until `stream` has passed this point. The context is current.
pub(super) unsafe fn queue_upload(
    stream: &Stream,
    tape: &Tape,
    (slot, slot_on_gpu): (u64, u64),
) -> Result<()> {
    const UP: Direction = Direction::Up;
    for part in parts(tape.len(), UP) {
        let at = part.start as u64;
        // SAFETY: the caller keeps both ends and the slot, of which each part has its own bytes.
        unsafe {
            shuttle(tape, part.clone(), slot + at, UP, Stores::Cached);
            queue_dma(stream, tape, UP, part, slot_on_gpu + at)?;
        }
    }
    workers::note_end();
    Ok(())
}

/// # Safety
/// As for [`copy`]. The slot is this copy's alone, and after an error it outlasts the stream's work.
unsafe fn download(stream: &Stream, tape: &Tape, (slot, slot_on_gpu): (u64, u64)) -> Result<()> {
    const DOWN: Direction = Direction::Down;
    let [first, second] = parts(tape.len(), DOWN);
    let at = second.start as u64;
    // SAFETY: the caller keeps both ends and the slot, and each part is read once its DMA has ended.
    unsafe {
        queue_dma(stream, tape, DOWN, first.clone(), slot_on_gpu)?;
        let first_landed = stream.fence()?;
        queue_dma(stream, tape, DOWN, second.clone(), slot_on_gpu + at)?;
        first_landed.wait()?;
        shuttle(tape, first, slot, DOWN, Stores::Cached);
        stream.synchronize()?;
        shuttle(tape, second, slot + at, DOWN, Stores::Cached);
    }
    workers::note_end();
    Ok(())
}
