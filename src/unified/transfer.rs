//! Makes bytes current in one more of a buffer's places.
//!
//! Bytes are marked only once their copy has been queued, and no source is given up here. So a failure
//! loses nothing.

use std::alloc::Layout;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use super::buffer::{Locked, Side};
use super::movers::{self, Client};
use super::pages::Pages;
use super::{Site, Span, size_of_span};
use crate::base::RangeSet;
use crate::copy::{Run, Shape, Timing};
use crate::counters::UNIFIED;
use crate::gpu::{Access, ByteRange, Call};
use crate::profile::Cause;
use crate::{Error, ErrorKind, Kind, Queue, Result};

/// A blocking upload of up to this size waits for nothing, and needs no stream callback.
const SMALL_UPLOAD: usize = 64 << 10;
/// Smaller pages stay plain, so that a program with no GPU work does not start the driver for them.
const SMALLEST_PINNED: u64 = 64 << 10;
/// A larger queued download to pageable memory would be a snapshot, which takes device memory.
const LARGEST_STAGED: u64 = 64 << 20;
/// Pinning and copying a buffer's pages costs about as much as staging it this many times.
const STAGINGS_PER_PINNING: u64 = 8;

/// The memory of one place, whose first byte is at `start` in the buffer.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) whole: ByteRange<'a>,
    pub(super) start: u64,
}

impl<'a> Place<'a> {
    #[inline]
    pub(super) fn address(&self, offset: u64) -> u64 {
        self.whole.address + (offset - self.start)
    }

    #[inline]
    pub(super) fn part(&self, span: &Span, access: Access) -> ByteRange<'a> {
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

impl Pages {
    pub(super) fn place(&self) -> Place<'_> {
        let whole = self.range();
        Place { whole, start: 0 }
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

fn total(spans: &[Span]) -> usize {
    spans.iter().map(size_of_span).sum()
}

/// Copies `spans`, which are in order, from one place of a locked buffer to another, where they are not
/// current.
///
/// One copy counts as a write of all that lies between its runs. Where other calls may be using that,
/// as `is_shared` says, each span is a copy of its own.
fn copy(
    queue: &Queue,
    call: &Call,
    [src, dst]: [Place; 2],
    spans: &[Span],
    (timing, is_shared): (Timing, bool),
) -> Result<()> {
    for batch in spans.chunks(if is_shared { 1 } else { usize::MAX }) {
        let hull = batch[0].start..batch[batch.len() - 1].end;
        let ends = [
            src.part(&hull, Access::Read),
            dst.part(&hull, Access::Write),
        ];
        let run = |span: &Span| Run {
            src: src.address(span.start),
            dst: dst.address(span.start),
            len: size_of_span(span),
        };
        let shape = Shape::of_runs(batch.iter().map(run).collect());
        // SAFETY: the runs lie within the ends, which track the copy. No reference covers the bytes
        // that it writes, since those are not current.
        unsafe { queue.copy_shape(call, ends, shape, timing) }?;
    }
    Ok(())
}

impl Locked<'_> {
    fn layout(&self) -> Result<Layout> {
        let layout = Layout::from_size_align(self.capacity as usize, self.buffer.element.align());
        layout.map_err(|error| Error::new(ErrorKind::InvalidArgument, error))
    }

    fn try_to_pin(&mut self) -> Option<Pages> {
        if self.capacity < SMALLEST_PINNED || self.was_refused_pinning {
            return None;
        }
        let pages = self
            .layout()
            .and_then(|layout| Pages::new(Kind::Pinned, layout));
        self.was_refused_pinning = pages.is_err();
        pages.ok()
    }

    /// Sees that there are pages for the whole buffer, of which the host is about to use `bytes`.
    ///
    /// Pinning takes every page at once, so a small use gets plain pages, which cost only as they are
    /// touched. Pages are too small only after growth, and no reference is made until they are replaced.
    pub(super) fn need_pages(&mut self, bytes: usize) -> Result<()> {
        if let Some(pages) = &self.pages {
            if pages.size() as u64 >= self.size {
                return Ok(());
            }
            pages.range().wait()?;
        }
        let is_of_use = bytes as u64 >= self.capacity / 16
            || self.pages.as_ref().is_some_and(|old| !old.is_pageable);
        let pages = match is_of_use.then(|| self.try_to_pin()).flatten() {
            Some(pinned) => pinned,
            None => Pages::new(Kind::Plain, self.layout()?)?,
        };
        self.move_to(pages);
        Ok(())
    }

    /// Copies what is current on the host to `new`, which takes the place of the old pages. Nothing may
    /// be writing those.
    fn move_to(&mut self, new: Pages) {
        let base = new.base();
        if let Some(old) = self.pages.replace(Arc::new(new)) {
            for span in self.on_host.iter() {
                let (offset, size) = (span.start as usize, size_of_span(&span));
                // SAFETY: current bytes lie within both blocks, and nothing else knows the new one.
                unsafe { ptr::copy_nonoverlapping(old.base().add(offset), base.add(offset), size) };
            }
            // Only pinning replaces pages beside references, and it does so once.
            if self.host_may_read {
                self.former_pages = Some(old);
            }
        }
        self.buffer.base.store(base, Release);
    }

    /// As [`need_pages`](Self::need_pages), for `bytes` that are about to cross the link. Pageable pages
    /// give way to pinned ones where that will pay.
    fn need_pages_for_link(&mut self, bytes: usize, cause: Cause) -> Result<()> {
        self.need_pages(bytes)?;
        let pages = self.pages();
        if !pages.is_pageable {
            return Ok(());
        }
        let is_cheap = || {
            let on_host: usize = self.on_host.iter().map(|span| size_of_span(&span)).sum();
            let is_large = bytes as u64 >= self.capacity / 16;
            is_large && !pages.is_of_vec() && on_host as u64 <= self.capacity / 8
        };
        let will_pay = cause == Cause::Eviction
            || self.was_evicted
            || self.staged / STAGINGS_PER_PINNING >= self.capacity
            || is_cheap();
        if will_pay
            && !self.host_may_write
            && is_free(pages.range())?
            && let Some(pinned) = self.try_to_pin()
        {
            self.move_to(pinned);
        }
        self.staged += bytes as u64;
        Ok(())
    }

    pub(super) fn pages(&self) -> &Arc<Pages> {
        self.pages.as_ref().expect("they were seen to")
    }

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
        spans: &[Span],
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
                let pieces = spans.iter().flat_map(|span| {
                    let starts = span.clone().step_by(LARGEST_STAGED as usize);
                    starts.map(|start| start..span.end.min(start + LARGEST_STAGED))
                });
                return copy(
                    queue,
                    &call,
                    places,
                    &pieces.collect::<Vec<_>>(),
                    (timing, true),
                );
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
                    if bytes <= SMALL_UPLOAD && !self.pages().range().may_be_in_use() {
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
}

/// Whether the host could use `range`, a part of a place, with no wait.
pub(super) fn is_free(range: ByteRange) -> Result<bool> {
    (range.uses()).map_or(Ok(true), |uses| uses.is_free(range.bytes(), range.access))
}
