//! Faults fresh memory in on several threads. Clearing pages is most of the cost of pinning, and
//! the driver would do it on one.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::os;
use crate::config::machine;
use crate::registry::CHUNK;

const MAX_HELPERS: usize = 15;
/// Clearing this much takes some twenty times as long as starting a thread.
const BYTES_PER_THREAD: usize = 4 * CHUNK;

struct Job {
    next: AtomicUsize,
    end: usize,
    /// Whole chunks, and many: each call that collapses pages interrupts every CPU.
    step: usize,
    fault_in: unsafe fn(Range<usize>),
}

extern "C" fn work(job: *mut c_void) -> *mut c_void {
    // SAFETY: `in_parallel` keeps the job alive until its threads have ended.
    let job = unsafe { &*job.cast::<Job>() };
    loop {
        let start = job.next.fetch_add(job.step, Relaxed);
        if start >= job.end {
            return null_mut();
        }
        // SAFETY: each part of the fresh range goes to one thread.
        unsafe { (job.fault_in)(start..job.end.min(start + job.step)) };
    }
}

/// Runs `fault_in` on parts of `range` that start on a chunk.
///
/// # Safety
/// `fault_in` is sound on any part of the range.
pub(super) unsafe fn in_parallel(range: Range<usize>, fault_in: unsafe fn(Range<usize>)) {
    let most = machine::cpus().min(MAX_HELPERS + 1);
    let threads = (range.len() / BYTES_PER_THREAD).clamp(1, most);
    let job = Job {
        next: AtomicUsize::new(range.start),
        end: range.end,
        step: range.len().div_ceil(2 * threads).next_multiple_of(CHUNK),
        fault_in,
    };
    let job = (&raw const job).cast_mut().cast();
    let helpers: [_; MAX_HELPERS] = std::array::from_fn(|index| {
        // SAFETY: the thread is joined below.
        (index + 1 < threads).then(|| unsafe { os::spawn(work, job) })?
    });
    work(job);
    for helper in helpers.into_iter().flatten() {
        // SAFETY: each thread is joined once.
        unsafe { libc::pthread_join(helper, null_mut()) };
    }
}

/// Writes a zero to every page.
///
/// # Safety
/// The range is mapped, zeroed and not in use.
pub(super) unsafe fn every_page(range: Range<usize>) {
    for addr in range.step_by(machine::page_size()) {
        // SAFETY: as the caller promises.
        unsafe { (addr as *mut u8).write_volatile(0) };
    }
}
