//! The public calls of `Queue`, a file for each family.

mod asynchronous;
mod blocking;
mod capture;
mod file;
mod handle;
mod pieces;
mod prefetch;
mod streams;

pub use asynchronous::TransferScope;
pub use file::{FileLoad, FileSave};
pub use handle::Transfer;
pub use pieces::{HostPiece, Piece, Rect};

pub(crate) use handle::Aliased;
pub(crate) use pieces::rows_between;

use crate::copy::{Destination, Source};
use crate::gpu::{ByteRange, Inspector};
use crate::{Error, ErrorKind, Result};

/// The two ends of a copy of all of `src` to all of `dst`.
#[inline]
fn whole_ends<'a, S, D>(
    inspector: &'static Inspector,
    src: &'a S,
    dst: &'a mut D,
) -> Result<[ByteRange<'a>; 2]>
where
    S: ?Sized + Source,
    D: ?Sized + Destination<Elem = S::Elem>,
{
    let (src, dst) = (src.byte_range(inspector), dst.byte_range_mut(inspector));
    require_same_length(src.len, dst.len).map(|()| [src, dst])
}

#[inline]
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
