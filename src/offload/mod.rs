//! The data environment: which host data has a mirror on a GPU, and kernels that find it.
//!
//! A `table` holds each GPU's `mapping`s by host address. `construct` carries out the two halves of
//! a list of `clause`s on it, for regions, `enter` and `exit` alike. A `launch` has each
//! `argument` resolved through it.

mod argument;
pub mod clause;
mod construct;
mod fault;
mod launch;
mod lend;
mod losses;
mod mapping;
mod region;
mod resolve;
mod scoped;
mod section;
mod table;
mod update;

pub use argument::{Input, Linked, Output};
pub use launch::Launch;
pub use scoped::InFlight;
pub use table::MappingInfo;

/// The line of the user's program that made a call.
type Site = &'static std::panic::Location<'static>;
