//! Copies on other threads, when the process exits.
//!
//! From then on a wait fails at once, and its caller may free the memory. So no such copy may start
//! any more, and the error is held back until those that have started are over.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst, fence};
use std::time::{Duration, Instant};
use std::{process, thread};

use crate::{Error, ErrorKind, Result, driver};

/// A copy may be stuck in a driver that is shutting down.
const PATIENCE: Duration = Duration::from_secs(2);

static COPYING: AtomicUsize = AtomicUsize::new(0);
/// The process that `COPYING` is about: a forked child has the count, but not the threads.
static PROCESS: AtomicU32 = AtomicU32::new(0);

thread_local!(static IS_COPYING: Cell<bool> = const { Cell::new(false) });

/// Runs `copy`, which touches memory that another thread is waiting to have back.
pub(crate) fn unless_exiting<R>(copy: impl FnOnce() -> R) -> Result<R> {
    PROCESS.store(process::id(), SeqCst);
    COPYING.fetch_add(1, SeqCst);
    // With the fence below: either this thread sees the exit, or the waiter sees the count.
    fence(SeqCst);
    IS_COPYING.set(true);
    let outcome = driver::usable().then(copy).ok_or_else(out_of_reach);
    IS_COPYING.set(false);
    COPYING.fetch_sub(1, SeqCst);
    outcome
}

/// The error for a driver that is no longer usable. Once it is made, no other thread is copying.
#[cold]
pub(super) fn out_of_reach() -> Error {
    fence(SeqCst);
    if !IS_COPYING.get() && PROCESS.load(SeqCst) == process::id() {
        let began = Instant::now();
        while COPYING.load(SeqCst) > 0 && began.elapsed() < PATIENCE {
            thread::sleep(Duration::from_micros(50));
        }
    }
    Error::new(
        ErrorKind::NoDriver,
        "the GPU cannot be used in a forked child or once the process is exiting",
    )
}
