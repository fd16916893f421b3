//! Pinned slots for small downloads.
//!
//! The GPU is slow to write lines that a core still caches, and the heap would hand out the same
//! lines again and again. These slots go round a block that is larger than a core's cache.

use std::sync::{Arc, Mutex, Once};

use crate::Kind;
use crate::base::lock;
use crate::base::reclaim::Request;
use crate::copy::dma::{self, Scratch};
use crate::gpu::watcher;
use crate::heap::Allocation;

const BLOCK_SIZE: usize = 4 << 20;
/// Pinning the block takes about a millisecond, which only this many downloads earn back.
const WORTH_PINNING: usize = 256;
const LINE: usize = 64;

struct Round {
    /// The block, which each slot in use shares, and the address by which the GPU knows it.
    block: Option<(Arc<Allocation>, u64)>,
    /// No slot that is in use reaches this offset.
    next: usize,
    /// The slots that have been asked for since there was last a block.
    misses: usize,
}

static ROUND: Mutex<Round> = Mutex::new(Round {
    block: None,
    next: 0,
    misses: 0,
});

impl Round {
    /// None if there is no block, or if its end has been reached while slots are still in use.
    #[inline]
    fn next_slot(&mut self, size: usize, scratch: &mut Scratch) -> Option<(u64, u64)> {
        let (block, on_gpu) = self.block.as_mut()?;
        if self.next + size > BLOCK_SIZE {
            debug_assert!(size <= BLOCK_SIZE, "only small downloads take a slot");
            Arc::get_mut(block)?;
            self.next = 0;
        }
        let offset = self.next as u64;
        self.next += size.next_multiple_of(LINE);
        scratch.share(block.clone(), size);
        watcher::note_cache_use();
        Some((block.ptr().as_ptr() as u64 + offset, *on_gpu + offset))
    }
}

/// The host and GPU addresses of `size` pinned bytes, which last as long as `scratch` does.
#[inline]
pub(super) fn take(size: usize, scratch: &mut Scratch) -> Option<(u64, u64)> {
    let mut round = lock(&ROUND);
    if let Some(slot) = round.next_slot(size, scratch) {
        return Some(slot);
    }
    round.misses += usize::from(round.block.is_none());
    let pins = round.misses > 0 && round.misses.is_multiple_of(WORTH_PINNING);
    // Pinning may reclaim, which takes the lock.
    drop(round);
    if pins {
        pin_block();
    }
    scratch.pin(size)
}

#[cold]
fn pin_block() {
    static CACHE: Once = Once::new();

    CACHE.call_once(|| watcher::add_cache(release_block));
    watcher::note_cache_use();
    if let Some((block, on_gpu)) = dma::pin(BLOCK_SIZE) {
        *lock(&ROUND) = Round {
            block: Some((Arc::new(block), on_gpu)),
            next: 0,
            misses: 0,
        };
    }
}

fn release_block(request: &Request) -> usize {
    let block = (request.wants(Kind::Pinned, None)).then(|| lock(&ROUND).block.take());
    let freed = block
        .flatten()
        .and_then(|(block, _)| Arc::into_inner(block));
    freed.map_or(0, |_| BLOCK_SIZE)
}
