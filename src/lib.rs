//! A memory allocator for CUDA programs.

// Leaves, for every layer.
mod config;
mod counters;
mod error;
pub mod profile;

// The layers. Each uses only those above it.
mod driver;

mod registry;

mod backing;

mod heap;

mod order;

mod buffer;

mod transfer;

mod offload;

pub use {bytemuck, cudarc};

pub use error::{Error, ErrorKind, Result};
pub use transfer::Source;
#[allow(unused_imports)]
pub use {
    backing::*, buffer::*, config::*, counters::*, driver::*, heap::*, offload::*, registry::*,
    transfer::*,
};
