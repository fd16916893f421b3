//! Shows the driver which frees have run, since a pool gives back only what the host has seen freed.
//!
//! A call on a stream can ruin a capture that another thread begins there at that moment. So frees
//! are watched through fences, and the only streams that are touched are those on which the caller
//! itself has made slices.

use std::cell::RefCell;
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::context::Gpu;
use super::fences::Fences;
use super::per_gpu::PerGpu;
use super::stream::{self, Stream};
use crate::base::{lock, wait_until};

/// How long the streams get to reach the frees that have just been queued on them.
const PATIENCE: Duration = Duration::from_millis(100);

/// The ends of cuheap's latest frees on the program's streams.
static QUEUED: PerGpu<Mutex<Fences>> = PerGpu::new();

thread_local! {
    /// The streams on which cudarc frees the slices that this thread has made.
    static SLICE_OWNERS: RefCell<Vec<Weak<Stream>>> = const { RefCell::new(Vec::new()) };
}

/// Notes that a free has just been queued on `stream`, whose context must be current.
pub(super) fn note_free(stream: &Stream) {
    if let Ok(fence) = stream.fence() {
        lock(QUEUED.get_or_init(stream.gpu(), Mutex::default)).insert_and_prune(&fence);
    }
}

/// Notes that this thread has made a slice which cudarc will free on `owner`.
#[inline]
pub(super) fn note_slice(owner: &Arc<Stream>) {
    // A raw stream may be destroyed as soon as its queue has gone, whoever else holds its wrapper.
    let note = |owners: &RefCell<Vec<Weak<Stream>>>| {
        let is_known = |known: &Weak<Stream>| known.as_ptr() == Arc::as_ptr(owner);
        if let Ok(mut owners) = owners.try_borrow_mut()
            && !owners.iter().any(is_known)
            && !owner.is_raw()
        {
            owners.retain(|known| known.strong_count() > 0);
            owners.push(Arc::downgrade(owner));
        }
    };
    let _ = SLICE_OWNERS.try_with(note);
}

/// Waits a little for the frees that are queued on `gpu`, which must be current. Those on a stream
/// that stays busy are left.
pub(super) fn see_queued(gpu: &'static Gpu) {
    let owners = SLICE_OWNERS.try_with(|owners| owners.borrow().clone());
    for owner in owners.iter().flatten().filter_map(Weak::upgrade) {
        if owner.gpu() == gpu && stream::is_capturing(owner.raw()) == Ok(false) {
            note_free(&owner);
        }
    }
    let Some(queued) = QUEUED.get(gpu) else {
        return;
    };
    let mut pending = mem::take(&mut *lock(queued));
    wait_until(Some(PATIENCE), || {
        pending.retain(|fence| !fence.synchronize_if_done());
        pending.is_empty()
    });
    pending.iter().for_each(|fence| lock(queued).insert(fence));
}

/// Waits for the frees of unused blocks, which are on a stream with no other work. The context must be
/// current.
pub(super) fn see_unused(gpu: &'static Gpu, may_wait: bool) {
    if let Ok(stream) = Stream::idle(gpu)
        && (may_wait || stream.is_idle() == Ok(true))
    {
        let _ = stream.synchronize();
    }
}
