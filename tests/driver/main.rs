//! What cuheap assumes of the CUDA driver. These tests run on a GPU and on the simulator alike, and
//! where the two differ the simulator is wrong. Those under `simulator` are for it alone.
//!
//! A test that watches a stream being busy, captures, or poisons a context runs in a process of its
//! own: the frees and synchronisations of its neighbours would disturb it.

#[macro_use]
mod common;

mod capture;
mod contexts;
mod copies;
mod harness;
mod kernels;
mod pinning;
mod pools;
mod simulator;
mod streams;
mod waits;

cuheap_support::init!();
