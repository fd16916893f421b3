//! Copies of scattered pieces and of 2-D blocks.

use std::ops::Range;

use crate::copy::{Destination, Queue, Rows, Run, Shape, Source, Timing};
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

/// A block of a row-major matrix, in elements. For a column-major one, swap rows and columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rect {
    /// The rows of the block.
    pub rows: Range<usize>,
    /// The columns of the block.
    pub columns: Range<usize>,
    /// The distance from one row of the matrix to the next.
    pub pitch: usize,
}

impl Rect {
    /// The block at `rows` and `columns` of a matrix whose rows are `pitch` apart.
    pub fn new(rows: Range<usize>, columns: Range<usize>, pitch: usize) -> Self {
        Self {
            rows,
            columns,
            pitch,
        }
    }

    /// The whole of a matrix with no gaps between its rows.
    pub fn dense(rows: usize, columns: usize) -> Self {
        Self::new(0..rows, 0..columns, columns)
    }

    /// The offset of the first element, if the block lies within `len` elements.
    fn offset_within(&self, len: usize, side: &str) -> Result<usize> {
        let Self {
            rows,
            columns,
            pitch,
        } = self;
        let end = match rows.is_empty() || columns.is_empty() {
            true => Some(0),
            false => {
                ((rows.end - 1).checked_mul(*pitch)).and_then(|row| row.checked_add(columns.end))
            }
        };
        let is_ordered = rows.start <= rows.end && columns.start <= columns.end;
        match end {
            Some(0) if is_ordered => Ok(0),
            Some(end) if is_ordered && end <= len && columns.end <= *pitch => {
                Ok(rows.start * pitch + columns.start)
            }
            _ => Err(Error::new(
                ErrorKind::InvalidArgument,
                format_args!(
                    "rows {rows:?} and columns {columns:?}, at a pitch of {pitch}, do not lie \
                     within the {side}'s {len} elements"
                ),
            )),
        }
    }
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
        let runs = pieces.iter().enumerate().map(|(index, piece)| {
            Ok(Run {
                src: place::<S::Elem>(index, piece.src, piece.len, &src, "source")?,
                dst: place::<S::Elem>(index, piece.dst, piece.len, &dst, "destination")?,
                len: piece.len * size_of::<S::Elem>(),
            })
        });
        let runs = disjoint::<S::Elem>(runs.collect::<Result<_>>()?, &dst)?;
        // SAFETY: `place` has checked every run.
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
                dst: place::<D::Elem>(index, offset, piece.len(), &dst, "destination")?,
                len: size_of_val(piece),
            })
        });
        let runs = disjoint::<D::Elem>(runs.collect::<Result<_>>()?, &dst)?;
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
                src: place::<S::Elem>(index, offset, piece.len(), &src, "source")?,
                len: size_of_val(piece),
                dst: piece.as_mut_ptr() as u64,
            })
        });
        let shape = Shape::of_runs(runs.collect::<Result<_>>()?);
        // SAFETY: the destinations are borrowed exclusively for `'a`, and `place` has checked the rest.
        unsafe { self.copy_part([src, many_slices().with(Access::Write)], shape) }
    }

    /// Copies a block of one matrix to a block of the same shape in another.
    ///
    /// ```no_run
    /// use cuheap::Rect;
    ///
    /// # let queue = cuheap::Queue::open(0)?;
    /// let image = vec![0u8; 1080 * 1920];
    /// let mut crop = queue.zeros(224 * 224)?;
    /// queue.copy_2d(&image, Rect::new(100..324, 500..724, 1920), &mut crop, Rect::dense(224, 224))?;
    /// # Ok::<(), cuheap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if a block lies outside its matrix, and
    /// [`ErrorKind::LengthMismatch`] if the two differ in shape.
    #[track_caller]
    pub fn copy_2d<S, D>(&self, src: &S, from: Rect, dst: &mut D, to: Rect) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let inspector = self.inspector()?;
        let (src, dst) = (src.byte_range(inspector), dst.byte_range_mut(inspector));
        let rows = rows_between((&from, &src), (&to, &dst), ["source", "destination"])?;
        // SAFETY: `rows_between` has checked both blocks.
        unsafe { self.copy_part([src, dst], Shape::of_rows(rows)) }
    }

    /// # Safety
    /// The shape lies within the ends, or in host slices that are borrowed as the ends say.
    #[track_caller]
    unsafe fn copy_part(&self, ends: [ByteRange; 2], shape: Shape) -> Result<()> {
        let call = self.call()?;
        // SAFETY: the caller has checked the shape, and a blocking copy outlasts no borrow.
        unsafe { self.copy_shape(&call, ends, shape, Timing::Blocking) }.map(drop)
    }
}

/// Stands for many borrowed host slices.
fn many_slices() -> ByteRange<'static> {
    ByteRange::borrowed::<u8>(&[])
}

/// The rows between two blocks, each given with its matrix. `sides` names the matrices in errors.
pub(crate) fn rows_between(
    (from, src): (&Rect, &ByteRange),
    (to, dst): (&Rect, &ByteRange),
    sides: [&str; 2],
) -> Result<Rows> {
    let size = src.element_size();
    let src = src.address + (from.offset_within(src.len, sides[0])? * size) as u64;
    let dst = dst.address + (to.offset_within(dst.len, sides[1])? * size) as u64;
    let (count, width) = (from.rows.len(), from.columns.len());
    if (count, width) != (to.rows.len(), to.columns.len()) {
        return Err(Error::new(
            ErrorKind::LengthMismatch,
            format_args!(
                "the source block is {count} by {width} and the destination block is {} by {}",
                to.rows.len(),
                to.columns.len()
            ),
        ));
    }
    // Only an empty block or a single row can have lengths or pitches that overflow.
    let len = if count == 0 { 0 } else { width * size };
    Ok(Rows {
        first: Run { src, dst, len },
        count,
        src_pitch: from.pitch.saturating_mul(size),
        dst_pitch: to.pitch.saturating_mul(size),
    })
}

/// The address of piece `index`, if its `len` elements at `start` lie within `whole`.
fn place<T>(index: usize, start: usize, len: usize, whole: &ByteRange, side: &str) -> Result<u64> {
    let room = whole.len;
    if start.checked_add(len).is_some_and(|end| end <= room) {
        return Ok(whole.address + (start * size_of::<T>()) as u64);
    }
    Err(Error::new(
        ErrorKind::InvalidArgument,
        format_args!(
            "piece {index}, of {len} elements at {start}, does not lie within the {side}'s {room}"
        ),
    ))
}

/// Sorts `runs` by destination, and refuses them if they overlap there.
fn disjoint<T>(mut runs: Vec<Run>, dst: &ByteRange) -> Result<Vec<Run>> {
    runs.retain(|run| run.len > 0);
    runs.sort_unstable_by_key(|run| run.dst);
    match (runs.windows(2)).find(|pair| pair[0].dst + pair[0].len as u64 > pair[1].dst) {
        None => Ok(runs),
        Some(pair) => Err(Error::new(
            ErrorKind::InvalidArgument,
            format_args!(
                "two pieces write element {} of the destination",
                (pair[1].dst - dst.address) as usize / size_of::<T>()
            ),
        )),
    }
}
