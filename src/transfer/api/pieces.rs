//! Copies of scattered pieces and of 2-D blocks.

use std::ops::Range;

use bytemuck::Pod;

use crate::order::Access;
use crate::transfer::call::Call;
use crate::transfer::end::{Destination, End, Source};
use crate::transfer::queue::Queue;
use crate::transfer::shape::{Rows, Run, Shape};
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
    pub(crate) fn offset_within(&self, len: usize, side: &str) -> Result<usize> {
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

impl Queue {
    /// Copies many pieces of `src` to `dst` in one go. The pieces must not overlap in `dst`.
    #[track_caller]
    pub fn copy_pieces<S, D>(&self, src: &S, dst: &mut D, pieces: &[Piece]) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let lengths = (src.element_count(), dst.element_count());
        let runs = pieces.iter().enumerate().map(|(index, piece)| {
            Ok(Run {
                src: place::<S::Elem>(index, piece.src, piece.len, lengths.0, "source")?,
                dst: place::<S::Elem>(index, piece.dst, piece.len, lengths.1, "destination")?,
                len: piece.len * size_of::<S::Elem>(),
            })
        });
        let runs = disjoint::<S::Elem>(runs.collect::<Result<_>>()?)?;
        let call = Call::begin(self)?;
        // SAFETY: `place` has checked every run.
        unsafe {
            call.copy_runs(
                &src.as_end(self.stream()),
                &dst.as_end_mut(self.stream()),
                runs,
            )
        }
    }

    /// Copies many host slices, each to its offset in `dst`, in one go. They must not overlap there.
    #[track_caller]
    pub fn gather<'a, D>(
        &self,
        pieces: impl IntoIterator<Item = (&'a [D::Elem], usize)>,
        dst: &mut D,
    ) -> Result<()>
    where
        D: ?Sized + Destination,
    {
        let len = dst.element_count();
        let runs = pieces
            .into_iter()
            .enumerate()
            .map(|(index, (piece, offset))| {
                Ok(Run {
                    src: piece.as_ptr() as u64,
                    dst: place::<D::Elem>(index, offset, piece.len(), len, "destination")?,
                    len: size_of_val(piece),
                })
            });
        let runs = disjoint::<D::Elem>(runs.collect::<Result<_>>()?)?;
        let call = Call::begin(self)?;
        // SAFETY: the sources are borrowed for `'a`, and `place` has checked the rest.
        unsafe {
            call.copy_runs(
                &End::anywhere(Access::Read),
                &dst.as_end_mut(self.stream()),
                runs,
            )
        }
    }

    /// Fills many host slices, each from its offset in `src`, in one go.
    #[track_caller]
    pub fn scatter<'a, S>(
        &self,
        src: &S,
        pieces: impl IntoIterator<Item = (usize, &'a mut [S::Elem])>,
    ) -> Result<()>
    where
        S: ?Sized + Source,
    {
        let len = src.element_count();
        let runs = pieces
            .into_iter()
            .enumerate()
            .map(|(index, (offset, piece))| {
                Ok(Run {
                    src: place::<S::Elem>(index, offset, piece.len(), len, "source")?,
                    len: size_of_val(piece),
                    dst: piece.as_mut_ptr() as u64,
                })
            });
        let runs = runs.collect::<Result<_>>()?;
        let call = Call::begin(self)?;
        // SAFETY: the destinations are borrowed exclusively for `'a`, and `place` has checked the rest.
        unsafe {
            call.copy_runs(
                &src.as_end(self.stream()),
                &End::anywhere(Access::Write),
                runs,
            )
        }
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
    #[track_caller]
    pub fn copy_2d<S, D>(&self, src: &S, from: Rect, dst: &mut D, to: Rect) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let mut rows =
            rows_between::<S::Elem>((&from, src.element_count()), (&to, dst.element_count()))?;
        let call = Call::begin(self)?;
        let (src, dst) = (src.as_end(self.stream()), dst.as_end_mut(self.stream()));
        rows.first.src += src.address;
        rows.first.dst += dst.address;
        // SAFETY: both blocks have been checked.
        unsafe { call.copy(&src, &dst, Shape::of_rows(rows)) }
    }
}

impl End<'_> {
    /// Stands for many borrowed host slices, whose offsets from it are their addresses.
    fn anywhere(access: Access) -> Self {
        End::host(
            std::ptr::slice_from_raw_parts::<u8>(std::ptr::null(), 0),
            access,
        )
    }
}

impl Call<'_> {
    /// # Safety
    /// As for [`copy`](Self::copy), with the addresses of `runs` counted from those of the ends.
    unsafe fn copy_runs(&self, src: &End, dst: &End, mut runs: Vec<Run>) -> Result<()> {
        for run in &mut runs {
            run.src += src.address;
            run.dst += dst.address;
        }
        // SAFETY: by the caller's promise.
        unsafe { self.copy(src, dst, Shape::of_runs(runs)) }
    }
}

/// The rows between two blocks, each given with the length of its matrix. The addresses are byte
/// offsets into the matrices.
pub(crate) fn rows_between<T: Pod>(
    (from, src_len): (&Rect, usize),
    (to, dst_len): (&Rect, usize),
) -> Result<Rows> {
    let size = size_of::<T>();
    let src = (from.offset_within(src_len, "source")? * size) as u64;
    let dst = (to.offset_within(dst_len, "destination")? * size) as u64;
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

/// The byte offset of piece `index`, if its `len` elements at `start` lie within `room`.
fn place<T>(index: usize, start: usize, len: usize, room: usize, side: &str) -> Result<u64> {
    if start.checked_add(len).is_some_and(|end| end <= room) {
        return Ok((start * size_of::<T>()) as u64);
    }
    Err(Error::new(
        ErrorKind::InvalidArgument,
        format_args!(
            "piece {index}, of {len} elements at {start}, does not lie within the {side}'s {room}"
        ),
    ))
}

/// Sorts `runs` by destination, and refuses them if they overlap there.
fn disjoint<T>(mut runs: Vec<Run>) -> Result<Vec<Run>> {
    runs.retain(|run| run.len > 0);
    runs.sort_unstable_by_key(|run| run.dst);
    match (runs.windows(2)).find(|pair| pair[0].dst + pair[0].len as u64 > pair[1].dst) {
        None => Ok(runs),
        Some(pair) => Err(Error::new(
            ErrorKind::InvalidArgument,
            format_args!(
                "two pieces write element {} of the destination",
                pair[1].dst as usize / size_of::<T>()
            ),
        )),
    }
}
