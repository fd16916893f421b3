//! What the first use of the heap sets up, in the process and in each thread.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{fork, idle, thread};
use crate::backing::janitor;
use crate::driver;

/// The calling thread's shard. Every way into the heap asks for it first.
#[inline]
pub(super) fn shard() -> u8 {
    let thread = thread::current();
    if thread.is_new() {
        first_use();
    }
    thread.shard()
}

#[cold]
fn first_use() {
    // Unlike `std`'s, it starts again in a child that was forked meanwhile.
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    static FIRST: AtomicBool = AtomicBool::new(true);
    extern "C" fn start_up() {
        thread::create_exit_key();
        fork::install_handlers();
        let _ = janitor::HEAP.set(idle::DUTIES);
    }
    // SAFETY: `ONCE` is used by this call alone.
    unsafe { libc::pthread_once(&raw mut ONCE, start_up) };
    thread::current().attach();
    if FIRST.swap(false, Relaxed) {
        driver::stay_loaded();
    }
}
