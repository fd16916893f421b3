//! A stand-in `libcuda`, so that cuheap and cudarc run their real code on a machine with no GPU.
//!
//! It is strict where hardware is forgiving: streams run late, fresh memory is dirty, device memory
//! faults on CPU access and kernels check every pointer. Where it differs from a GPU in any other
//! way, it is wrong. As a `cdylib` it has its own Rust runtime, so it never enters the program's
//! global allocator.
//!
//! The tables live under one lock (`state`), which nobody holds while waiting or moving data. Only a
//! release of memory holds other threads up, as it does on a GPU.

// No crate can be used here (see build.rs), and the files that are shared with cuheap name this one.
extern crate self as libc;
use os::*;

#[macro_use]
mod entry;

mod abi;
mod context;
mod controls;
mod device;
mod error;
mod faults;
mod memory;
mod os;
mod release;
mod settings;
mod state;
mod sync;
mod work;

// cuheap's own readers, so that the simulator's variables take values just as its settings do. The
// files are links, which `cargo package` follows.
#[allow(dead_code)]
#[path = "shared/text.rs"]
mod base;
#[allow(dead_code)]
#[path = "shared/format.rs"]
mod format;
