//! Copies: the queue, the choice of a path, and the paths.
//!
//! A public call in `api` turns its arguments into two `End`s and a `Shape`. A `Call` orders them
//! after earlier work, `plan` splits the shape by what its host memory is, `path` chooses for each
//! part, and `execute` hands the parts to `dma` or `staging`.

mod api;
mod call;
mod dma;
mod end;
mod execute;
pub(crate) mod observe;
mod path;
mod plan;
mod queue;
mod shape;
mod snapshot;
mod staging;

pub use api::{FileLoad, Piece, Rect, Transfer, TransferScope};
pub use end::{Destination, Owned, Source, Tracked};
pub use path::Path;
pub use queue::Queue;

pub(crate) use call::Call;
pub(crate) use end::{End, Keeper};
pub(crate) use path::Timing;
pub(crate) use plan::require_own;
pub(crate) use shape::{Direction, Rows, Run, Shape};
