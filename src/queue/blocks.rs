//! Copies of 2-D and 3-D blocks.

use std::ops::Range;

use crate::copy::{Destination, Queue, Rows, Run, Shape, Source};
use crate::gpu::ByteRange;
use crate::{Error, ErrorKind, Result};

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

/// A block of a 3-D array that is a stack of row-major matrices, in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cuboid {
    /// The matrices that the block passes through.
    pub planes: Range<usize>,
    /// The block's part of each of them.
    pub rect: Rect,
    /// The distance from one matrix to the next.
    pub pitch: usize,
}

impl Cuboid {
    /// The block at `rect` of `planes`, in an array whose matrices are `pitch` elements apart.
    pub fn new(planes: Range<usize>, rect: Rect, pitch: usize) -> Self {
        Self {
            planes,
            rect,
            pitch,
        }
    }

    /// The whole of an array with no gaps between its rows or its matrices.
    pub fn dense(planes: usize, rows: usize, columns: usize) -> Self {
        Self::new(
            0..planes,
            Rect::dense(rows, columns),
            rows.saturating_mul(columns),
        )
    }

    /// Matrix `plane` of `array`, cut off where the array ends.
    fn matrix<'a>(&self, plane: usize, array: &ByteRange<'a>) -> ByteRange<'a> {
        let start = plane.saturating_mul(self.pitch).min(array.len);
        array.slice(start..start.saturating_add(self.pitch).min(array.len))
    }
}

impl Queue {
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

    /// Copies a block of one 3-D array to a block of the same shape in another.
    ///
    /// # Errors
    /// Those of [`copy_2d`](Self::copy_2d).
    #[track_caller]
    pub fn copy_3d<S, D>(&self, src: &S, from: Cuboid, dst: &mut D, to: Cuboid) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let inspector = self.inspector()?;
        let (src, dst) = (src.byte_range(inspector), dst.byte_range_mut(inspector));
        let shape = planes_between((&from, &src), (&to, &dst))?;
        // SAFETY: `planes_between` has checked both blocks.
        unsafe { self.copy_part([src, dst], shape) }
    }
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

/// The runs between two 3-D blocks, each given with its array.
pub(super) fn planes_between(
    (from, src): (&Cuboid, &ByteRange),
    (to, dst): (&Cuboid, &ByteRange),
) -> Result<Shape> {
    let is_reversed = |planes: &&Range<usize>| planes.start > planes.end;
    if let Some(planes) = [&from.planes, &to.planes].into_iter().find(is_reversed) {
        let message = format!("planes {planes:?} end before they start");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    let (count, other) = (from.planes.len(), to.planes.len());
    if count != other {
        let message =
            format!("the source block has {count} planes and the destination block {other}");
        return Err(Error::new(ErrorKind::LengthMismatch, message));
    }
    let mut runs = Vec::new();
    // The last plane is the first to lie outside an array, so an error comes at once.
    for (source, destination) in from.planes.clone().zip(to.planes.clone()).rev() {
        let (src, dst) = (from.matrix(source, src), to.matrix(destination, dst));
        let rows = rows_between(
            (&from.rect, &src),
            (&to.rect, &dst),
            ["source", "destination"],
        )
        .map_err(|error| {
            error.context(format_args!("from plane {source} to plane {destination}"))
        })?;
        match Shape::of_rows(rows) {
            // Every plane is like this one.
            shape if count == 1 || shape.size() == 0 => return Ok(shape),
            Shape::Runs(run) => runs.extend(run),
            Shape::Rows(rows) => runs.extend((0..rows.count).rev().map(|row| rows.row(row))),
        }
    }
    runs.reverse();
    Ok(Shape::of_runs(runs))
}
