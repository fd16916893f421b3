//! When a buffer gets host pages, and when those are pinned.

use std::alloc::Layout;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use super::buffer::Locked;
use super::pages::HostPages;
use super::size_of_span;
use super::transfer::is_free;
use crate::profile::Cause;
use crate::{Error, ErrorKind, Kind, Result};

/// Smaller pages stay plain, so that a program with no GPU work does not start the driver for them.
const SMALLEST_PINNED: u64 = 64 << 10;
/// Pinning and copying a buffer's pages costs about as much as staging it this many times.
const STAGINGS_PER_PINNING: u64 = 8;

impl Locked<'_> {
    fn layout(&self) -> Result<Layout> {
        let layout = Layout::from_size_align(self.capacity as usize, self.buffer.element.align());
        layout.map_err(|error| Error::new(ErrorKind::InvalidArgument, error))
    }

    fn try_to_pin(&mut self) -> Option<HostPages> {
        if self.capacity < SMALLEST_PINNED || self.was_refused_pinning {
            return None;
        }
        let pages = self
            .layout()
            .and_then(|layout| HostPages::new(Kind::Pinned, layout));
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
            None => HostPages::new(Kind::Plain, self.layout()?)?,
        };
        self.move_to(pages);
        Ok(())
    }

    /// Copies what is current on the host to `new`, which takes the place of the old pages. Nothing may
    /// be writing those.
    fn move_to(&mut self, new: HostPages) {
        let base = new.base();
        if let Some(old) = self.pages.replace(Arc::new(new)) {
            for span in self.on_host.iter() {
                let (offset, size) = (span.start as usize, size_of_span(&span));
                // SAFETY: current bytes lie within both blocks, and nothing else knows the new one.
                // The callers have ruled out queued writes and exclusive references to the old one.
                unsafe { ptr::copy_nonoverlapping(old.base().add(offset), base.add(offset), size) };
            }
            // Growth needs an exclusive borrow, so only pinning replaces pages that references point
            // into. It does so once, so this drops no pages that are still in use.
            if self.host_may_read {
                self.former_pages = Some(old);
            }
        }
        self.buffer.base.store(base, Release);
    }

    /// As [`need_pages`](Self::need_pages), for `bytes` that are about to cross the link. Pageable pages
    /// give way to pinned ones where that will pay.
    pub(super) fn need_pages_for_link(&mut self, bytes: usize, cause: Cause) -> Result<()> {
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

    pub(super) fn pages(&self) -> &Arc<HostPages> {
        self.pages.as_ref().expect("`need_pages` comes first")
    }
}
