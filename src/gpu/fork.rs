//! A forked child cannot ask the driver whether work has ended, so the parent asks just before.

use std::sync::Mutex;

use cudarc::driver::sys::{self, CUresult};

use crate::base::lock;
use crate::driver::{self, RelaxedCapture};

/// Each of cuheap's events, and the process that found it passed at its latest fork, if one did.
static EVENTS: Mutex<Vec<(usize, Option<u32>)>> = Mutex::new(Vec::new());

/// `event` is never destroyed.
pub(super) fn watch(event: sys::CUevent) {
    driver::before_fork(ask_about_all);
    lock(&EVENTS).push((event as usize, None));
}

fn ask_about_all() {
    // A child's own children inherit what its parent found.
    let Some(_permit) = driver::permit() else {
        return;
    };
    let (relaxed, id) = (
        driver::may_call().map(|()| RelaxedCapture::enter()),
        std::process::id(),
    );
    for (event, passed_in) in lock(&EVENTS).iter_mut() {
        // SAFETY: the event is never destroyed.
        let query = || unsafe { sys::cuEventQuery(*event as sys::CUevent) };
        *passed_in = (relaxed.is_ok() && query() == CUresult::CUDA_SUCCESS).then_some(id);
    }
}

/// Whether this is a forked child, and `event` had passed by the fork.
pub(super) fn had_passed(event: sys::CUevent) -> bool {
    let is_parent = |id| id != std::process::id();
    // The lock may belong to a thread that the child does not have.
    EVENTS.try_lock().is_ok_and(|events| {
        (events.iter())
            .any(|&(it, passed_in)| it == event as usize && passed_in.is_some_and(is_parent))
    })
}
