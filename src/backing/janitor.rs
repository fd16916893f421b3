//! The threads that give idle memory back, so that no `drop` has to.
//!
//! Unpinning waits for running kernels, and holds up every other thread's launches meanwhile. So
//! the janitor's rounds never call the driver. What needs it waits for `trim()`, a limit, or a
//! machine that is short of memory.
//!
//! A second thread breaks some programs that have only one, such as those that call `unshare`. Unless
//! they use a GPU they get no janitor, and their own calls make the rounds.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::release::{self, DROPPED_BYTES};
use super::{for_each_segment, limit, registration, segment};
use crate::base::process::program_threads;
use crate::base::thread::{Task, spawn_static};
use crate::base::{Kind, coarse_time, lock};
use crate::config::machine;
use crate::driver;

const ROUND: Duration = Duration::from_secs(1);
/// How long a count of the program's threads, or a failure to start one, is taken to hold.
const RECOUNT: Duration = Duration::from_millis(10);
/// A machine that is short of memory gains too little from less than this to be worth a stall.
const WORTH_A_STALL: usize = 16 << 20;

/// The heap's share of the work.
pub(crate) struct HeapDuties {
    /// Gives back what has lain idle and needs no driver call.
    pub tidy: fn(),
    /// Releases the empty segments of a kind.
    pub release_empty: fn(Kind),
}

pub(crate) static HEAP: OnceLock<HeapDuties> = OnceLock::new();
static STARTED: AtomicBool = AtomicBool::new(false);
static DEFERRED: Mutex<Vec<(Box<dyn Send>, usize)>> = Mutex::new(Vec::new());

/// Lets something happen once in a period.
struct Deadline(AtomicU64);

impl Deadline {
    #[inline]
    fn is_due(&self, period: Duration) -> bool {
        let (now, due) = (coarse_time().as_millis() as u64, self.0.load(Relaxed));
        let next = now + period.as_millis() as u64;
        now >= due && (self.0.compare_exchange(due, next, Relaxed, Relaxed)).is_ok()
    }
}

/// Starts the janitor, and says whether it runs.
#[inline]
pub(crate) fn start() -> bool {
    static JANITOR: Task = Task(c"cuheap-janitor", make_rounds);
    if STARTED.load(Relaxed) || STARTED.swap(true, Relaxed) || spawn_static(&JANITOR) {
        return true;
    }
    STARTED.store(false, Relaxed);
    false
}

/// As [`start`], if the program would not notice another thread.
#[inline]
pub(crate) fn summon() -> bool {
    static COUNTING: Deadline = Deadline(AtomicU64::new(0));
    let is_welcome = || driver::is_started() || program_threads() > Some(1);
    STARTED.load(Relaxed) || COUNTING.is_due(RECOUNT) && is_welcome() && start()
}

/// Makes a round if one is due and there is no janitor. The caller holds none of the heap's locks.
#[inline]
pub(crate) fn stand_in() {
    static ROUNDS: Deadline = Deadline(AtomicU64::new(0));
    if !STARTED.load(Relaxed) && ROUNDS.is_due(ROUND) {
        tidy();
    }
}

/// A forked child has no janitor, and starts its own when it needs one.
pub(super) fn forget() {
    STARTED.store(false, Relaxed);
}

fn tidy() {
    HEAP.get().inspect(|heap| (heap.tidy)());
    segment::empty_forked_files();
}

fn make_rounds() {
    let _no_driver = driver::forbid_on_this_thread();
    loop {
        std::thread::sleep(ROUND);
        tidy();
        if program_threads().is_some_and(|count| count <= usize::from(!driver::is_started())) {
            // The second of two rounds gives back all that is idle.
            STARTED.store(false, Relaxed);
            return tidy();
        }
        for kind in [Kind::Pinned, Kind::Managed] {
            let may_help = idle_bytes(kind) >= WORTH_A_STALL && !release::is_under_way();
            if may_help
                && driver::usable()
                && (is_over_limit(kind) || machine::is_short_of_memory())
            {
                release_in_background(kind);
            }
        }
    }
}

/// Keeps `owner`, whose drop unpins `bytes` and so would wait for running kernels, until `trim()`,
/// the pinned limit or a shortage of memory. The bytes count against that limit. This neither blocks
/// nor calls the driver.
pub(crate) fn defer_unpin(owner: Box<dyn Send>, bytes: usize) {
    if !driver::usable() {
        return std::mem::forget(owner);
    }
    Kind::Pinned.counters().reserved.add(bytes);
    DROPPED_BYTES.fetch_add(bytes, Relaxed);
    release::without_waiting(|| lock(&DEFERRED).push((owner, bytes)));
    start();
    if is_over_limit(Kind::Pinned) && !release::is_under_way() {
        release_in_background(Kind::Pinned);
    }
}

/// Only [`defer_unpin`] can pass a limit, since its bytes are pinned already.
fn is_over_limit(kind: Kind) -> bool {
    kind == Kind::Pinned && kind.counters().reserved.now() > limit::pinned()
}

/// The bytes that count against the limit of `kind` and that nothing uses.
pub(crate) fn idle_bytes(kind: Kind) -> usize {
    let mut bytes = match kind {
        Kind::Pinned => DROPPED_BYTES.load(Relaxed),
        _ => 0,
    };
    for_each_segment(|segment| {
        if segment.backing().kind() == kind && segment.is_idle() {
            bytes += segment.len();
        }
    });
    bytes
}

/// Unpins what was dropped, and the twins that a fork has made plain. It waits for running kernels.
pub(crate) fn unpin_leftovers() {
    if driver::may_call().is_err() {
        return;
    }
    release::run(|| {
        let deferred = std::mem::take(&mut *lock(&DEFERRED));
        for (owner, bytes) in deferred {
            release::blocking(bytes, || release::drop_owner(owner));
            limit::refund(Kind::Pinned, bytes);
            DROPPED_BYTES.fetch_sub(bytes, Relaxed);
        }
        registration::unpin_dropped();
        segment::unregister_forked();
    });
}

/// Has a new thread release all that [`idle_bytes`] counts. It does not allocate.
pub(crate) fn release_in_background(kind: Kind) {
    fn release_idle(kind: Kind) {
        release::carry_out(|| {
            // First, because a dropped buffer may be the last block of a segment.
            if kind == Kind::Pinned {
                unpin_leftovers();
            }
            HEAP.get().inspect(|heap| (heap.release_empty)(kind));
        });
    }
    static PINNED: Task = Task(c"cuheap-unpin", || release_idle(Kind::Pinned));
    static MANAGED: Task = Task(c"cuheap-free", || release_idle(Kind::Managed));
    release::announce();
    if !spawn_static(if kind == Kind::Pinned {
        &PINNED
    } else {
        &MANAGED
    }) {
        release::carry_out(|| ());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::base::wait_until;

    #[test]
    fn a_deferred_owner_is_kept_until_trim_or_the_limit() {
        let owner = Arc::new(());
        defer_unpin(Box::new(owner.clone()), 4096);
        assert_eq!(
            (Arc::strong_count(&owner), idle_bytes(Kind::Pinned)),
            (2, 4096)
        );
        crate::trim();
        assert_eq!(
            (Arc::strong_count(&owner), idle_bytes(Kind::Pinned)),
            (1, 0)
        );
        defer_unpin(Box::new(owner.clone()), limit::pinned() + 1);
        let is_dropped = || Arc::strong_count(&owner) == 1;
        assert!(wait_until(Some(Duration::from_secs(60)), is_dropped));
    }
}
