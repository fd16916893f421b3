//! Holds the heap still across `fork`, so that the child gets it in one piece.

use super::arena::Arena;
use super::{marks, thread};
use crate::backing::Backing;
use crate::base::sync::{ForkLock, Lock};
use crate::{backing, registry};

/// Lets one thread at a time through the handlers.
static FORKING: Lock<()> = Lock::new(());

/// This layer's locks, in the order in which they nest. The first keeps the number of shards from
/// growing, so the rest are counted only once it is held.
fn locks_within_threads() -> impl Iterator<Item = &'static dyn ForkLock> {
    let shards = Arena::all().into_iter().flat_map(Arena::shards);
    let pages = Arena::all().map(|arena| arena.pages() as &dyn ForkLock);
    (shards.map(|shard| shard as &dyn ForkLock))
        .chain(pages)
        .chain([&marks::FREED as &dyn ForkLock])
}

/// Runs `look` with every shard and page heap locked.
pub(super) fn with_heap_still<R>(look: impl FnOnce() -> R) -> R {
    hold_heap();
    let found = look();
    // SAFETY: this thread has just taken the locks.
    unsafe { release_heap() };
    found
}

fn hold_heap() {
    thread::THREADS.hold();
    locks_within_threads().for_each(ForkLock::hold);
}

/// # Safety
/// This thread, or the one that it was forked from, called `hold_heap`.
unsafe fn release_heap() {
    // SAFETY: `hold_heap` took each of these locks.
    unsafe {
        locks_within_threads().for_each(|lock| lock.release());
        thread::THREADS.release();
    }
}

extern "C" fn prepare() {
    FORKING.hold();
    // A twin that holds no block stays pinned.
    Arena(Backing::TwinHeap).drain_shards();
    // Before any lock, because whoever holds a lease may have to allocate before letting go.
    backing::fork::stop_copies();
    hold_heap();
    backing::fork::prepare();
    registry::fork_locks().into_iter().for_each(ForkLock::hold);
}

/// # Safety
/// `prepare` has run, and `settle` is the backing layer's handler for this side of the fork.
unsafe fn finish(settle: unsafe fn()) {
    // SAFETY: `prepare` took each of these locks, and called the backing layer's own.
    unsafe {
        for lock in registry::fork_locks() {
            lock.release();
        }
        settle();
        release_heap();
        backing::fork::allow_copies();
        FORKING.release();
    }
}

extern "C" fn in_parent() {
    // SAFETY: libc calls this after `prepare`.
    unsafe { finish(backing::fork::in_parent) };
}

extern "C" fn in_child() {
    // SAFETY: libc calls this after `prepare`.
    unsafe { finish(backing::fork::in_child) };
    thread::forget_others();
}

pub(super) fn install_handlers() {
    // SAFETY: the handlers stay mapped, and allocate nothing.
    unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
}
