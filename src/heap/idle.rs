//! Gives idle memory back: by the janitor's rounds, and when a limit needs the room.

use std::time::Duration;

use super::arena::Arena;
use super::thread;
use crate::backing::janitor::{self, HeapDuties};
use crate::backing::release;
use crate::base::reclaim::{self, Depth, Request};
use crate::base::{Kind, wait_until};
use crate::driver::{self, Refusal};

/// A segment is released after being empty for this many rounds, since making it again is slow.
const VACANT_ROUNDS: u8 = 5;
/// How far a release may overrun before a call that must not wait for the GPU stops waiting for it.
pub(super) const BRIEFLY: Duration = Duration::from_millis(100);
/// The same, for a call that would have to settle for plain memory. It still has to end, since the
/// release may be stuck behind the stream callback that is allocating.
pub(super) const PATIENTLY: Duration = Duration::from_secs(3);
/// The end of any wait for a release, whatever holds it up.
const AT_MOST: Duration = Duration::from_secs(30);

pub(super) const DUTIES: HeapDuties = HeapDuties {
    tidy,
    release_empty,
};

fn tidy() {
    thread::collect_idle();
    for arena in Arena::all() {
        let mut pages = arena.pages().lock();
        let unneeded = pages.unneeded;
        pages.allowance.on_unneeded(unneeded);
        drop(pages);
        arena.purge(unneeded);
        arena.drain_shards();
        arena.release_vacant(|pages, span| {
            span.idle.update(|rounds| rounds.saturating_add(1));
            let has_aged = span.idle.get() > VACANT_ROUNDS && !pages.is_reserve(span);
            (has_aged || span.is_demoted()) && !span.needs_driver()
        });
        let mut pages = arena.pages().lock();
        pages.unneeded = pages.dirty;
    }
}

fn release_empty(kind: Kind) {
    for arena in Arena::of_kind(kind) {
        arena.drain_shards();
        arena.release_vacant(|_, _| true);
    }
}

/// Asks the layers above for memory that they hold. It is never called from inside `GlobalAlloc`.
pub(super) fn reclaim(kind: Option<Kind>, depth: Depth, bytes: usize) {
    if driver::may_call().is_ok() {
        reclaim::run(Request {
            kind,
            gpu: None,
            bytes,
            depth,
        });
    }
}

/// By how much a request passes its limit once `idle` bytes have gone. `None` if no limit refused it.
fn shortfall(refusal: Refusal, idle: usize) -> Option<usize> {
    let Refusal::Limit {
        kind,
        wanted,
        limit,
        ..
    } = refusal
    else {
        return None;
    };
    let staying = kind.counters().reserved.now().saturating_sub(idle);
    Some(staying.saturating_add(wanted).saturating_sub(limit))
}

/// Has idle memory of `kind` released, if that can end the shortage `refusal`, and waits for that
/// within `patience`. This thread neither allocates nor calls the driver.
#[cold]
pub(super) fn make_room(kind: Kind, refusal: Refusal, patience: Duration) {
    if kind == Kind::Plain || !refusal.is_shortage() || !release::may_wait() {
        return;
    }
    Arena::of_kind(kind).for_each(Arena::drain_shards);
    let idle = janitor::idle_bytes(kind);
    let mut may_ask = idle > 0 && shortfall(refusal, idle).unwrap_or(0) == 0;
    let mut is_overdue = release::overdue(idle, patience);
    wait_until(Some(AT_MOST), || {
        // Segments that are on their way back still count against the limit.
        let is_under_way = release::is_under_way();
        if shortfall(refusal, 0) == Some(0) {
            true
        } else if is_under_way {
            is_overdue()
        } else if std::mem::take(&mut may_ask) {
            janitor::release_in_background(kind);
            false
        } else {
            true
        }
    });
}

/// Runs `attempt` while another thread is unpinning, which the driver would make it wait for. It gets
/// warm memory at once, and the driver's help only if the unpinning ends within `patience`.
#[cold]
pub(super) fn beside_unpinning(
    patience: Duration,
    attempt: impl Fn() -> Result<usize, Refusal>,
) -> Result<usize, Refusal> {
    let no_driver = driver::forbid_on_this_thread();
    let warm = attempt();
    drop(no_driver);
    if warm != Err(Refusal::Forbidden) {
        return warm;
    }
    let (mut is_overdue, mut gave_up) = (
        release::overdue(janitor::idle_bytes(Kind::Pinned), patience),
        false,
    );
    wait_until(None, || {
        gave_up = is_overdue();
        gave_up || !release::is_blocked()
    });
    if gave_up {
        Err(Refusal::Unpinning)
    } else {
        attempt()
    }
}

/// Tries again after `attempt` has met `refusal`, with ever more of `kind` given back.
#[cold]
pub(super) fn retry<T>(
    kind: Kind,
    patience: Duration,
    mut refusal: Refusal,
    attempt: impl Fn() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    for depth in [Depth::Finished, Depth::Caches] {
        if !refusal.is_shortage() || refusal.is_hopeless() {
            break;
        }
        // Caches cost time to refill, so they give only what idle memory cannot.
        let bytes = match depth {
            Depth::Finished => None,
            _ => shortfall(refusal, janitor::idle_bytes(kind)),
        };
        reclaim(Some(kind), depth, bytes.unwrap_or(usize::MAX));
        thread::current().flush();
        let again = attempt().or_else(|refusal| {
            make_room(kind, refusal, patience);
            attempt()
        });
        match again {
            Ok(made) => return Ok(made),
            Err(latest) => refusal = latest,
        }
    }
    Err(refusal)
}
