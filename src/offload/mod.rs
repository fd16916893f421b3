//! The data environment: which host data has a mirror on a GPU, and kernels that find it.
//!
//! A `table` holds each GPU's `mapping`s by host address, each with its `mirror`. A `construct`
//! carries out the `entering` and `leaving` halves of a list of `clause`s on it, for regions, `enter`
//! and `exit` alike. A `launch` has each `argument` resolved through it.

mod argument;
pub mod clause;
mod construct;
mod entering;
mod erased;
mod fault;
mod given;
mod info;
mod launch;
mod leaving;
mod lend;
mod linked;
mod losses;
mod mapping;
mod mirror;
mod region;
mod resolve;
mod scoped;
mod section;
mod shadow;
mod sweeper;
mod table;
mod transfer;
mod unmirrored;
mod update;

pub use argument::{Input, Linked, Output};
pub use info::MappingInfo;
pub use launch::Launch;
pub use scoped::InFlight;

/// The line of the user's program that made a call.
type Site = &'static std::panic::Location<'static>;
