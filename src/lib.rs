//! A memory allocator for CUDA programs, and copies at the speed of the link.
//!
//! ```no_run
//! use cuheap::{Heap, Kind, Pinned, Queue};
//!
//! #[global_allocator]
//! static HEAP: Heap = Heap::new();
//!
//! let queue = Queue::open(0)?; // beside cudarc or candle: Queue::from(their stream)
//! let x = vec![1.0f32; 1 << 26];
//! let on_gpu = queue.upload(&x)?; // cudarc's CudaSlice<f32>
//! let back: Vec<f32> = queue.download(&on_gpu)?;
//! let mut p = Pinned::<[f32]>::zeroed(x.len());
//! queue.copy(&on_gpu, &mut p)?; // any source, any destination
//! assert_eq!(cuheap::kind_of(p.as_ptr()), Kind::Pinned);
//! # Ok::<(), cuheap::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | put the whole heap in plain, pinned or managed memory | [`Heap`], and `CUHEAP_POLICY` or [`configure`] |
//! | choose the memory by type | [`Pinned`], [`Managed`], [`Device`], [`struct@PinnedAlloc`], [`Pool`] |
//! | ask what a pointer is | [`kind_of`], [`lookup`] |
//! | copy, and launch kernels | [`Queue`], [`Queue::launch`] |
//! | keep data on the GPU across functions | [`Queue::region`], [`Mapped`], [`Queue::enter`] |
//! | see what moved, and how | [`stats`], [`Queue::last_path`], [`profile`] |
//!
//! Everything but the heap's policy works under any global allocator. The manual is in `docs/`.

// Leaves, for every layer.
mod base;
mod config;
mod counters;
mod error;
pub mod profile;

// The layers, each of which uses only those above it. Blank lines keep rustfmt from sorting them.
mod driver;

mod registry;

mod backing;

mod heap;

mod order;

mod buffer;

mod transfer;

mod offload;

pub use {allocator_api2, bytemuck, cudarc};

pub use backing::kind_of;
pub use base::{Fallback, Kind, Route};
pub use buffer::{
    Contents, Device, DeviceView, DeviceViewMut, HostBox, HostMemory, Managed, ManagedMemory,
    Pinned, PinnedInPlace, PinnedMemory, Placement, View, ViewMut,
};
pub use config::{Config, Origin, Policy, Setting, Settings, settings};
pub use counters::{KindStats, Stats, TransferStats};
pub use driver::Advice;
pub use error::{Error, ErrorKind, Failed, Result};
pub use heap::{
    Heap, ManagedAlloc, Outlook, PinnedAlloc, Pool, PoolStats, advise, configure, managed_scope,
    pinned_scope, plain_scope, stats, trim, validate_heap,
};
pub use offload::{InFlight, Input, Launch, Linked, Mapped, MappingInfo, Output, clause};
pub use registry::{Block, lookup};
pub use transfer::{
    Destination, FileLoad, Owned, Path, Piece, Queue, Rect, Source, Tracked, Transfer,
    TransferScope,
};

/// Has the tests compile the examples in the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(
            #[doc = include_str!($path)]
            mod $name {}
        )*};
    }

    pages! {
        readme: "../README.md",
        copies: "../docs/copies.md",
        data_environment: "../docs/data-environment.md",
        ecosystem: "../docs/ecosystem.md",
        policies: "../docs/policies.md",
        profiling: "../docs/profiling.md",
        settings: "../docs/settings.md",
        testing: "../docs/testing.md",
    }
}
