//! Splits a copy by what its host memory is, and chooses a strategy for each part.

use std::cell::LazyCell;

use cudarc::driver::{result, sys};
use smallvec::SmallVec;

use super::shape::{Direction, Rows, Run, Seams, Shape};
use super::strategy::{DRIVER_TAKES_AT_ONCE, Ends, Facts, Strategy, Timing, is_scattered};
use crate::backing::{self, Ask, Lease, Memory, Stretch};
use crate::error::Named;
use crate::gpu::{ByteRange, Gpu, PerGpu};
use crate::{Error, ErrorKind, Path, Result};

/// From this size on, the driver is asked about every run. Among smaller ones that would cost more
/// than staging a few that other code has pinned, which is slower but as right.
const WORTH_ASKING: usize = 1 << 20;

/// A part of a copy that moves in one way.
pub(super) struct Leg {
    pub(super) strategy: Strategy,
    pub(super) path: Path,
    /// For a DMA, its host addresses are the driver's.
    pub(super) shape: Shape,
}

/// Where the two ends of a copy are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sides {
    Hosts,
    Link(Direction),
    Devices {
        src: &'static Gpu,
        dst: &'static Gpu,
    },
}

impl Sides {
    /// For a copy on a stream of `gpu`.
    #[inline]
    pub(super) fn of(gpu: &'static Gpu, src: &ByteRange, dst: &ByteRange) -> Result<Self> {
        match (src.gpu(gpu), dst.gpu(gpu)) {
            (None, None) => Ok(Self::Hosts),
            (Some(src), Some(dst)) => Ok(Self::Devices { src, dst }),
            (None, Some(device)) => require_own(gpu, device).map(|()| Self::Link(Direction::Up)),
            (Some(device), None) => require_own(gpu, device).map(|()| Self::Link(Direction::Down)),
        }
    }
}

/// Refuses device memory at `address` that a kernel on `queue`'s GPU, which must be current, has not
/// been granted.
#[inline]
pub(crate) fn require_reachable(queue: &Gpu, memory: &Gpu, address: u64) -> Result<()> {
    if queue.ordinal() == memory.ordinal() {
        return Ok(());
    }
    let (which, mut access) = (
        sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS,
        0u32,
    );
    // SAFETY: this attribute is a 32-bit integer, and the driver checks the address.
    let asked = unsafe { sys::cuPointerGetAttribute((&raw mut access).cast(), which, address) };
    match asked.result().is_ok() && access != 0 {
        true => Ok(()),
        false => require_own(queue, memory),
    }
}

/// Refuses device memory that work on `queue`'s GPU may not reach.
#[inline]
pub(super) fn require_own(queue: &Gpu, memory: &Gpu) -> Result<()> {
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

/// Whether `gpu` reaches pageable memory through the host's page tables, as on Grace Hopper.
#[inline]
fn shares_page_tables(gpu: &'static Gpu) -> Result<bool> {
    use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES as SHARES;
    static ANSWERS: PerGpu<bool> = PerGpu::new();

    let ask = || {
        // SAFETY: the device is that of a live context.
        let answer = unsafe { result::device::get_attribute(gpu.context().cu_device(), SHARES) };
        Ok(answer.named("cuDeviceGetAttribute")? != 0)
    };
    ANSWERS.get_or_try_init(gpu, ask).copied()
}

/// Whether pinned memory is write-combined, as cudarc's is. The CPU reads that past its caches.
fn is_uncached(address: u64) -> bool {
    let mut flags = 0;
    // SAFETY: `flags` is valid for writing, and the driver checks the address.
    let asked = unsafe { sys::cuMemHostGetFlags(&mut flags, address as *mut _) };
    asked.result().is_ok() && flags & sys::CU_MEMHOSTALLOC_WRITECOMBINED != 0
}

pub(super) struct Plan {
    pub(super) legs: SmallVec<[Leg; 1]>,
    /// To be held until the copy has ended.
    pub(super) leases: Vec<Lease>,
}

impl Plan {
    /// `is_borrowed` is said of the host end, and `is_busy` of the stream, which is one of `gpu`.
    #[inline(always)]
    pub(super) fn new(
        gpu: &'static Gpu,
        sides: Sides,
        shape: Shape,
        (timing, is_borrowed): (Timing, bool),
        is_busy: impl FnOnce() -> bool,
    ) -> Self {
        let (mut survey, is_busy) = (Survey::default(), LazyCell::new(is_busy));
        let leg = |ends, shape: Shape, survey: &Survey| {
            let facts = Facts {
                ends,
                size: shape.size(),
                is_plain_run: shape.contiguous().is_some() && !survey.must_stage,
                reaches_pageable: survey.shares_page_tables && !survey.must_stage,
                timing,
                is_borrowed,
            };
            let strategy = facts.strategy(|| *is_busy);
            let path = facts.path(strategy);
            Leg {
                strategy,
                path,
                shape,
            }
        };
        let mut legs = match sides {
            _ if shape.size() == 0 => SmallVec::new(),
            Sides::Hosts => return Self::of_one(leg(Ends::Hosts, shape, &survey)),
            Sides::Devices { src, dst } => {
                let same_context = src.raw() == gpu.raw() && dst.raw() == gpu.raw();
                return Self::of_one(leg(Ends::Devices { same_context }, shape, &survey));
            }
            Sides::Link(direction) => {
                match shares_page_tables(gpu) {
                    Ok(shares) => survey.shares_page_tables = shares,
                    Err(_) => survey.must_stage = true,
                }
                let whole = (shape.contiguous()).and_then(|run| survey.unsplit(run, direction));
                if let Some((ends, run)) = whole {
                    SmallVec::from_buf([leg(ends, run.into(), &survey)])
                } else if let Some(ends) = survey.packs_on_host(&shape, direction) {
                    return Self::of_one(leg(ends, shape, &survey));
                } else {
                    let parts = survey.split(shape.as_rows(), direction).into_iter();
                    parts.map(|(ends, part)| leg(ends, part, &survey)).collect()
                }
            }
        };
        // A part that is staged only because the stream is busy has the driver's addresses, and the
        // CPU needs the program's. So the copy as it was given is staged instead, in one slot.
        if let Some(index) = legs.iter().position(|leg| leg.path == Path::BusyStream) {
            return Self::of_one(Leg {
                shape,
                ..legs.swap_remove(index)
            });
        }
        let leases = survey.leases;
        Self { legs, leases }
    }

    #[inline]
    fn of_one(leg: Leg) -> Self {
        let (legs, leases) = (SmallVec::from_buf([leg]), Vec::new());
        Self { legs, leases }
    }

    /// The path of the copy as a whole.
    #[inline]
    pub(super) fn path(&self) -> Path {
        (self.legs.iter()).fold(Path::Empty, |path, leg| path.joined(leg.path))
    }
}

/// Classifies the runs of one copy.
#[derive(Default)]
struct Survey {
    /// The latest answer. The next run is often in the same stretch.
    last: Option<Stretch>,
    leases: Vec<Lease>,
    shares_page_tables: bool,
    /// Whether the driver may not treat what counts as pageable in the way that the plan expects.
    must_stage: bool,
}

impl Survey {
    /// `run` with the driver's address, if one stretch holds all of it, as is usual.
    #[inline(always)]
    fn unsplit(&mut self, run: Run, direction: Direction) -> Option<(Ends, Run)> {
        let host = run.host(direction);
        let stretch = self.stretch_at(host, run.len);
        let (mut memory, mut address) = (stretch.memory, stretch.driver_address(host));
        if host + run.len as u64 > stretch.addresses.end {
            return None;
        }
        // The driver takes a reference into a twin for pageable memory, and so is done with a small
        // one when it returns. That spares the lease, and the wait for the DMA.
        let is_small_upload = direction == Direction::Up && run.len <= DRIVER_TAKES_AT_ONCE;
        if memory == Memory::TwinHeap && address != host && is_small_upload {
            (memory, address) = (Memory::Pageable, host);
            self.leases.clear();
        }
        Some((
            Ends::Link(direction, memory),
            run.with_host(direction, address),
        ))
    }

    /// The ends of `shape`, if the CPU is to pack its host side whatever memory that is.
    #[inline(never)]
    fn packs_on_host(&mut self, shape: &Shape, direction: Direction) -> Option<Ends> {
        let (Shape::Runs(runs), size) = (shape, shape.size()) else {
            return None;
        };
        let is_scattered = |side| is_scattered(Seams::default().stretches(runs, side), size);
        if !is_scattered(direction) {
            return None;
        }
        let first = runs[0].host(direction);
        let ends = match self.stretch_at(first, runs[0].len).memory {
            Memory::Managed | Memory::Device => return None,
            Memory::PinnedElsewhere if direction == Direction::Up && is_uncached(first) => {
                return None;
            }
            Memory::Pageable => Ends::Link(direction, Memory::Pageable),
            // The GPU had no block to pack its side in, so each piece needs a DMA anyway.
            _ if is_scattered(direction.reversed()) => return None,
            _ => Ends::PinnedPieces(direction),
        };
        self.must_stage = true;
        Some(ends)
    }

    #[inline(never)]
    fn split(
        &mut self,
        blocks: impl Iterator<Item = Rows>,
        direction: Direction,
    ) -> Vec<(Ends, Shape)> {
        let mut parts: Vec<(Ends, Shape)> = Vec::new();
        for mut rows in blocks {
            if rows.count > 1 {
                parts.push(self.classify_rows(rows, direction));
                continue;
            }
            let run = &mut rows.first;
            while run.len > 0 {
                let host = run.host(direction);
                let stretch = self.stretch_at(host, run.len);
                let len = run.len.min((stretch.addresses.end - host) as usize);
                let head = (run.part(0, len)).with_host(direction, stretch.driver_address(host));
                let ends = Ends::Link(direction, stretch.memory);
                match parts.iter_mut().find(|part| part.0 == ends) {
                    Some((_, Shape::Runs(runs))) => runs.push(head),
                    _ => parts.push((ends, head.into())),
                }
                *run = run.part(len, run.len - len);
            }
        }
        parts
    }

    /// Rows go direct if one stretch holds them all. Staging is right for any memory.
    fn classify_rows(&mut self, mut rows: Rows, direction: Direction) -> (Ends, Shape) {
        let span = rows.host_span(direction);
        let stretch = self.stretch_at(span.start, (span.end - span.start) as usize);
        let mut memory = Memory::Pageable;
        if span.end <= stretch.addresses.end {
            memory = stretch.memory;
            rows.first = (rows.first).with_host(direction, stretch.driver_address(span.start));
        } else {
            self.must_stage = true;
        }
        (Ends::Link(direction, memory), Shape::Rows(rows))
    }

    /// The stretch that holds `address`, the first of `len` bytes.
    #[inline(always)]
    fn stretch_at(&mut self, address: u64, len: usize) -> &Stretch {
        let after_pageable =
            (self.last.as_ref()).is_some_and(|last| last.memory == Memory::Pageable);
        self.last
            .take_if(|last| after_pageable || !last.addresses.contains(&address));
        self.last.get_or_insert_with(|| {
            let ask = match after_pageable && len < WORTH_ASKING && !self.shares_page_tables {
                true => Ask::Registry,
                false => Ask::Driver,
            };
            let mut stretch = backing::classify_without_waiting(address, len, ask);
            self.leases.extend(stretch.lease.take());
            self.must_stage |= stretch.is_being_unpinned;
            stretch
        })
    }
}
