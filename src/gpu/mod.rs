//! The ordering core: which queued work uses which bytes, and how later work comes after it.
//!
//! All work that cuheap queues passes through [`Call::submit`], with the [`ByteRange`]s that it
//! touches. A range names its tracker: a box's [`Uses`], or the events and stream of a cudarc
//! `slice`. Work that cudarc queues on a box is a `loan` in its `Uses`.

pub(crate) mod budget;
mod cache;
mod call;
mod context;
mod fence;
mod fences;
mod fork;
mod intervals;
mod loan;
mod memory;
mod observe;
mod per_gpu;
mod pool;
mod range;
mod receipt;
mod room;
mod slice;
mod stream;
mod uses;
pub(crate) mod watcher;

pub(crate) use call::{Call, Ending, Work};
pub(crate) use context::{Bound, Gpu};
pub(crate) use fence::Epilogue;
pub use fence::Fence;
pub(crate) use fences::{Backlog, Fences};
pub(crate) use loan::Borrower;
pub(crate) use memory::{DeviceMemory, new_slice, size_of_block};
pub(crate) use observe::{Clock, Note};
pub(crate) use per_gpu::PerGpu;
pub use range::{Access, ByteRange};
pub(crate) use range::{Coherent, Tracker};
pub(crate) use receipt::Receipt;
pub(crate) use room::{EVICTOR, no_room};
pub use slice::Inspector;
pub(crate) use stream::Stream;
pub(crate) use uses::Uses;
