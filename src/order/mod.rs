//! Ordering: which queued work uses which memory, and how to come after it.

mod exit;
mod fence;
mod gpu;
mod per_gpu;
mod stream;
mod uses;
pub(crate) mod watcher;

pub(crate) use exit::unless_exiting;
pub(crate) use fence::{Epilogue, Fence};
pub(crate) use gpu::{Bound, Gpu};
pub(crate) use per_gpu::PerGpu;
pub(crate) use stream::Stream;
pub(crate) use uses::{Access, Uses, Work};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even after a panic: every critical section here leaves its data whole.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
