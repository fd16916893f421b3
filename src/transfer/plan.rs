//! Splits a copy by what its host memory is, and chooses a path for each part.

use std::ops::Range;

use smallvec::SmallVec;

use super::end::{End, Keeper};
use super::path::{Ends, HostKind, Path, Timing, choose, staging_threshold};
use super::shape::{Direction, Rows, Shape};
use crate::backing::{self, Ask, Lease, Memory};
use crate::order::Gpu;
use crate::{Error, ErrorKind, Result};

/// From this size on, the driver is asked about each run, and at several points of it.
const WORTH_ASKING: usize = 1 << 20;

/// A part of a copy that takes one path. Pinned host addresses are those that the GPU uses.
pub(super) struct Leg {
    pub(super) path: Path,
    pub(super) shape: Shape,
}

/// Where the two ends of a copy are.
#[derive(Clone, Copy)]
pub(super) enum Span {
    Host,
    Link(Direction),
    Device {
        src: &'static Gpu,
        dst: &'static Gpu,
    },
}

pub(super) struct Plan {
    pub(super) span: Span,
    pub(super) legs: SmallVec<[Leg; 1]>,
    /// To be held until the copy has ended.
    pub(super) leases: Vec<Lease>,
}

impl Plan {
    pub(super) fn new(
        gpu: &'static Gpu,
        (src, dst): (&End, &End),
        shape: Shape,
        timing: Timing,
    ) -> Result<Self> {
        let mut survey = Survey::default();
        let mut parts = SmallVec::<[_; 1]>::new();
        let span = match (src.gpu(gpu), dst.gpu(gpu)) {
            (None, None) => {
                parts.push((Ends::Hosts, shape));
                Span::Host
            }
            (Some(src), Some(dst)) => {
                let same_context = src.raw() == gpu.raw() && dst.raw() == gpu.raw();
                parts.push((Ends::Devices { same_context }, shape));
                Span::Device { src, dst }
            }
            (from @ Some(device), None) | (from @ None, Some(device)) => {
                require_own(gpu, device)?;
                let direction = from.map_or(Direction::Up, |_| Direction::Down);
                survey.split(shape, direction, &mut parts);
                Span::Link(direction)
            }
        };
        let threshold = staging_threshold(timing, matches!(src.keeper, Keeper::Nobody));
        let legs = parts.into_iter().map(|(ends, shape): (Ends, Shape)| Leg {
            path: choose(ends, shape.size(), shape.contiguous().is_some(), threshold),
            shape,
        });
        Ok(Self {
            span,
            legs: legs.filter(|leg| leg.path != Path::Empty).collect(),
            leases: survey.leases,
        })
    }

    /// The path of the copy as a whole.
    pub(super) fn path(&self) -> Path {
        (self.legs.iter()).fold(Path::Empty, |path, leg| path.joined(leg.path))
    }
}

/// Refuses device memory that work on `queue`'s GPU may not reach.
pub(crate) fn require_own(queue: &Gpu, memory: &Gpu) -> Result<()> {
    let (queue, memory) = (queue.ordinal(), memory.ordinal());
    if queue == memory {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::InvalidArgument,
        format_args!(
            "the device memory is on GPU {memory}, and the queue on GPU {queue}; \
             use a queue on GPU {memory}"
        ),
    ))
}

/// Host addresses of one kind. One DMA cannot go past the end.
#[derive(Clone)]
struct Stretch {
    kind: HostKind,
    addresses: Range<u64>,
    /// The address by which the GPU knows the first byte.
    dma: u64,
}

impl Stretch {
    fn translate(&self, address: u64) -> u64 {
        self.dma + (address - self.addresses.start)
    }
}

#[derive(Default)]
struct Survey {
    /// The last stretch that was not pageable: the next run is often in it too.
    last: Option<Stretch>,
    has_asked_driver: bool,
    leases: Vec<Lease>,
}

impl Survey {
    fn split(
        &mut self,
        shape: Shape,
        direction: Direction,
        parts: &mut SmallVec<[(Ends, Shape); 1]>,
    ) {
        let runs = match shape {
            Shape::Runs(runs) => runs,
            Shape::Rows(rows) => return parts.push(self.classify_rows(rows, direction)),
        };
        for mut run in runs {
            while run.len > 0 {
                let host = run.host(direction);
                let stretch = self.stretch_at(host, run.len);
                let len = run.len.min((stretch.addresses.end - host) as usize);
                let head = run
                    .part(0, len)
                    .with_host(direction, stretch.translate(host));
                let ends = Ends::HostAndDevice(stretch.kind);
                match parts.iter_mut().find(|part| part.0 == ends) {
                    Some((_, Shape::Runs(runs))) => runs.push(head),
                    _ => parts.push((ends, Shape::single(head.src, head.dst, len))),
                }
                run = run.part(len, run.len - len);
            }
        }
    }

    /// Rows go direct if one stretch holds them all. Staging is right for any memory.
    fn classify_rows(&mut self, mut rows: Rows, direction: Direction) -> (Ends, Shape) {
        let start = rows.first.host(direction);
        let end = rows.row(rows.count - 1).host(direction) + rows.first.len as u64;
        let stretch = self.stretch_at(start, (end - start) as usize);
        let mut kind = HostKind::Pageable;
        if end <= stretch.addresses.end {
            kind = stretch.kind;
            *rows.first.host_mut(direction) = stretch.translate(start);
        }
        (Ends::HostAndDevice(kind), Shape::Rows(rows))
    }

    /// The stretch that holds `address`, the first of `len` bytes.
    fn stretch_at(&mut self, address: u64, len: usize) -> Stretch {
        if let Some(last) = &self.last
            && last.addresses.contains(&address)
        {
            return last.clone();
        }
        let asks = len >= WORTH_ASKING || !self.has_asked_driver || self.last.is_some();
        let ask = if asks { Ask::Driver } else { Ask::Registry };
        let found: backing::Stretch = backing::classify(address, len, ask);
        let kind = match found.memory {
            Memory::Pageable => HostKind::Pageable,
            Memory::Pinned => HostKind::Pinned,
            Memory::TwinHeap => HostKind::TwinMapped,
            Memory::Managed => HostKind::Managed,
            Memory::PinnedElsewhere | Memory::Device => HostKind::PinnedElsewhere,
        };
        let stretch = Stretch {
            kind,
            dma: found.driver_address(found.addresses.start),
            addresses: found.addresses,
        };
        self.has_asked_driver = true;
        self.leases.extend(found.lease);
        self.last = (found.memory != Memory::Pageable).then(|| stretch.clone());
        stretch
    }
}
