//! Many copies, started as one.

use std::borrow::Cow;
use std::fmt;

use super::blocks::{Cuboid, Rect, planes_between, rows_between};
use super::file::BatchedRanges;
use super::handle::{Aliased, Transfer};
use super::pieces::{Piece, runs_of};
use super::require_same_length;
use crate::Result;
use crate::copy::{Destination, Queue, Shape, Tracked};
use crate::gpu::{ByteRange, Inspector};

impl Queue {
    /// Begins a list of copies between any number of buffers, in any direction. They are started
    /// together, and the pieces that go one way travel as one copy.
    ///
    /// ```
    /// # cuheap_test::init!();
    /// use cuheap::{Device, Piece, Pinned};
    ///
    /// # pollster::block_on(async {
    /// # let queue = cuheap::Queue::open(0)?;
    /// # let layers = [Device::<[u16]>::zeroed(&queue, 64 * PAGE)?];
    /// const PAGE: usize = 8192;
    /// let pages = [7, 2, 40].into_iter().enumerate();
    /// let pieces: Vec<_> = pages.map(|(at, page)| Piece { src: page * PAGE, dst: at * PAGE, len: PAGE }).collect();
    /// let mut saved = Pinned::<[u16]>::zeroed(layers.len() * 3 * PAGE);
    /// let mut batch = queue.batch();
    /// for (layer, part) in layers.iter().zip(saved.view_mut(..).into_chunks(3 * PAGE)) {
    ///     batch.copy_pieces(layer, part, &pieces);
    /// }
    /// batch.submit()?.await?;
    /// # Ok::<(), cuheap::Error>(()) }).unwrap();
    /// ```
    pub fn batch<'a>(&'a self) -> Batch<'a> {
        Batch {
            queue: self,
            copies: Vec::new(),
            files: BatchedRanges::default(),
        }
    }
}

/// The copies that [`Queue::batch`] is to start.
///
/// An end is a box, a `Unified` buffer, a view or a cudarc slice, or a reference to one. It stays borrowed
/// until [`submit`](Self::submit), and remembers its copy after that. For other host memory, use
/// [`TransferScope::lend`](crate::TransferScope::lend).
#[must_use = "nothing is copied until `submit` is called"]
pub struct Batch<'a> {
    queue: &'a Queue,
    copies: Vec<(Box<dyn Pair + Send + 'a>, Selection<'a>)>,
    pub(super) files: BatchedRanges<'a>,
}

/// Which elements of its two ends a copy moves.
enum Selection<'a> {
    All,
    Pieces(Cow<'a, [Piece]>),
    Rects([Rect; 2]),
    Cuboids(Box<[Cuboid; 2]>),
}

/// The ends of a copy, with their types erased.
trait Pair {
    fn ranges(&mut self, inspector: &'static Inspector) -> [ByteRange<'_>; 2];
}

impl<S: Tracked, D: Tracked + Destination> Pair for (S, D) {
    fn ranges(&mut self, inspector: &'static Inspector) -> [ByteRange<'_>; 2] {
        [
            self.0.byte_range(inspector),
            self.1.byte_range_mut(inspector),
        ]
    }
}

impl<'a> Batch<'a> {
    /// Adds a copy of all of `src` to `dst`, which must be as long.
    pub fn copy<S, D>(&mut self, src: S, dst: D) -> &mut Self
    where
        S: Tracked + Send + 'a,
        D: Tracked + Destination<Elem = S::Elem> + Send + 'a,
    {
        self.push((src, dst), Selection::All)
    }

    /// Adds copies of many pieces of `src` to `dst`.
    pub fn copy_pieces<S, D>(
        &mut self,
        src: S,
        dst: D,
        pieces: impl Into<Cow<'a, [Piece]>>,
    ) -> &mut Self
    where
        S: Tracked + Send + 'a,
        D: Tracked + Destination<Elem = S::Elem> + Send + 'a,
    {
        self.push((src, dst), Selection::Pieces(pieces.into()))
    }

    /// Adds a copy of a block of one matrix to a block of the same shape in another.
    pub fn copy_2d<S, D>(&mut self, src: S, from: Rect, dst: D, to: Rect) -> &mut Self
    where
        S: Tracked + Send + 'a,
        D: Tracked + Destination<Elem = S::Elem> + Send + 'a,
    {
        self.push((src, dst), Selection::Rects([from, to]))
    }

    /// Adds a copy of a block of one 3-D array to a block of the same shape in another.
    pub fn copy_3d<S, D>(&mut self, src: S, from: Cuboid, dst: D, to: Cuboid) -> &mut Self
    where
        S: Tracked + Send + 'a,
        D: Tracked + Destination<Elem = S::Elem> + Send + 'a,
    {
        self.push((src, dst), Selection::Cuboids(Box::new([from, to])))
    }

    fn push(&mut self, ends: impl Pair + Send + 'a, selection: Selection<'a>) -> &mut Self {
        self.copies.push((Box::new(ends), selection));
        self
    }

    /// Starts the copies, and returns at once if the queue [has room](Queue::has_room). Later uses of
    /// the ends come after them, and so do the queue's later file copies. Other work on the queue waits for
    /// all but the batch's file copies.
    ///
    /// # Errors
    /// Those of the blocking forms on [`Queue`], with the number of the copy. If the list has a fault,
    /// nothing is copied.
    #[track_caller]
    pub fn submit(mut self) -> Result<Transfer<()>> {
        let (call, inspector) = (self.queue.call()?, self.queue.inspector()?);
        let mut copies = Vec::with_capacity(self.copies.len());
        for (index, (pair, selection)) in self.copies.iter_mut().enumerate() {
            let ends = pair.ranges(inspector);
            let shape = selection.shape(&ends);
            copies.push((
                ends,
                shape.map_err(|error| error.context(format_args!("copy {index}")))?,
            ));
        }
        let start_files = self.files.prepare(self.queue, &call)?;
        // SAFETY: each shape has been checked against its ends, which track the copies. Destinations are
        // borrowed exclusively, so no two copies conflict.
        let fence = unsafe { self.queue.copy_many(&call, copies) }?;
        let fence = start_files(fence);
        Ok(Transfer::borrowing(Aliased::new(()), fence))
    }
}

impl Selection<'_> {
    fn shape(&self, [src, dst]: &[ByteRange; 2]) -> Result<Shape> {
        const SIDES: [&str; 2] = ["source", "destination"];
        match self {
            Self::All => require_same_length(src.len, dst.len).map(|()| Shape::whole(src, dst)),
            Self::Pieces(pieces) => runs_of(pieces, src, dst).map(Shape::of_runs),
            Self::Rects([from, to]) => {
                rows_between((from, src), (to, dst), SIDES).map(Shape::of_rows)
            }
            Self::Cuboids(blocks) => planes_between((&blocks[0], src), (&blocks[1], dst)),
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} copies on {:?})", self.copies.len(), self.queue)
    }
}
