//! The public calls of `Queue`, a file for each family.

mod asynchronous;
mod blocking;
mod capture;
mod device_box;
mod file;
mod handle;
mod pieces;
mod prefetch;

pub use asynchronous::TransferScope;
pub use file::FileLoad;
pub use handle::Transfer;
pub use pieces::{Piece, Rect};

use super::end::End;
use super::shape::Shape;
use crate::{Error, ErrorKind, Result};

fn require_same_length(src: usize, dst: usize) -> Result<()> {
    if src == dst {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::LengthMismatch,
        format_args!(
            "the source has {src} elements and the destination has {dst}; \
             slice the longer one to the length that you mean"
        ),
    ))
}

/// All of `src` to all of `dst`, which must be as long.
fn whole(src: &End, dst: &End) -> Shape {
    assert_eq!(src.size, dst.size);
    Shape::single(src.address, dst.address, src.size)
}
