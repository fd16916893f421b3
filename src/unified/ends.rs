//! Buffers as ends of copies, and the hints that start a move early.

use std::sync::Arc;

use super::buffer::{Buffer, Side};
use super::hold::{Holds, Need, Target};
use super::pages::HostPages;
use super::transfer::Storage;
use super::{Offsets, size_of_span};
use crate::copy::{Direction, Run, Shape, Timing, UnifiedEnds};
use crate::gpu::{Access, ByteRange, Call, Fence, Gpu, Tracker};
use crate::profile::Cause;
use crate::{ErrorKind, Path, Queue, Result};

/// Gives the `Unified` ends of copies a place, for the layer below.
pub(super) struct Placer;

/// The bytes that a shape has at one of its ends, in order.
fn spans_of(shape: &Shape, address: impl Fn(&Run) -> u64) -> Vec<Offsets> {
    let span = |run: &Run| address(run)..address(run) + run.len as u64;
    let mut spans: Vec<_> = match shape {
        Shape::Runs(runs) => runs.iter().map(span).collect(),
        Shape::Rows(rows) => (0..rows.count).map(|row| span(&rows.row(row))).collect(),
    };
    spans.sort_unstable_by_key(|span| span.start);
    spans
}

fn hull(spans: &[Offsets]) -> Offsets {
    let end = spans.iter().map(|span| span.end).max();
    spans.first().map_or(0, |first| first.start)..end.unwrap_or(0)
}

fn need<'a>(range: &ByteRange<'a>, parts: &'a [Offsets]) -> Need<'a> {
    Need {
        span: hull(parts),
        parts: Some(parts),
        ..Need::new(range, range.access == Access::Read)
    }
}

/// Whether `end` is on another GPU than `gpu`, whose queues can then copy it only to or from a GPU.
fn is_far(end: &ByteRange, gpu: &'static Gpu) -> bool {
    (end.gpu(gpu)).is_some_and(|holder| holder.ordinal() != gpu.ordinal())
}

/// Where one end of a copy is. It stays there until this is dropped.
enum PlacedEnd<'a> {
    NotUnified,
    OnGpu(Box<Holds<'a>>),
    OnHost(&'a Buffer, Arc<HostPages>),
}

impl<'a> PlacedEnd<'a> {
    /// The queue's GPU, whatever that takes.
    fn on_gpu(range: &ByteRange<'a>, parts: &'a [Offsets], target: &Target) -> Result<Self> {
        let mut holds = Box::<Holds>::default();
        holds.push(need(range, parts));
        holds.take(target).map(|()| Self::OnGpu(holds))
    }

    /// A side that has all of `parts`, and the GPU if both have and it is preferred.
    fn source(
        range: &ByteRange<'a>,
        parts: &'a [Offsets],
        target: &Target,
        prefers_gpu: bool,
    ) -> Result<Self> {
        let Some(buffer) = Buffer::of(range) else {
            return Ok(Self::NotUnified);
        };
        let state = buffer.enter(Access::Read);
        let has = |index| state.has(Side::Extent(index), parts);
        let is_on_gpu = state.extents.covering(target.gpu, &hull(parts)).any(has);
        let is_on_host = state.has(Side::Host, parts);
        drop(state);
        if (is_on_gpu && (prefers_gpu || !is_on_host)) || (prefers_gpu && !is_on_host) {
            let mut holds = Box::<Holds>::default();
            holds.push(need(range, parts));
            if holds.take_resident(target)? {
                return Ok(Self::OnGpu(holds));
            }
        }
        let mut state = buffer.enter(Access::Read);
        let missing = state.on_host.lacking(parts);
        state.bring_to_host(missing, Some(target.client), target.reason)?;
        Ok(Self::OnHost(buffer, state.pages().clone()))
    }

    /// The GPU if `parts` have memory there, or if they come from a GPU and can have some.
    fn destination(
        range: &ByteRange<'a>,
        parts: &'a [Offsets],
        target: &Target,
        is_from_gpu: bool,
    ) -> Result<Self> {
        let Some(buffer) = Buffer::of(range) else {
            return Ok(Self::NotUnified);
        };
        let mut holds = Box::<Holds>::default();
        holds.push(need(range, parts));
        if holds.take_resident(target)? {
            return Ok(Self::OnGpu(holds));
        }
        if is_from_gpu {
            match holds.take_at_once(target) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                taken => return taken.map(|()| Self::OnGpu(holds)),
            }
        }
        let mut state = buffer.enter(Access::Write);
        state.need_pages(parts.iter().map(size_of_span).sum())?;
        state.begin_write(Side::Host, parts);
        state.host_may_write = true;
        Ok(Self::OnHost(buffer, state.pages().clone()))
    }

    fn place(&self) -> Option<Storage<'_>> {
        match self {
            Self::NotUnified => None,
            Self::OnGpu(holds) => Some(holds.resident(0).place()),
            Self::OnHost(_, pages) => Some(pages.place()),
        }
    }
}

impl UnifiedEnds for Placer {
    unsafe fn copy(
        &self,
        queue: &Queue,
        call: &Call,
        [src, dst]: [ByteRange; 2],
        mut shape: Shape,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        if shape.size() == 0 {
            return Ok(None);
        }
        let target = Target::of(queue, call);
        let (read, written) = (
            spans_of(&shape, |run| run.src),
            spans_of(&shape, |run| run.dst),
        );
        let prefers_gpu = dst.is_unified() || dst.gpu(target.gpu).is_some();
        let from = match is_far(&dst, target.gpu) {
            true => PlacedEnd::on_gpu(&src, &read, &target)?,
            false => PlacedEnd::source(&src, &read, &target, prefers_gpu)?,
        };
        let src = from
            .place()
            .map_or(src, |place| place.part(&hull(&read), Access::Read));
        let to = match is_far(&src, target.gpu) {
            true => PlacedEnd::on_gpu(&dst, &written, &target)?,
            false => {
                PlacedEnd::destination(&dst, &written, &target, src.gpu(target.gpu).is_some())?
            }
        };
        let dst = to
            .place()
            .map_or(dst, |place| place.part(&hull(&written), Access::Write));
        let (from_place, to_place) = (from.place(), to.place());
        let translate = |run: &mut Run| {
            run.src = from_place.map_or(run.src, |place| place.address(run.src));
            run.dst = to_place.map_or(run.dst, |place| place.address(run.dst));
        };
        match &mut shape {
            Shape::Runs(runs) => runs.iter_mut().for_each(translate),
            Shape::Rows(rows) => translate(&mut rows.first),
        }
        // SAFETY: each run has moved with its end, and the caller's terms hold for the other ends.
        let fence = unsafe { queue.copy_shape(call, [src, dst], shape, timing) }?;
        if let PlacedEnd::OnHost(buffer, _) = &to {
            let mut state = buffer.lock();
            state.end_write(Side::Host, &written);
            state.end_host_writes();
        }
        for end in [to, from] {
            if let PlacedEnd::OnGpu(mut holds) = end {
                holds.finish(&target);
            }
        }
        Ok(fence)
    }

    fn path(&self, queue: &Queue, [src, dst]: [ByteRange; 2]) -> Result<Path> {
        let gpu = queue.home().gpu();
        // Where the bytes would be, and the pages if that is the host and there are any.
        let locate =
            |range: &ByteRange, is_on_gpu: &dyn Fn(bool, bool) -> bool| match Buffer::of(range) {
                None => (range.gpu(gpu).is_some(), None),
                Some(buffer) => {
                    let (state, span) = (buffer.lock(), range.bytes());
                    let is_resident = state.extents.covering(gpu, &span).next().is_some();
                    let is_on_host = state.on_host.around(&span).is_some();
                    (is_on_gpu(is_resident, is_on_host), state.pages.clone())
                }
            };
        let prefers_gpu = dst.is_unified() || dst.gpu(gpu).is_some();
        let from = locate(&src, &|is_resident, is_on_host| {
            is_far(&dst, gpu) || (is_resident && (prefers_gpu || !is_on_host))
        });
        let to = locate(&dst, &|is_resident, _| is_resident || from.0);
        let (host, pages, is_upload) = match (from, to) {
            _ if src.size == 0 => return Ok(Path::Empty),
            ((false, _), (false, _)) => return Ok(Path::HostToHost),
            ((true, _), (true, _)) => {
                let is_here =
                    |end: &ByteRange| end.gpu(gpu).is_none_or(|other| std::ptr::eq(other, gpu));
                return Ok(if is_here(&src) && is_here(&dst) {
                    Path::SameGpu
                } else {
                    Path::BetweenGpus
                });
            }
            ((false, pages), _) => (src, pages, true),
            (_, (false, pages)) => (dst, pages, false),
        };
        // Any device address will do, since only the host's side is classified.
        let uses = Default::default();
        let device = ByteRange::new::<u8>(0, host.size, Tracker::DeviceBox(&uses, queue.home()));
        let host = match (&pages, host.is_unified()) {
            (_, false) => host,
            (Some(pages), true) if host.bytes().end <= pages.size() as u64 => {
                pages.place().part(&host.bytes(), Access::Read)
            }
            (_, true) => return Ok(Path::Pageable),
        };
        match is_upload {
            true => queue.path_between(host, device),
            false => queue.path_between(device, host),
        }
    }

    fn on_gpu(
        &self,
        queue: &Queue,
        call: &Call,
        ranges: &[ByteRange],
        work: &mut dyn FnMut(&[ByteRange]) -> Result<()>,
    ) -> Result<()> {
        let (target, mut holds) = (Target::of(queue, call), Holds::default());
        let add = |range: &ByteRange<'_>| range.is_unified() && range.size > 0;
        let indices: Vec<_> = (ranges.iter())
            .map(|range| add(range).then(|| holds.add(range, range.access == Access::Read)))
            .collect();
        holds.take(&target)?;
        let uses = Default::default();
        let nothing = ByteRange::new::<u8>(0, 0, Tracker::DeviceBox(&uses, queue.home()));
        let placed = ranges
            .iter()
            .zip(indices)
            .map(|(range, index)| match index {
                Some(index) => holds.range(index),
                None if range.is_unified() => nothing,
                None => *range,
            });
        work(&placed.collect::<Vec<_>>())?;
        holds.finish(&target);
        Ok(())
    }

    fn prefetch(&self, queue: &Queue, call: &Call, range: ByteRange, to_gpu: bool) -> Result<()> {
        let direction = if to_gpu {
            Direction::Up
        } else {
            Direction::Down
        };
        start_move(queue, call, range, &Shape::whole(&range, &range), direction)
    }
}

/// Queues the move of what the sources of `shape`, which lie in `range`, lack on one side. A hint that
/// finds no room does nothing.
pub(crate) fn start_move(
    queue: &Queue,
    call: &Call,
    range: ByteRange,
    shape: &Shape,
    direction: Direction,
) -> Result<()> {
    let (parts, mut target) = (spans_of(shape, |run| run.src), Target::of(queue, call));
    if parts.is_empty() {
        return Ok(());
    }
    target.reason.cause = Cause::Update;
    let need = need(&range.with(Access::Read), &parts);
    if direction == Direction::Down {
        let mut state = need.buffer.enter(Access::Read);
        let missing = state.on_host.lacking(&parts);
        return state.bring_to_host(missing, Some(target.client), target.reason);
    }
    let mut holds = Holds::default();
    holds.push(need);
    match holds.take_at_once(&target) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(()),
        taken => taken.map(|()| holds.resident(0).listing.note_hint()),
    }
}
