//! Copies of scattered pieces.

use crate::copy::{Destination, Queue, Run, Shape, Source, Timing};
use crate::gpu::{Access, ByteRange};
use crate::{Error, ErrorKind, Result};

/// One piece of [`Queue::copy_pieces`], in elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// Where it starts in the source.
    pub src: usize,
    /// Where it starts in the destination.
    pub dst: usize,
    /// How long it is.
    pub len: usize,
}

/// A host slice `S` and its offset, in elements, in the other end of [`Queue::gather`] or
/// [`Queue::scatter`]: `(offset, slice)`, or the same the other way round.
pub trait HostPiece<S> {
    /// The offset and the slice.
    fn into_parts(self) -> (usize, S);
}

macro_rules! host_pieces {
    ($($slice:ty),*) => {$(
        impl<'a, T> HostPiece<$slice> for (usize, $slice) {
            fn into_parts(self) -> Self {
                self
            }
        }

        impl<'a, T> HostPiece<$slice> for ($slice, usize) {
            fn into_parts(self) -> (usize, $slice) {
                (self.1, self.0)
            }
        }
    )*};
}

host_pieces!(&'a [T], &'a mut [T]);

impl Queue {
    /// Copies many pieces of `src` to `dst` in one go. It returns when [`copy`](Self::copy) would.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if a piece lies outside either end, or two overlap in `dst`.
    #[track_caller]
    pub fn copy_pieces<S, D>(&self, src: &S, dst: &mut D, pieces: &[Piece]) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let inspector = self.inspector()?;
        let (src, dst) = (src.byte_range(inspector), dst.byte_range_mut(inspector));
        let runs = runs_of(pieces, &src, &dst)?;
        // SAFETY: `runs_of` has checked every run.
        unsafe { self.copy_part([src, dst], Shape::of_runs(runs)) }
    }

    /// Copies many host slices, each given as `(offset, slice)`, to those offsets of `dst` in one go.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if a piece lies outside `dst`, or two overlap there.
    #[track_caller]
    pub fn gather<'a, D>(
        &self,
        pieces: impl IntoIterator<Item: HostPiece<&'a [D::Elem]>>,
        dst: &mut D,
    ) -> Result<()>
    where
        D: ?Sized + Destination,
    {
        let dst = dst.byte_range_mut(self.inspector()?);
        let runs = pieces.into_iter().enumerate().map(|(index, piece)| {
            let (offset, piece) = piece.into_parts();
            Ok(Run {
                src: piece.as_ptr() as u64,
                dst: place(
                    index,
                    offset,
                    piece.len(),
                    &dst,
                    size_of::<D::Elem>(),
                    "destination",
                )?,
                len: size_of_val(piece),
            })
        });
        let runs = disjoint(runs.collect::<Result<_>>()?, &dst)?;
        // SAFETY: the sources are borrowed for `'a`, and `place` has checked the rest.
        unsafe { self.copy_part([many_slices(), dst], Shape::of_runs(runs)) }
    }

    /// Fills many host slices, each given as `(offset, slice)`, from those offsets of `src` in one go.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if a piece lies outside `src`.
    #[track_caller]
    pub fn scatter<'a, S>(
        &self,
        src: &S,
        pieces: impl IntoIterator<Item: HostPiece<&'a mut [S::Elem]>>,
    ) -> Result<()>
    where
        S: ?Sized + Source,
    {
        let src = src.byte_range(self.inspector()?);
        let runs = pieces.into_iter().enumerate().map(|(index, piece)| {
            let (offset, piece) = piece.into_parts();
            Ok(Run {
                src: place(
                    index,
                    offset,
                    piece.len(),
                    &src,
                    size_of::<S::Elem>(),
                    "source",
                )?,
                len: size_of_val(piece),
                dst: piece.as_mut_ptr() as u64,
            })
        });
        let shape = Shape::of_runs(runs.collect::<Result<_>>()?);
        // SAFETY: the destinations are borrowed exclusively for `'a`, and `place` has checked the rest.
        unsafe { self.copy_part([src, many_slices().with(Access::Write)], shape) }
    }

    /// # Safety
    /// The shape lies within the ends, or in host slices that are borrowed as the ends say.
    #[track_caller]
    pub(super) unsafe fn copy_part(&self, ends: [ByteRange; 2], shape: Shape) -> Result<()> {
        let call = self.call()?;
        // SAFETY: the caller has checked the shape, and a blocking copy outlasts no borrow.
        unsafe { self.copy_shape(&call, ends, shape, Timing::Blocking) }.map(drop)
    }
}

/// Stands for many borrowed host slices.
fn many_slices() -> ByteRange<'static> {
    ByteRange::borrowed::<u8>(&[])
}

/// The runs of `pieces`, if they lie within both ends and are disjoint in `dst`.
pub(super) fn runs_of(pieces: &[Piece], src: &ByteRange, dst: &ByteRange) -> Result<Vec<Run>> {
    let (mut runs, size) = (Vec::with_capacity(pieces.len()), src.element_size());
    for (index, piece) in pieces.iter().enumerate() {
        runs.push(Run {
            src: place(index, piece.src, piece.len, src, size, "source")?,
            dst: place(index, piece.dst, piece.len, dst, size, "destination")?,
            len: piece.len * size,
        });
    }
    disjoint(runs, dst)
}

/// The address of piece `index`, if its `len` elements of `size` bytes at `start` lie within `whole`.
#[inline]
fn place(
    index: usize,
    start: usize,
    len: usize,
    whole: &ByteRange,
    size: usize,
    side: &str,
) -> Result<u64> {
    let room = whole.len;
    if start.checked_add(len).is_some_and(|end| end <= room) {
        return Ok(whole.address + (start * size) as u64);
    }
    Err(Error::new(
        ErrorKind::InvalidArgument,
        format_args!(
            "piece {index}, of {len} elements at {start}, does not lie within the {side}'s {room}"
        ),
    ))
}

/// Refuses `runs` if they overlap in the destination. They come back in the order of one of their sides,
/// so that neighbours can be joined.
fn disjoint(mut runs: Vec<Run>, dst: &ByteRange) -> Result<Vec<Run>> {
    runs.retain(|run| run.len > 0);
    // An upload crosses the link in its source's order, which would otherwise take a second sort.
    let by_source = (runs.is_sorted_by_key(|run| run.src) && !runs.is_sorted_by_key(|run| run.dst))
        .then(|| runs.clone());
    runs.sort_unstable_by_key(|run| run.dst);
    match (runs.windows(2)).find(|pair| pair[0].dst + pair[0].len as u64 > pair[1].dst) {
        None => Ok(by_source.unwrap_or(runs)),
        Some(pair) => Err(Error::new(
            ErrorKind::InvalidArgument,
            format_args!(
                "two pieces write element {} of the destination",
                (pair[1].dst - dst.address) as usize / dst.element_size()
            ),
        )),
    }
}
