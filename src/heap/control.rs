//! What a program can ask of the heap as a whole.

use std::sync::atomic::Ordering::Relaxed;

use super::allocation::{Reclaim, reclaim};
use super::arena::Arena;
use super::{advice, growth, route, thread};
use crate::backing;
use crate::config::{Config, settings};
use crate::counters::{Kind, Stats};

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
            let kind = segment.source().kind() as usize;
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
/// Idle memory goes back by itself within seconds, so this is for when another user needs it at
/// once. It keeps `CUHEAP_RESERVE`, and may wait for running kernels. Other threads' caches of small
/// blocks are emptied at their next allocation.
pub fn trim() {
    reclaim(Reclaim::Trim);
    thread::ask_all_to_flush();
    thread::current().flush();
    advice::clear_freed();
    backing::unregister_forked();
    for arena in Arena::all() {
        arena.drain_shards();
        arena.release_vacant(|pages, span| span.is_demoted() || !pages.is_reserve(span));
    }
    let dirty = Arena::PLAIN.pages().lock().dirty;
    growth::purge(dirty);
}

/// Changes settings from code. Call it at the top of `main`.
///
/// An environment variable wins over the value given here. If any value is bad, or differs from one
/// that cuheap has already acted on, the error names it and nothing changes.
///
/// ```
/// use cuheap::{Config, Policy};
///
/// cuheap::configure(Config::new().policy(Policy::Pinned).pinned_limit(4 << 30))?;
/// # Ok::<(), cuheap::Error>(())
/// ```
pub fn configure(config: Config) -> crate::Result<()> {
    config.apply()?;
    thread::ask_all_to_flush();
    if settings().reserve() > 0 {
        // Sets the fork handlers, as any thread's first use of the heap does.
        thread::current().shard();
        route::reserve_arena().pin_reserve();
    }
    Ok(())
}
