//! How room is made for device memory.

use std::sync::OnceLock;

use cudarc::driver::result;

use super::budget::{self, CountedBlock};
use super::context::Gpu;
use super::stream::Stream;
use super::uses::Outstanding;
use super::{cache, pool, watcher};
use crate::base::Bytes;
use crate::base::reclaim::{self, Depth, Request};
use crate::{Error, ErrorKind, Kind, Result};

/// Evicts from the stream's GPU until the closure, which allocates that many bytes on the stream, has
/// room. Unlike a reclaimer, it must know the stream: only that one can have the memory at once.
type Evictor = fn(&Stream, usize, &mut dyn FnMut() -> Result<u64>) -> Result<u64>;

/// Set before anything can be evicted.
pub(crate) static EVICTOR: OnceLock<Evictor> = OnceLock::new();

fn is_refusal<T>(outcome: &Result<T>) -> bool {
    matches!(outcome, Err(error) if error.kind() == ErrorKind::OutOfMemory)
}

/// Allocates `size` bytes in the order of `stream`, whose context must be current, by every means.
pub(super) fn allocate(stream: &Stream, size: usize) -> Result<u64> {
    // With no pools, the caller would have to wait for the work on a dropped block.
    let takes_over = pool::is_stream_ordered(stream.gpu());
    let mut outcome = allocate_within(stream, size, &[Depth::Finished, Depth::Caches], takes_over);
    if is_refusal(&outcome)
        && let Some(evict) = EVICTOR.get()
        && size <= budget::ceiling(stream.gpu())?
    {
        outcome = evict(stream, size, &mut || allocate_what_is_free(stream, size));
    }
    outcome.map_err(|error| no_room(stream.gpu(), size, error))
}

/// As [`allocate`], from what is free or has been dropped.
pub(super) fn allocate_what_is_free(stream: &Stream, size: usize) -> Result<u64> {
    allocate_within(stream, size, &[Depth::Finished], true)
}

fn allocate_within(
    stream: &Stream,
    size: usize,
    depths: &[Depth],
    takes_over: bool,
) -> Result<u64> {
    let (gpu, mut depths) = (stream.gpu(), depths.iter());
    let request = |depth| Request {
        kind: Some(Kind::Device),
        gpu: Some(gpu.ordinal()),
        bytes: size,
        depth,
    };
    loop {
        let outcome = budget::allocate(stream, size);
        if !is_refusal(&outcome) || size > budget::ceiling(gpu)? {
            return outcome;
        }
        if cache::empty(&request(Depth::Caches)) > 0 {
            continue;
        }
        if let Some(&depth) = depths.next() {
            reclaim::run(request(depth));
        } else if !takes_over || !take_over(stream, &request(Depth::Finished))? {
            // The watcher may have freed a block since the refusal.
            return budget::allocate(stream, size);
        }
    }
}

/// Says what `gpu`, which must be current, has left, if `error` is its refusal of `size` bytes.
#[cold]
pub(crate) fn no_room(gpu: &'static Gpu, size: usize, error: Error) -> Error {
    if error.kind() != ErrorKind::OutOfMemory {
        return error;
    }
    let (free, total) = result::mem_get_info().unwrap_or_default();
    let under_limit = budget::limit().map_or_else(String::new, |limit| {
        let (held, limit) = (Bytes(budget::held(gpu)), Bytes(limit));
        format!(", and cuheap holds {held} of the {limit} that it may")
    });
    error.context(format_args!(
        "GPU {} has no room for {size} bytes: {free} of its {total} are free{under_limit}",
        gpu.ordinal()
    ))
}

/// Frees one dropped block that queued work still uses, for `stream`. False if there is none.
fn take_over(stream: &Stream, request: &Request) -> Result<bool> {
    let Some((fences, memory)) = watcher::take_unfinished(request) else {
        return Ok(false);
    };
    let block = memory.owner.downcast::<CountedBlock>();
    let block = *block.expect("dropped device memory is a block");
    let unfenced = Vec::new();
    free_behind(stream, Outstanding { fences, unfenced }, block).map(|()| true)
}

/// Frees `block` behind `work` in the order of `stream`, which can then have its memory. It is the
/// stream that waits for that work, as under cudarc; only on a GPU with no pools is it the caller.
pub(super) fn free_behind(
    stream: &Stream,
    mut work: Outstanding,
    mut block: CountedBlock,
) -> Result<()> {
    let freed = work.fence_the_rest().and_then(|()| {
        if !pool::is_stream_ordered(stream.gpu()) {
            return work.fences.wait();
        }
        (work.fences.iter()).try_for_each(|fence| stream.wait_for(fence))?;
        // SAFETY: all that uses the block is now earlier on this stream.
        unsafe { block.free_on(stream) }
    });
    freed.inspect_err(|_| block.free_after(work))
}
