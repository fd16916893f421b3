//! The host data that a call names.

use std::ops::Range;

use crate::config::{Key, settings};
use crate::copy::{Direction, Rows, Run, Shape};
use crate::gpu::ByteRange;
use crate::queue::{Rect, rows_between};
use crate::{Kind, Result, kind_of};

/// The addresses of a slice, which have no tracker and so borrow nothing.
pub(super) type HostRange = ByteRange<'static>;

pub(super) fn is_strict() -> bool {
    settings().fix(Key::Strict).strict()
}

pub(super) fn is_managed(host: &ByteRange) -> bool {
    kind_of(host.address as *const u8) == Kind::Managed
}

/// Whether kernels use this memory where it is, so that it never has a mirror.
pub(super) fn is_shared(host: &ByteRange) -> bool {
    !is_strict() && is_managed(host)
}

/// What an update moves: all of a slice, or a block of a matrix.
#[derive(Clone, Copy)]
pub(super) struct Section {
    /// From the first byte of the first row to the last of the last.
    pub(super) span: HostRange,
    /// With the host's addresses on both sides.
    rows: Rows,
}

impl Section {
    pub(super) fn whole(span: HostRange) -> Self {
        let (src, dst, len) = (span.address, span.address, span.size);
        let rows = Run { src, dst, len }.into();
        Self { span, rows }
    }

    pub(super) fn within(matrix: HostRange, block: &Rect) -> Result<Self> {
        let rows = rows_between((block, &matrix), (block, &matrix), ["slice"; 2])?;
        Ok(match rows.first.len {
            0 => Self::whole(matrix.slice(..0)),
            _ => Self {
                span: matrix.at(rows.host_span(Direction::Up)),
                rows,
            },
        })
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = Range<u64>> {
        let runs = (0..self.rows.count).map(|row| self.rows.row(row));
        runs.map(|run| run.src..run.src + run.len as u64)
    }

    /// The copy between this section and its mirror, which starts at `device`.
    pub(super) fn shape(&self, device: u64, direction: Direction) -> Shape {
        let mut rows = self.rows;
        match direction {
            Direction::Up => rows.first.dst = device,
            Direction::Down => rows.first.src = device,
        }
        Shape::of_rows(rows)
    }
}
