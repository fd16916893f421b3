//! Splits a copy by what its host memory is, and chooses a path for each part.

use std::ops::Range;

use smallvec::SmallVec;

use super::end::{End, Keeper};
use super::path::{Ends, HostKind, Path, Timing, choose, staging_threshold};
use super::shape::{Direction, Rows, Shape};
use crate::backing::{self, Located, TwinLease};
use crate::order::Gpu;
use crate::{Error, ErrorKind, Kind, Result, driver};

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
    pub(super) leases: Vec<TwinLease>,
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
    leases: Vec<TwinLease>,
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
        let (kind, end, dma) = match backing::locate(address as usize) {
            Located::Pinned {
                end,
                dma,
                lease: None,
            } => (HostKind::Pinned, end, dma),
            Located::Pinned { end, dma, lease } => {
                self.leases.extend(lease);
                (HostKind::TwinMapped, end, dma)
            }
            Located::Managed { end } => (HostKind::Managed, end, address),
            Located::Unknown | Located::Plain | Located::Device => {
                return self.ask_driver(address, len);
            }
        };
        let addresses = address..end as u64;
        self.last
            .insert(Stretch {
                kind,
                addresses,
                dma,
            })
            .clone()
    }

    /// Finds memory that other code pinned. No answer outlives the copy, since we would not see
    /// it being unpinned. What is missed is staged, which is slower but as right.
    fn ask_driver(&mut self, address: u64, len: usize) -> Stretch {
        let probes = match len {
            WORTH_ASKING.. => &[0, len / 4, len / 2, len / 4 * 3, len - 1][..],
            // The driver's own copy fails on a pinned head with a pageable tail.
            _ if !self.has_asked_driver || self.last.is_some() => &[0],
            _ => &[],
        };
        self.has_asked_driver = true;
        let mut pageable = address..address + len as u64;
        let describe = |offset: &usize| driver::describe(address as usize + offset);
        if let Some(found) = probes.iter().find_map(describe) {
            let addresses = found.range.start as u64..found.range.end as u64;
            if addresses.contains(&address) {
                let kind = match found.kind {
                    Kind::Managed => HostKind::Managed,
                    _ => HostKind::PinnedElsewhere,
                };
                let dma = found.device_address;
                return self
                    .last
                    .insert(Stretch {
                        kind,
                        addresses,
                        dma,
                    })
                    .clone();
            } else if pageable.contains(&addresses.start) {
                pageable.end = addresses.start;
            }
        }
        self.last = None;
        Stretch {
            kind: HostKind::Pageable,
            addresses: pageable,
            dma: address,
        }
    }
}
