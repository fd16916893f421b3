//! Tracks the threads that are giving memory back.
//!
//! Unregistering or freeing driver memory waits for every running kernel. A request that needs the
//! room therefore leaves that to another thread, and uses these records to tell a release that is
//! under way from one that is stuck.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// Several times what the driver takes to unpin a mebibyte on an idle GPU.
const TIME_PER_MIB: Duration = Duration::from_micros(500);

/// The pinned bytes whose owners have been dropped, and which wait to be unpinned.
pub(super) static DROPPED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The releases that have been announced and have not ended.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
/// The threads that are inside [`blocking`].
static BLOCKED: AtomicUsize = AtomicUsize::new(0);
/// When the latest blocking call should be over if no kernel is in its way, by [`clock`].
static DUE: AtomicU64 = AtomicU64::new(0);

thread_local!(static MUST_NOT_WAIT: Cell<bool> = const { Cell::new(false) });

/// Says that a release is coming. One call of [`carry_out`] must follow, on any thread.
pub(super) fn announce() {
    UNDER_WAY.fetch_add(1, Relaxed);
}

pub(super) fn carry_out(release: impl FnOnce()) {
    without_waiting(release);
    UNDER_WAY.fetch_sub(1, Release);
}

/// Runs `release`, which takes idle memory out of use and gives it back.
pub(crate) fn run(release: impl FnOnce()) {
    announce();
    carry_out(release);
}

pub(crate) fn is_under_way() -> bool {
    UNDER_WAY.load(Acquire) > 0
}

/// Runs `body`, which is a release or holds a lock that one needs. An allocation in it that waited
/// for a release would therefore wait for itself, so none does.
pub(super) fn without_waiting(body: impl FnOnce()) {
    let before = MUST_NOT_WAIT.replace(true);
    body();
    MUST_NOT_WAIT.set(before);
}

/// False within [`without_waiting`].
pub(crate) fn may_wait() -> bool {
    !MUST_NOT_WAIT.get()
}

/// Whether a thread is in a call that may be waiting for the GPU. The driver makes new
/// registrations wait for that call.
#[inline]
pub(crate) fn is_blocked() -> bool {
    BLOCKED.load(Acquire) > 0
}

/// A forked child has the counts, but not the threads.
pub(super) fn forget_others() {
    UNDER_WAY.store(0, Relaxed);
    BLOCKED.store(0, Relaxed);
}

/// Drops a buffer of the program's, whose panic is no concern of the thread that is releasing.
pub(super) fn drop_owner(owner: Box<dyn Send>) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(owner)));
}

/// Nanoseconds since the first call.
fn clock() -> u64 {
    static ORIGIN: OnceLock<Instant> = OnceLock::new();
    ORIGIN.get_or_init(Instant::now).elapsed().as_nanos() as u64
}

fn due_after(bytes: usize) -> u64 {
    clock().saturating_add((bytes as u64 >> 20).saturating_mul(TIME_PER_MIB.as_nanos() as u64))
}

/// Runs `call`, which gives `bytes` back and may wait for the GPU.
pub(super) fn blocking<R>(bytes: usize, call: impl FnOnce() -> R) -> R {
    DUE.store(due_after(bytes), Relaxed);
    BLOCKED.fetch_add(1, Release);
    let outcome = call();
    BLOCKED.fetch_sub(1, Relaxed);
    outcome
}

/// A test of whether the release of `bytes` is overdue by more than `patience`. Only the GPU can
/// hold a release up for long, so the test holds only during a call that may be waiting for it.
pub(crate) fn overdue(bytes: usize, patience: Duration) -> impl FnMut() -> bool {
    let mut all_due = None;
    move || {
        is_blocked() && {
            let due = DUE
                .load(Relaxed)
                .min(*all_due.get_or_insert_with(|| due_after(bytes)));
            Duration::from_nanos(clock().saturating_sub(due)) > patience
        }
    }
}
