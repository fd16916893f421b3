//! Faults fresh memory in on several threads. Clearing pages is most of the cost of pinning, and
//! the driver would do it on one.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::os;
use crate::base::thread::{SEVERAL_MAX, Task, run_on_several};
use crate::config::machine;
use crate::registry::CHUNK;

/// Clearing this much takes some twenty times as long as starting a thread.
const BYTES_PER_THREAD: usize = 4 * CHUNK;

/// Runs `fault_in` once on each part of `range`. The parts start on chunks.
pub(super) fn in_parallel(range: Range<usize>, fault_in: impl Fn(Range<usize>) + Sync) {
    let threads = (range.len() / BYTES_PER_THREAD).clamp(1, machine::cpus().min(SEVERAL_MAX));
    // Each call that collapses pages interrupts every CPU, so the parts are few.
    let step = range
        .len()
        .div_ceil(2 * threads)
        .next_multiple_of(os::alignment_for(range.len()));
    let next = AtomicUsize::new(range.start);
    let work = || {
        while let start = next.fetch_add(step, Relaxed)
            && start < range.end
        {
            fault_in(start..range.end.min(start + step));
        }
    };
    run_on_several(threads, &Task(c"cuheap-pin", work));
}

/// Writes a zero to every page.
///
/// # Safety
/// The range is mapped, zeroed and not in use.
pub(super) unsafe fn every_page(range: Range<usize>) {
    for addr in range.step_by(machine::page_size()) {
        // SAFETY: the byte is mapped, is zero already, and is read by nobody.
        unsafe { (addr as *mut u8).write_volatile(0) };
    }
}
