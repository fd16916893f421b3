//! Ordering: which queued work uses which memory, and how to come after it.

mod fence;
mod gpu;
mod per_gpu;
mod stream;
mod uses;
pub(crate) mod watcher;

pub(crate) use crate::{base::lock, driver::unless_exiting};
pub(crate) use fence::{Epilogue, Fence};
pub(crate) use gpu::{Bound, Gpu};
pub(crate) use per_gpu::PerGpu;
pub(crate) use stream::Stream;
pub(crate) use uses::{Access, Uses, Work};
