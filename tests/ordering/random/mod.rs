//! Random programs that mix cuheap's calls with cudarc's: what they are, and how they are made and
//! run.

mod generate;
mod machine;
mod program;
mod rig;
mod search;

pub use generate::Theme;
pub use machine::{Machine, Seen};
pub use program::*;
pub use rig::Rig;
pub use search::search;
