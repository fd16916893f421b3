//! Kernel launches, the data environment and the profile.
//!
//! The tests of one process share its present table, so a test that looks at all of it, or counts
//! anything, runs in a process of its own.

mod common;

mod changes;
mod examples;
mod faults;
mod forms;
mod launch;
mod lifetimes;
mod linked;
mod managed;
mod model;
mod ordering;
mod profile;
mod regions;
mod results;
mod unified;
mod updates;

cuheap_support::init!();
