//! Which bytes go where.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::gpu::{ByteRange, Gpu};

/// Contiguous bytes and their two addresses. The copy kernel reads a table of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Run {
    pub(crate) src: u64,
    pub(crate) dst: u64,
    pub(crate) len: usize,
}

impl Run {
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        Self {
            src: self.src + offset as u64,
            dst: self.dst + offset as u64,
            len,
        }
    }

    /// The address on the host's side of a copy in `direction`.
    fn host_mut(&mut self, direction: Direction) -> &mut u64 {
        match direction {
            Direction::Up => &mut self.src,
            Direction::Down => &mut self.dst,
        }
    }

    pub(super) fn host(mut self, direction: Direction) -> u64 {
        *self.host_mut(direction)
    }

    /// The same run, with `address` on the host's side.
    pub(crate) fn with_host(mut self, direction: Direction, address: u64) -> Self {
        *self.host_mut(direction) = address;
        self
    }
}

/// The way that a copy crosses the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}

impl Direction {
    pub(super) fn reversed(self) -> Self {
        match self {
            Self::Up => Self::Down,
            Self::Down => Self::Up,
        }
    }
}

/// `count` runs like `first`, each a pitch further on. No pitch is less than a run's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rows {
    pub(crate) first: Run,
    pub(crate) count: usize,
    pub(crate) src_pitch: usize,
    pub(crate) dst_pitch: usize,
}

impl From<Run> for Rows {
    fn from(first: Run) -> Self {
        Self {
            first,
            count: 1,
            src_pitch: first.len,
            dst_pitch: first.len,
        }
    }
}

impl Rows {
    pub(crate) fn row(&self, index: usize) -> Run {
        Run {
            src: self.first.src + (index * self.src_pitch) as u64,
            dst: self.first.dst + (index * self.dst_pitch) as u64,
            len: self.first.len,
        }
    }

    /// From the first byte of the first row to the last of the last, on the host's side. There is a
    /// row at least.
    pub(crate) fn host_span(&self, direction: Direction) -> Range<u64> {
        self.first.host(direction)..self.row(self.count - 1).host(direction) + self.first.len as u64
    }

    pub(super) fn runs(&self) -> Vec<Run> {
        (0..self.count).map(|index| self.row(index)).collect()
    }
}

/// The addresses at which the device buffers of a copy begin, in order.
///
/// A pool lays its blocks side by side, and the driver refuses a copy that runs from one into the next.
/// So no runs are joined at these.
#[derive(Default)]
pub(super) struct Seams(Vec<u64>);

impl Seams {
    /// Those of `ranges`, for a copy on a stream of `gpu`.
    pub(super) fn of(gpu: &'static Gpu, ranges: &[ByteRange]) -> Self {
        let on_gpu = ranges.iter().filter(|range| range.gpu(gpu).is_some());
        let mut starts: Vec<_> = on_gpu.map(|range| range.address).collect();
        starts.sort_unstable();
        Self(starts)
    }

    fn has(&self, address: u64) -> bool {
        self.0.binary_search(&address).is_ok()
    }

    /// Into how many stretches `runs` fall, in their order, on the host's side of a copy in `direction`.
    pub(super) fn stretches(&self, runs: &[Run], direction: Direction) -> usize {
        let is_break = |pair: &&[Run]| {
            let next = pair[1].host(direction);
            pair[0].host(direction) + pair[0].len as u64 != next || self.has(next)
        };
        runs.windows(2).filter(is_break).count() + 1
    }

    /// As [`Shape::of_runs`], for runs that may lie in several buffers.
    pub(super) fn join(&self, mut runs: Vec<Run>) -> Shape {
        runs.retain(|run| run.len > 0);
        runs.dedup_by(|next, run| {
            let follows =
                run.part(run.len, next.len) == *next && !self.has(next.src) && !self.has(next.dst);
            run.len += if follows { next.len } else { 0 };
            follows
        });
        Shape::Runs(runs.into())
    }
}

/// The bytes of one copy. No two runs overlap in the destination, and none is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Runs(SmallVec<[Run; 1]>),
    Rows(Rows),
}

impl From<Run> for Shape {
    #[inline]
    fn from(run: Run) -> Self {
        Self::single(run.src, run.dst, run.len)
    }
}

impl Shape {
    #[inline]
    pub(crate) fn single(src: u64, dst: u64, len: usize) -> Self {
        match len {
            0 => Self::Runs(SmallVec::new()),
            _ => Self::Runs(SmallVec::from_buf([Run { src, dst, len }])),
        }
    }

    /// All of `src` to all of `dst`, which must be as long.
    #[inline]
    pub(crate) fn whole(src: &ByteRange, dst: &ByteRange) -> Self {
        assert_eq!(src.size, dst.size);
        Self::single(src.address, dst.address, src.size)
    }

    /// Drops the empty runs, and joins those that follow each other on both sides.
    pub(crate) fn of_runs(runs: Vec<Run>) -> Self {
        Seams::default().join(runs)
    }

    pub(crate) fn of_rows(rows: Rows) -> Self {
        let Run { src, dst, len } = rows.first;
        if len == 0 || rows.count <= 1 || (rows.src_pitch == len && rows.dst_pitch == len) {
            return Self::single(src, dst, len * rows.count);
        }
        Self::Rows(rows)
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Runs(runs) => runs.iter().map(|run| run.len).sum(),
            Self::Rows(rows) => rows.first.len * rows.count,
        }
    }

    /// Its one block of rows, or each of its runs as a block of one row.
    pub(super) fn as_rows(&self) -> impl Iterator<Item = Rows> {
        let (runs, rows) = match self {
            Self::Runs(runs) => (&runs[..], None),
            Self::Rows(rows) => (&[][..], Some(*rows)),
        };
        runs.iter().map(|&run| run.into()).chain(rows)
    }

    /// The only run, if there is just one.
    #[inline]
    pub(super) fn contiguous(&self) -> Option<Run> {
        match self {
            Self::Runs(runs) if runs.len() == 1 => Some(runs[0]),
            _ => None,
        }
    }
}

/// A shape with its runs laid end to end, as they lie in staging memory.
pub(super) struct Tape {
    shape: Shape,
    /// For `Shape::Runs`, the offset at which each run ends.
    ends: SmallVec<[usize; 1]>,
    len: usize,
    seams: Seams,
}

impl Tape {
    /// For a shape whose device side, if it has one, lies in one buffer.
    pub(super) fn new(shape: Shape) -> Self {
        Self::across(shape, Seams::default())
    }

    pub(super) fn across(shape: Shape, seams: Seams) -> Self {
        let mut ends = SmallVec::new();
        if let Shape::Runs(runs) = &shape {
            ends.extend(runs.iter().scan(0, |end, run| {
                *end += run.len;
                Some(*end)
            }));
        }
        let len = shape.size();
        Self {
            shape,
            ends,
            len,
            seams,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn contiguous(&self) -> Option<Run> {
        self.shape.contiguous()
    }

    /// Calls `visit` on the runs of `range`, cut to fit, each with its offset in the range.
    pub(super) fn for_each_run(&self, range: Range<usize>, mut visit: impl FnMut(usize, Run)) {
        let mut index = match &self.shape {
            Shape::Runs(_) => self.ends.partition_point(|&end| end <= range.start),
            Shape::Rows(rows) => range.start / rows.first.len,
        };
        let mut at = range.start;
        while at < range.end {
            let (run, end) = match &self.shape {
                Shape::Runs(runs) => (runs[index], self.ends[index]),
                Shape::Rows(rows) => (rows.row(index), (index + 1) * rows.first.len),
            };
            let len = end.min(range.end) - at;
            visit(at - range.start, run.part(run.len - (end - at), len));
            at += len;
            index += 1;
        }
    }

    /// The copies between the device and staging memory at `slot` that holds `range`.
    pub(super) fn through_slot(
        &self,
        range: Range<usize>,
        slot: u64,
        direction: Direction,
    ) -> SmallVec<[Shape; 2]> {
        let in_slot = |offset: usize| slot + (offset - range.start) as u64;
        if let Some(run) = self.contiguous() {
            let part = (run.part(range.start, range.len())).with_host(direction, slot);
            return smallvec![part.into()];
        }
        let mut shapes = SmallVec::new();
        let mut loose = [range.clone(), 0..0];
        if let Shape::Rows(rows) = &self.shape {
            let width = rows.first.len;
            let whole = range.start.div_ceil(width)..range.end / width;
            if whole.len() > 1 {
                let (start, end) = (whole.start * width, whole.end * width);
                let mut packed = Rows {
                    first: rows.row(whole.start).with_host(direction, in_slot(start)),
                    count: whole.len(),
                    ..*rows
                };
                match direction {
                    Direction::Up => packed.src_pitch = width,
                    Direction::Down => packed.dst_pitch = width,
                }
                shapes.push(Shape::of_rows(packed));
                loose = [range.start..start, end..range.end];
            }
        }
        let mut runs = Vec::new();
        for part in loose {
            let start = part.start;
            self.for_each_run(part, |offset, run| {
                runs.push(run.with_host(direction, in_slot(start + offset)));
            });
        }
        shapes.push(self.seams.join(runs));
        shapes
    }
}
