//! The one thread that gives idle memory back, so that `dealloc` need not.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::arena::Arena;
use super::{advice, growth, thread};
use crate::backing::{self, os};

/// Plain memory that nobody needed for a whole round is purged.
const ROUND: Duration = Duration::from_secs(1);
/// A segment is released after being empty for this many rounds: pinning it again is slow.
const VACANT_ROUNDS: u8 = 5;

static STARTED: AtomicBool = AtomicBool::new(false);

#[inline]
pub(super) fn start() {
    if !STARTED.load(Relaxed) && !STARTED.swap(true, Relaxed) {
        // SAFETY: `run` takes no argument, and the library stays loaded.
        unsafe { os::spawn_detached(run) };
    }
}

/// A forked child has no janitor, and starts its own when it needs one.
pub(super) fn forget() {
    STARTED.store(false, Relaxed);
    growth::RELEASING.store(0, Relaxed);
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    // SAFETY: the name is a C string of under 16 bytes.
    unsafe { libc::pthread_setname_np(libc::pthread_self(), c"cuheap-janitor".as_ptr()) };
    for round in (0..VACANT_ROUNDS).cycle() {
        let mut pages = Arena::PLAIN.pages().lock();
        pages.unneeded = pages.dirty;
        drop(pages);
        std::thread::sleep(ROUND);
        let unneeded = Arena::PLAIN.pages().lock().unneeded;
        growth::purge(unneeded);
        if round == 0 {
            thread::ask_all_to_flush();
        }
        advice::clear_freed();
        backing::unregister_forked();
        for arena in Arena::all() {
            arena.drain_shards();
            arena.release_vacant(|pages, span| {
                span.idle.update(|rounds| rounds.saturating_add(1));
                span.is_demoted() || (span.idle.get() > VACANT_ROUNDS && !pages.is_reserve(span))
            });
        }
    }
    null_mut()
}
