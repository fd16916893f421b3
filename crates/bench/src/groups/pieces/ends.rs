//! A host buffer and a `Device` box, and the pieces that are copied between them.

use std::fmt;

use anyhow::{Result, bail};
use cuheap::{Piece, Transfer};

use crate::gpu::raw::Batch;
use crate::gpu::{Gpu, Place, Store, arrived};
use crate::harness::{GIB, scaled, size_name};

pub const PIECES: usize = 4096;

#[derive(Clone, Copy)]
pub enum Layout {
    Contiguous,
    Scattered,
}

#[derive(Clone, Copy)]
pub enum Call {
    /// `copy_pieces`, and a wait until the bytes have arrived.
    Blocking,
    /// `batch()`, and a wait for the batch before it.
    Batch,
}

/// What the pieces of a case are like.
#[derive(Clone, Copy)]
pub struct Way {
    pub len: usize,
    pub upward: bool,
    pub on_host: Layout,
}

impl Way {
    /// Orders what belongs to the host and to the device as source and destination, or back.
    pub fn oriented<T>(self, host: T, device: T) -> (T, T) {
        match self.upward {
            true => (host, device),
            false => (device, host),
        }
    }
}

pub struct Ends<'a> {
    gpu: &'a Gpu,
    host: Store,
    device: Store,
    latest_batch: Option<Transfer<()>>,
}

impl<'a> Ends<'a> {
    pub fn new(gpu: &'a Gpu, host: Place) -> Result<Self> {
        let store = |place| Store::new(gpu, &gpu.queue, place, scaled(GIB));
        Ok(Self {
            gpu,
            host: store(host)?,
            device: store(Place::DeviceBox)?,
            latest_batch: None,
        })
    }

    /// The bytes of one copy. Long pieces are fewer, so that they fill a quarter of the ends at most.
    pub fn size(&self, way: Way) -> usize {
        (PIECES * way.len).min(self.host.len() / 4)
    }

    /// Pieces at random places, in random order on each side that is scattered.
    pub fn draw(&self, way: Way) -> Vec<Piece> {
        let (count, room) = (self.size(way) / way.len, self.host.len() / way.len);
        let places = |layout| match layout {
            Layout::Contiguous => Vec::from_iter((fastrand::usize(..room - count)..).take(count)),
            Layout::Scattered => {
                let stripe = room / count;
                let place = |index| index * stripe + fastrand::usize(..stripe);
                let mut places = Vec::from_iter((0..count).map(place));
                fastrand::shuffle(&mut places);
                places
            }
        };
        let piece = |(on_host, on_device): (usize, usize)| {
            let (src, dst) = way.oriented(on_host * way.len, on_device * way.len);
            let len = way.len;
            Piece { src, dst, len }
        };
        let pairs = places(way.on_host)
            .into_iter()
            .zip(places(Layout::Scattered));
        pairs.map(piece).collect()
    }

    pub fn copy(&mut self, way: Way, call: Call, pieces: &[Piece]) -> Result<()> {
        let (queue, all) = (&self.gpu.queue, 0..self.host.len());
        match (call, &mut self.host, &mut self.device) {
            (Call::Blocking, host, device) => {
                let (src, dst) = way.oriented(host, device);
                let (src, mut dst) = (src.source(all.clone()), dst.destination(all));
                arrived(queue, queue.copy_pieces(&*src, &mut *dst, pieces))?;
            }
            (Call::Batch, Store::Pinned(host), Store::DeviceBox(device)) => {
                let mut batch = queue.batch();
                match way.upward {
                    true => batch.copy_pieces(&*host, device, pieces),
                    false => batch.copy_pieces(&*device, host, pieces),
                };
                let earlier = self.latest_batch.replace(batch.submit()?);
                earlier.map_or(Ok(()), Transfer::wait)?;
            }
            (Call::Batch, ..) => bail!("a batch is timed between boxes"),
        }
        Ok(())
    }

    /// Waits for the latest batch.
    pub fn finish(&mut self) -> Result<()> {
        Ok(self.latest_batch.take().map_or(Ok(()), Transfer::wait)?)
    }

    /// The pieces as bare driver calls take them.
    pub fn addresses(&mut self, way: Way, pieces: &[Piece]) -> Batch {
        let stream = self.gpu.queue.stream();
        let (from, to) = way.oriented(self.host.address(stream), self.device.address(stream));
        Batch::of_pieces(from, to, pieces)
    }

    /// Fails unless each of `pieces` has arrived.
    pub fn check(&self, way: Way, pieces: &[Piece]) -> Result<()> {
        let (src, dst) = way.oriented(&self.host, &self.device);
        pieces.iter().try_for_each(|piece| {
            let got = dst.bytes(piece.dst..piece.dst + piece.len);
            (self.gpu).check(got, src.bytes(piece.src..piece.src + piece.len))
        })
    }

    /// Pieces that were copied before would pass their check even if this copy did nothing.
    pub fn copy_new_pieces_and_check(&mut self, way: Way, call: Call) -> Result<()> {
        let pieces = self.draw(way);
        self.copy(way, call, &pieces)?;
        self.finish()?;
        self.check(way, &pieces)
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.upward { "up" } else { "down" };
        write!(f, "{} {direction}", size_name(self.len))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Contiguous => "contiguous",
            Self::Scattered => "scattered",
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Blocking => "blocking",
            Self::Batch => "batch",
        })
    }
}
