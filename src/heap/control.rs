//! What a program can ask of the heap as a whole.

use std::sync::atomic::Ordering::Relaxed;

use super::arena::Arena;
use super::{idle, route, start, thread};
use crate::backing;
use crate::base::Kind;
use crate::base::reclaim::Depth;
use crate::config::{Config, settings};
use crate::counters::Stats;

/// Reads the counters. Other threads go on meanwhile, so the figures are exact only at rest.
///
/// ```
/// use cuheap::Kind;
///
/// let stats = cuheap::stats();
/// assert_eq!(stats.kind(Kind::Pinned).live, 0);
/// println!("{stats}");
/// ```
pub fn stats() -> Stats {
    // Signed, because a block may be freed to a shard that was read before it was allocated.
    let mut live = thread::cached_bytes().map(|cached| -(cached as isize));
    for arena in Arena::all() {
        let in_shards = arena.shards().map(|shard| shard.lock().live as isize);
        live[arena.0.kind() as usize] += in_shards.fold(0, isize::wrapping_add);
    }
    backing::for_each_segment(|segment| {
        if segment.is_demoted() {
            let kind = segment.backing().kind() as usize;
            let moved = (segment.used.load(Relaxed) as isize).min(live[kind].max(0));
            live[kind] -= moved;
            live[Kind::Plain as usize] += moved;
        }
    });
    live[Kind::Device as usize] = Kind::Device.counters().in_use.now() as isize;
    Stats::read(live.map(|bytes| bytes.max(0) as usize))
}

/// Hands cached memory of every kind back to the system and the driver, now.
///
/// Unpinning waits for running kernels and holds up other threads' launches, so call this when the
/// GPU is idle. Without it, pinned and managed memory go back only at a limit or on a machine that is
/// short of memory. It keeps `CUHEAP_RESERVE`.
pub fn trim() {
    idle::reclaim(None, Depth::Pools, usize::MAX);
    backing::janitor::unpin_leftovers();
    thread::collect_all();
    Arena::free_advised();
    for arena in Arena::all() {
        arena.drain_shards();
        arena.release_vacant(|pages, span| span.is_demoted() || !pages.is_reserve(span));
        let dirty = arena.pages().lock().dirty;
        arena.purge(dirty);
    }
}

/// Changes settings from code. Call it at the top of `main`.
///
/// An environment variable wins over the value given here.
///
/// ```
/// use cuheap::{Config, Policy};
///
/// cuheap::configure(Config::new().policy(Policy::Pinned).pinned_limit(4 << 30))?;
/// # Ok::<(), cuheap::Error>(())
/// ```
///
/// # Errors
/// If any value is bad, or differs from one that cuheap has already acted on. The error names it,
/// and nothing changes.
pub fn configure(config: Config) -> crate::Result<()> {
    config.apply()?;
    thread::ask_all_to_reroute();
    if settings().reserve() > 0 {
        // Sets the fork handlers, as any thread's first use of the heap does.
        start::shard();
        route::reserve_arena().pin_reserve();
    }
    Ok(())
}
