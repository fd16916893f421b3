//! The host data that a call names.

use std::fmt;
use std::ops::Range;

use crate::order::Access;
use crate::transfer::{Direction, End, Keeper, Rect, Rows, Run, Shape};
use crate::{Kind, Result, config, kind_of};

/// The addresses of a slice. Having one is no licence to touch them.
#[derive(Clone, Copy)]
pub struct HostRange {
    pub(super) start: u64,
    pub(super) size: usize,
    pub(super) element_size: usize,
}

impl HostRange {
    pub(super) fn of<T>(elements: *const [T]) -> Self {
        Self {
            start: elements.cast::<T>() as u64,
            size: elements.len() * size_of::<T>(),
            element_size: size_of::<T>(),
        }
    }

    pub(super) fn bytes(&self) -> Range<u64> {
        self.start..self.start + self.size as u64
    }

    /// Other addresses of the same data.
    pub(super) fn part(&self, bytes: Range<u64>) -> Self {
        Self {
            start: bytes.start,
            size: (bytes.end - bytes.start) as usize,
            ..*self
        }
    }

    pub(super) fn contains(&self, other: &Self) -> bool {
        self.start <= other.start && other.bytes().end <= self.bytes().end
    }

    /// Whether kernels use this memory where it is, so that it never has a mirror.
    pub(super) fn is_shared(&self) -> bool {
        !config::settings().fix(crate::config::Key::Strict).strict() && self.is_managed()
    }

    pub(super) fn is_managed(&self) -> bool {
        kind_of(self.start as *const u8) == Kind::Managed
    }

    pub(super) fn as_end(&self, access: Access) -> End<'static> {
        End {
            address: self.start,
            size: self.size,
            access,
            keeper: Keeper::Nobody,
        }
    }
}

impl fmt::Display for HostRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Range { start, end } = self.bytes();
        let len = self.size / self.element_size.max(1);
        let plural = if len == 1 { "" } else { "s" };
        write!(f, "{start:#x}..{end:#x} ({len} element{plural})")
    }
}

/// What an update moves: `count` rows of `width` bytes, `pitch` apart.
#[derive(Clone, Copy)]
pub(super) struct Face {
    /// From the first byte of the first row to the last of the last.
    pub(super) span: HostRange,
    count: usize,
    width: usize,
    pitch: usize,
}

impl Face {
    pub(super) fn whole(span: HostRange) -> Self {
        Self {
            span,
            count: 1,
            width: span.size,
            pitch: span.size,
        }
    }

    pub(super) fn within(matrix: HostRange, rect: &Rect) -> Result<Self> {
        let size = matrix.element_size;
        if size == 0 {
            return Ok(Self::whole(matrix));
        }
        let start = matrix.start + (rect.offset_within(matrix.size / size, "slice")? * size) as u64;
        let span = |size| HostRange {
            start,
            size,
            ..matrix
        };
        Ok(match (rect.rows.len(), rect.columns.len()) {
            (0, _) | (_, 0) => Self::whole(span(0)),
            (1, columns) => Self::whole(span(columns * size)),
            (count, columns) => Self {
                span: span(((count - 1) * rect.pitch + columns) * size),
                count,
                width: columns * size,
                pitch: rect.pitch * size,
            },
        })
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = (0..self.count).map(|row| self.span.start + (row * self.pitch) as u64);
        starts.map(|start| start..start + self.width as u64)
    }

    /// The copy between this face and its image, which starts at `device`.
    pub(super) fn shape(&self, device: u64, direction: Direction) -> Shape {
        let (src, dst) = match direction {
            Direction::Up => (self.span.start, device),
            Direction::Down => (device, self.span.start),
        };
        Shape::of_rows(Rows {
            first: Run {
                src,
                dst,
                len: self.width,
            },
            count: self.count,
            src_pitch: self.pitch,
            dst_pitch: self.pitch,
        })
    }
}
