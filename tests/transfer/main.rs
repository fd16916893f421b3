//! The boxes and the copies, under the system allocator, on a GPU and on the simulator alike.
//!
//! A test that reads counters, captures, or checks that something does not wait runs in a process of
//! its own, since its neighbours' frees and synchronisations would disturb it.

mod buffer;
mod common;
mod model;

mod asynchronous;
mod batches;
mod blocking;
mod boxes;
mod capture;
mod contexts;
mod device_memory;
mod elements;
mod errors;
mod faults;
mod files;
mod foreign;
mod interop;
mod lifetimes;
mod packing;
mod parts;
mod pieces;
mod pools;
mod random;
mod raw;
mod staging;
mod streams;

cuheap_support::init!();
