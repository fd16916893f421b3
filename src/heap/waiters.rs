//! The tasks that are next to be served by a full pool.
//!
//! They are few, one for each pool, so all are woken whenever any of them may have room.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

use event_listener::Event;

use super::scope::Scope;

static CHANGED: Event = Event::new();
static WAITING: AtomicUsize = AtomicUsize::new(0);
static HAS_LOST_MEMORY: AtomicBool = AtomicBool::new(false);

/// Calls `reserve` until it succeeds, or until the room that it lacks may never come.
pub(super) async fn until_room<T, E>(reserve: impl Fn() -> Result<T, E>) -> Result<T, E> {
    struct Waiting;
    impl Drop for Waiting {
        fn drop(&mut self) {
            WAITING.fetch_sub(1, Relaxed);
        }
    }

    if let Ok(reserved) = reserve() {
        return Ok(reserved);
    }
    WAITING.fetch_add(1, Relaxed);
    fence(SeqCst);
    let _waiting = Waiting;
    loop {
        let changed = {
            let _own = Scope::for_own_state();
            CHANGED.listen()
        };
        match reserve() {
            Err(_) if !HAS_LOST_MEMORY.load(Relaxed) => changed.await,
            outcome => return outcome,
        }
    }
}

/// Has the waiting tasks look again, and says whether there are any.
#[inline]
pub(crate) fn wake_pool_waiters() -> bool {
    // With the fence in `until_room`: the waiter sees the room, or this sees the waiter.
    fence(SeqCst);
    let are_any = WAITING.load(Relaxed) > 0;
    if are_any {
        CHANGED.notify(usize::MAX);
    }
    are_any
}

/// Ends all waiting for pools, now and later, because some memory will never be given back.
pub(crate) fn note_lost_memory() {
    HAS_LOST_MEMORY.store(true, Relaxed);
    wake_pool_waiters();
}
