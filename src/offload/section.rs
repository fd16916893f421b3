//! The host data that a call names.

use std::ops::Range;

use crate::config::{Key, Policy, settings};
use crate::copy::{Direction, Rows, Run, Shape};
use crate::counters::Stats;
use crate::gpu::ByteRange;
use crate::queue::{Rect, rows_between};
use crate::{Fallback, Kind, Result, kind_of, lookup};

/// The addresses of a slice, which have no tracker and so borrow nothing.
pub(super) type HostRange = ByteRange<'static>;

pub(super) fn is_strict() -> bool {
    settings().fix(Key::Strict).strict()
}

/// Whether the checks that read all of the host's data are made.
pub(super) fn is_checked() -> bool {
    cfg!(debug_assertions) || is_strict()
}

/// How often the program was served plain memory because `kind` had run out or was refused.
pub(super) fn fallbacks(kind: Kind) -> u64 {
    let stats = Stats::read([0; Kind::ALL.len()]).kind(kind);
    stats.fallbacks_for(Fallback::LimitReached) + stats.fallbacks_for(Fallback::Refused)
}

/// Whether `host` is plain memory where the program has reason to count on managed memory.
pub(super) fn has_fallen_back(host: &ByteRange) -> bool {
    let settings = settings();
    settings.policy() == Policy::Managed
        && settings.managed_limit() != Some(0)
        && !is_strict()
        && lookup(host.address as *const u8)
            .is_some_and(|block| block.kind() == Kind::Plain && block.size() >= settings.min_size())
        && fallbacks(Kind::Managed) > 0
}

pub(super) fn is_managed(host: &ByteRange) -> bool {
    kind_of(host.address as *const u8) == Kind::Managed
}

/// Whether kernels use this memory where it is, so that it needs no mirror.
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

    pub(super) fn is_strided(&self) -> bool {
        self.rows.count * self.rows.first.len < self.span.size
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
