//! Makes bytes current in one more of a buffer's places.
//!
//! Bytes are marked only once their copy has been queued, and no source is given up here. So a failure
//! loses nothing.

use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;

use super::buffer::{Locked, Side};
use super::movers::{self, Client};
use super::pages::HostPages;
use super::{Offsets, Site, size_of_span};
use crate::base::RangeSet;
use crate::copy::{Run, Shape, Timing};
use crate::counters::UNIFIED;
use crate::gpu::{Access, ByteRange, Call};
use crate::profile::Cause;
use crate::{Queue, Result};

/// A blocking upload of up to this size waits for nothing, and needs no stream callback.
const SMALL_UPLOAD: usize = 2 << 20;
/// A larger queued download to pageable memory would be a snapshot, which takes device memory.
const LARGEST_STAGED: u64 = 64 << 20;
/// Tracking this many spans of a copy one by one takes about as long as submitting it.
const MOST_TRACKED: usize = 16;

/// The memory of one place, whose first byte is at `start` in the buffer.
#[derive(Clone, Copy)]
pub(super) struct Storage<'a> {
    pub(super) whole: ByteRange<'a>,
    pub(super) start: u64,
}

impl<'a> Storage<'a> {
    #[inline]
    pub(super) fn address(&self, offset: u64) -> u64 {
        self.whole.address + (offset - self.start)
    }

    #[inline]
    pub(super) fn part(&self, span: &Offsets, access: Access) -> ByteRange<'a> {
        let (address, size) = (self.address(span.start), size_of_span(span));
        ByteRange {
            address,
            size,
            len: size,
            access,
            ..self.whole
        }
    }
}

impl HostPages {
    pub(super) fn place(&self) -> Storage<'_> {
        let whole = self.range();
        Storage { whole, start: 0 }
    }
}

/// What the profile says of a move.
#[derive(Clone, Copy)]
pub(super) struct Reason {
    pub(super) site: Site,
    pub(super) cause: Cause,
}

impl Reason {
    fn call(self, queue: &Queue) -> Result<Call<'_>> {
        Ok(queue.call()?.on_behalf_of(self.site, self.cause))
    }
}

fn total(spans: &[Offsets]) -> usize {
    spans.iter().map(size_of_span).sum()
}

/// Copies `spans`, which are in order, from one place of a locked buffer to another, where they are not
/// current.
///
/// The trackers of the places are told of the spans, so that the bytes between them stay free. That costs
/// time for each, so many spans that lie close together, as in a column, count as one with their gaps.
/// They never do where other calls may be using the gaps, as `is_shared` says.
fn copy(
    queue: &Queue,
    call: &Call,
    [src, dst]: [Storage; 2],
    spans: &[Offsets],
    (timing, is_shared): (Timing, bool),
) -> Result<()> {
    let hull = |spans: &[Offsets]| spans[0].start..spans[spans.len() - 1].end;
    let close = match is_shared || spans.len() <= MOST_TRACKED {
        true => 0,
        false => (size_of_span(&hull(spans)) / MOST_TRACKED) as u64,
    };
    let tracked = || spans.chunk_by(|span, next| next.start - span.end <= close);
    let sources = tracked().map(|group| src.part(&hull(group), Access::Read));
    let destinations = tracked().map(|group| dst.part(&hull(group), Access::Write));
    let ends: SmallVec<[_; 2]> = sources.chain(destinations).collect();
    let run = |span: &Offsets| Run {
        src: src.address(span.start),
        dst: dst.address(span.start),
        len: size_of_span(span),
    };
    let shape = Shape::of_runs(spans.iter().map(run).collect());
    // SAFETY: the runs lie within the ends, which track the copy. No reference covers the bytes that it
    // writes, since those are not current.
    unsafe { queue.copy_between_halves(call, &ends, shape, timing) }.map(drop)
}

impl Locked<'_> {
    /// Makes `missing`, which is not current on the host, current there. With a client the downloads are
    /// queued, and otherwise they are waited for.
    pub(super) fn bring_to_host(
        &mut self,
        mut missing: RangeSet,
        client: Option<Client>,
        reason: Reason,
    ) -> Result<()> {
        let zeros = missing.take_common(&self.zeros);
        if !missing.is_empty() {
            let bytes = missing.iter().map(|span| size_of_span(&span)).sum();
            self.need_pages_for_link(bytes, reason.cause)?;
        }
        for span in &zeros {
            self.need_pages(total(&zeros))?;
            let part = self.pages().place().part(span, Access::Write);
            part.wait()?;
            // SAFETY: no queued work uses these bytes of the pages, and no reference covers them, since
            // they are not current.
            unsafe { (self.pages().base().add(span.start as usize)).write_bytes(0, part.size) };
            self.add(Side::Host, span.clone());
        }
        for index in self.extents.near(&missing.hull()) {
            let spans = missing.take_common(&self.extents[index].current);
            if !spans.is_empty() {
                self.download(index, &spans, client, reason)?;
                (spans.into_iter()).for_each(|span| self.add(Side::Host, span));
            }
        }
        assert!(missing.is_empty(), "every byte is current somewhere");
        Ok(())
    }

    fn download(
        &self,
        index: usize,
        spans: &[Offsets],
        client: Option<Client>,
        reason: Reason,
    ) -> Result<()> {
        let (extent, pages) = (&self.extents[index], self.pages());
        let places = [extent.resident.place(), pages.place()];
        let timing = client.map_or(Timing::Blocking, |_| Timing::Queued);
        movers::down(extent.gpu, client, |queue| {
            let call = reason.call(queue)?;
            if timing == Timing::Queued && pages.is_pageable && total(spans) as u64 > LARGEST_STAGED
            {
                let mut pieces = spans.iter().flat_map(|span| {
                    let starts = span.clone().step_by(LARGEST_STAGED as usize);
                    starts.map(|start| start..span.end.min(start + LARGEST_STAGED))
                });
                return pieces
                    .try_for_each(|piece| copy(queue, &call, places, &[piece], (timing, true)));
            }
            copy(
                queue,
                &call,
                places,
                spans,
                (timing, Arc::strong_count(pages) > 1),
            )
        })?;
        UNIFIED.downloaded.record(total(spans));
        if reason.cause == Cause::Eviction {
            UNIFIED.written_back.record(total(spans));
        }
        Ok(())
    }

    /// Queues on `queue` what makes `missing`, which is not current in extent `index`, current there.
    pub(super) fn fill(
        &mut self,
        index: usize,
        mut missing: RangeSet,
        queue: &Queue,
        reason: Reason,
    ) -> Result<()> {
        let (call, gpu, side) = (
            reason.call(queue)?,
            self.extents[index].gpu,
            Side::Extent(index),
        );
        for span in missing.take_common(&self.zeros) {
            let place = self.extents[index].resident.place();
            call.fill_with_zeros(place.part(&span, Access::Write))?;
            self.add(side, span);
        }
        // The quickest sources come first: this GPU, the host, and then other GPUs.
        let others = self.extents.overlapping(&missing.hull());
        let (near, far): (Vec<_>, Vec<_>) =
            others.partition(|&other| ptr::eq(self.extents[other].gpu, gpu));
        let [near, far] = [near, far].map(|indices| indices.into_iter().map(Side::Extent));
        for source in near.chain([Side::Host]).chain(far) {
            let spans = missing.take_common(self.current(source));
            if spans.is_empty() {
                continue;
            }
            let (bytes, mut timing) = (total(&spans), Timing::Queued);
            let from = match source {
                Side::Extent(other) => self.extents[other].resident.place(),
                Side::Host => {
                    self.need_pages_for_link(bytes, reason.cause)?;
                    if self.suits_blocking(index, bytes, queue, reason.cause)? {
                        timing = Timing::Blocking;
                    }
                    self.pages().place()
                }
            };
            let extent = &self.extents[index];
            let places = [from, extent.resident.place()];
            copy(queue, &call, places, &spans, (timing, extent.is_held()))?;
            spans.into_iter().for_each(|span| self.add(side, span));
            if source == Side::Host {
                UNIFIED.uploaded.record(bytes);
                if reason.cause == Cause::FetchAhead {
                    UNIFIED.fetched_ahead.record(bytes);
                }
            }
        }
        assert!(missing.is_empty(), "every byte is current somewhere");
        Ok(())
    }

    /// Whether the caller should stage an upload of `bytes` to extent `index` itself. That is up to twice
    /// as quick as stream callbacks are, and is done only where it waits for no other work.
    fn suits_blocking(
        &self,
        index: usize,
        bytes: usize,
        queue: &Queue,
        cause: Cause,
    ) -> Result<bool> {
        let pages = self.pages();
        if !pages.is_pageable || !is_free(pages.range())? {
            return Ok(false);
        }
        let extent = self.extents[index].resident.place().whole;
        Ok(bytes <= SMALL_UPLOAD
            || cause == Cause::Demand && is_free(extent.with(Access::Write))? && queue.is_idle()?)
    }
}

/// Whether the host could use `range`, a part of a place, with no wait.
pub(super) fn is_free(range: ByteRange) -> Result<bool> {
    (range.uses()).map_or(Ok(true), |uses| uses.is_free(range.bytes(), range.access))
}
