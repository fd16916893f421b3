//! The host's access to a buffer.
//!
//! Downloads happen behind a shared borrow, beside references that were handed out earlier. Three
//! rules keep them apart.
//!
//! 1. A reference covers only bytes that are current on the host, and that no queued copy writes.
//!    [`Buffer::reach`] sees to that, and a window holds only such bytes.
//! 2. Without an exclusive borrow, only bytes that are *not* current on the host are written there.
//!    `bring_to_host` is the one writer, it is given only such bytes, and it runs under the lock.
//!    Pinning copies to new pages, and keeps the old ones until the next exclusive borrow. Both then
//!    have the bytes that were current, so a thread that reads either address finds the same values.
//! 3. A byte stops being current on the host only under an exclusive borrow, which no reference outlives.
//!    `Buffer::enter` closes the windows first.
//!
//! Eviction and fetching ahead borrow nothing, so they may also meet an exclusive reference. Eviction
//! keeps rule 2. Nothing else that they do touches the pages while `host_may_write` is set.
//!
//! Every reference and every copy starts from the pages' raw pointer and covers only its own bytes. No
//! reference to the pages as a whole is ever made, so a download invalidates none that is alive.

use std::slice;
use std::sync::Arc;

use super::buffer::{Buffer, Locked, Side};
use super::extent::Resident;
use super::pages::HostPages;
use super::transfer::{Reason, is_free};
use super::{Offsets, Site, common, size_of_span};
use crate::Result;
use crate::gpu::Access;
use crate::heap::Scope;
use crate::profile::Cause;

/// Queued work that the host must wait for, which it does without the buffer's lock.
enum Obstacle {
    OnGpu(Arc<Resident>, Offsets),
    OnHost(Arc<HostPages>, Offsets, Access),
}

impl Obstacle {
    fn wait(self) -> Result<()> {
        match self {
            Self::OnGpu(resident, span) => resident.place().part(&span, Access::Read).wait(),
            Self::OnHost(pages, span, access) => pages.place().part(&span, access).wait(),
        }
    }
}

impl Buffer {
    /// Lets the caller, who borrows the buffer for `access`, make a reference to `wanted`, which is not
    /// empty.
    pub(super) fn reach(&self, wanted: &Offsets, access: Access, site: Site) -> Result<()> {
        let _own = Scope::for_own_state();
        let mut state = self.lock();
        state.end_loans(access);
        let mut span = state.widen(wanted, access);
        while let Some(pending) = state.pending(&span, access)? {
            // Reading ahead is worth no wait.
            if span != *wanted {
                span = wanted.clone();
                continue;
            }
            drop(state);
            pending.wait()?;
            state = self.lock();
        }
        // Pages that the buffer has outgrown are replaced before the first reference is made.
        if state.pages.is_some() {
            state.need_pages(size_of_span(&span))?;
        }
        let missing = state.on_host.lacking(slice::from_ref(&span));
        if !missing.is_empty() {
            state.end_host_writes();
            let cause = Cause::Demand;
            state.bring_to_host(missing, None, Reason { site, cause })?;
        }
        state.host_may_read = true;
        if access == Access::Write {
            state.outdate(&span, Some(Side::Host));
            (state.host_may_write, state.former_pages) = (true, None);
        }
        state.open_window(span, access);
        Ok(())
    }
}

impl Locked<'_> {
    /// What to move or mark for `wanted`.
    fn widen(&mut self, wanted: &Offsets, access: Access) -> Offsets {
        let (size, on_host) = (self.size, self.on_host.around(wanted));
        match on_host {
            None => self.read_ahead.widen(wanted, size),
            Some(on_host) if access == Access::Write && self.host_only(wanted).is_none() => {
                common(&self.read_ahead.widen(wanted, size), &on_host)
            }
            Some(_) => wanted.clone(),
        }
    }

    /// The widest span around `span` that is current on the host and nowhere else, if `span` is.
    fn host_only(&self, span: &Offsets) -> Option<Offsets> {
        let around = common(&self.on_host.around(span)?, &self.zeros.gap_around(span)?);
        (self.extents.overlapping(&around)).try_fold(around, |around, index| {
            Some(common(
                &around,
                &self.extents[index].current.gap_around(span)?,
            ))
        })
    }

    /// Some of the work that keeps the host from `span`, if there is any.
    fn pending(&self, span: &Offsets, access: Access) -> Result<Option<Obstacle>> {
        if let Some(pages) = &self.pages
            && let part = (span.start..span.end.min(pages.size() as u64))
            && !part.is_empty()
            && !is_free(pages.place().part(&part, access))?
        {
            return Ok(Some(Obstacle::OnHost(pages.clone(), part, access)));
        }
        let missing = self.on_host.lacking(slice::from_ref(span));
        for index in self.extents.overlapping(&missing.hull()) {
            let extent = &self.extents[index];
            for part in missing.iter().flat_map(|gap| extent.current.within(gap)) {
                if !is_free(extent.resident.place().part(&part, Access::Read))? {
                    return Ok(Some(Obstacle::OnGpu(extent.resident.clone(), part)));
                }
            }
        }
        Ok(None)
    }

    /// Lets the host use `span`, which is ready, and what is as ready around it, without the lock.
    fn open_window(&self, span: Offsets, access: Access) {
        let (window, around) = match access {
            Access::Read => (&self.buffer.readable, self.on_host.around(&span)),
            Access::Write => (&self.buffer.writable, self.host_only(&span)),
        };
        let is_ready =
            |around: &Offsets| is_free(self.pages().place().part(around, access)) == Ok(true);
        window.open(
            around.filter(is_ready).unwrap_or(span),
            self.buffer.element.size(),
        );
    }
}

impl Buffer {
    /// Cuts the buffer to `size` bytes, or adds zeros up to that. It must be borrowed exclusively.
    pub(super) fn resize(&self, size: u64) {
        let _own = Scope::for_own_state();
        let mut state = self.enter(Access::Write);
        let old = state.set_size(size);
        state.zeros.insert(old..size);
        if size < old {
            state.outdate(&(size..old), None);
        }
    }

    /// Adds `bytes` at the end, on the host. It must be borrowed exclusively.
    pub(super) fn append(&self, bytes: &[u8]) -> Result<()> {
        let _own = Scope::for_own_state();
        let mut state = self.enter(Access::Write);
        let span = state.size..state.size + bytes.len() as u64;
        state.set_size(span.end);
        let ready = state.need_pages(size_of_span(&span)).and_then(|()| {
            // A copy of bytes that have since been cut off may still be running.
            state.pages().place().part(&span, Access::Write).wait()
        });
        ready.inspect_err(|_| state.size = span.start)?;
        // SAFETY: the pages have room, and nothing uses these bytes of them.
        unsafe {
            let end = state.pages().base().add(span.start as usize);
            end.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        state.add(Side::Host, span);
        Ok(())
    }
}

impl Locked<'_> {
    /// Gives the old size.
    fn set_size(&mut self, size: u64) -> u64 {
        if size > self.capacity {
            self.capacity = size.max(2 * self.capacity);
        }
        std::mem::replace(&mut self.size, size)
    }
}
