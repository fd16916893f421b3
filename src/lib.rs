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
//! | use one buffer on the host and in kernels, with no copies to write | [`Unified`] |
//! | give a kernel vectors of vectors, or structs of buffers | [`trait@Offload`], [`Launch::read_deep`] |
//! | keep bare slices on the GPU across functions | [`Queue::region`], [`Queue::enter`] |
//! | see what moved, and how | [`stats`], [`Queue::last_path`], [`profile`] |
//!
//! Everything but the heap's policy works under any global allocator. The manual is in `docs/`.

// The layers, each of which uses only those above it. Blank lines keep rustfmt from sorting them.
mod base;
mod error;

mod config;
mod counters;

mod driver;

pub mod profile;
mod registry;

mod backing;

mod heap;

mod gpu;

mod copy;

mod buffer;

mod queue;

mod unified;

mod nested;

mod offload;

pub use {allocator_api2, bytemuck, cudarc};

pub use backing::kind_of;
pub use base::{Fallback, Kind, Route};
pub use buffer::{
    Device, DeviceView, DeviceViewMut, Managed, Pinned, PinnedInPlace, Placement, Shared, View,
    ViewMut,
};
pub use config::{Config, Policy, settings};
pub use copy::Queue;
pub use cuheap_derive::Offload;
pub use driver::Advice;
pub use error::{Error, ErrorKind, Failed, Result};
pub use gpu::Fence;
pub use heap::{
    Heap, ManagedAlloc, PinnedAlloc, Pool, advise, configure, managed_scope, pinned_scope,
    plain_scope, stats, trim, validate_heap,
};
pub use nested::Offload;
pub use offload::{InFlight, Launch, clause};
pub use profile::path::Path;
pub use queue::{Batch, Cuboid, FileLoad, FileSave, Piece, Rect, Transfer, TransferScope};
pub use registry::lookup;
pub use unified::{Unified, UnifiedView, UnifiedViewMut};

/// The traits that signatures show. A program names them only to write generic code.
pub mod traits {
    pub use crate::buffer::Contents;
    pub use crate::copy::{Destination, Element, Owned, Source, Tracked};
    pub use crate::nested::Deep;
    pub use crate::offload::{Input, Linked, Output};
    pub use crate::queue::{Fenced, HostPiece};
}

/// The type behind [`Pinned`] and [`Managed`], which has all their methods.
pub mod host_box {
    pub use crate::buffer::{HostBox, HostMemory, ManagedMemory, PinnedMemory};
}

/// What cuheap tells about itself.
pub mod info {
    pub use crate::config::{Origin, Setting, Settings};
    pub use crate::counters::{KindStats, Stats, TransferStats, UnifiedStats};
    pub use crate::heap::{Outlook, PoolStats};
    pub use crate::offload::MappingInfo;
    pub use crate::registry::Block;
}

#[doc(hidden)]
pub use nested::derive as __derive;

// The reference of 0.1.0 shows these at the root.
#[doc(hidden)]
pub use {host_box::*, info::*, traits::*};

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
        nested: "../docs/nested.md",
        policies: "../docs/policies.md",
        profiling: "../docs/profiling.md",
        settings: "../docs/settings.md",
        testing: "../docs/testing.md",
        unified: "../docs/unified.md",
    }
}
