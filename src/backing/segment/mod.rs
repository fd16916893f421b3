//! A segment: one mapping or managed allocation, and at most one registration.

mod backing;
mod file;
mod views;

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::fork::ForChild;
use super::limit::refund;
use super::os::{self, OsMapping};
use super::twin::Twin;
use super::{huge, managed, pinned, plain, release};
use crate::base::Kind;
use crate::base::list::{Links, List, ListItem};
use crate::base::sync::Lock;
use crate::driver::{Refusal, Session};
use crate::registry::meta::Zeroed;
use crate::registry::{self, CHUNK, SegmentEntry};

pub(crate) use backing::Backing;
pub(super) use file::empty_forked_files;
use views::Views;
pub(crate) use views::any_registered_on_use;
pub(super) use views::{KeptShared, LEASES, unregister_forked};

/// `entry` comes first, so that the page map's pointer to it also points to the segment.
#[repr(C)]
pub(crate) struct Segment {
    pub entry: SegmentEntry,
    backing: AtomicUsize,
    /// The bytes that the heap has taken out of it.
    pub used: AtomicUsize,
    /// The address of the heap's record of its first pages, or 0 until the heap has one.
    pub first_span: AtomicUsize,
    /// The same, of its last pages.
    pub last_span: AtomicUsize,
    /// Whether the heap keeps it for large blocks.
    pub for_large: AtomicBool,
    /// What the driver returned for a managed segment.
    allocation: AtomicUsize,
    views: Views,
    /// During a fork, what the child gets in its place.
    pub(super) for_child: Cell<ForChild>,
    links: Links<Self>,
}

// SAFETY: `SEGMENTS` guards the cells, and the rest is atomic.
unsafe impl Sync for Segment {}
// SAFETY: it holds integers, optional references, and an enum whose tag 0 is a variant.
unsafe impl Zeroed for Segment {}

impl ListItem for Segment {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

pub(super) struct Segments {
    pub in_use: List<Segment>,
    spare: List<Segment>,
}

pub(super) static SEGMENTS: Lock<Segments> = Lock::new(Segments {
    in_use: List::new(),
    spare: List::new(),
});

pub(crate) fn for_each_segment(visit: impl FnMut(&'static Segment)) {
    let segments = SEGMENTS.lock();
    segments.in_use.iter().for_each(visit);
}

impl Segment {
    #[inline]
    fn of_entry(entry: &'static SegmentEntry) -> &'static Self {
        // SAFETY: every segment entry in the map is the first field of a segment.
        unsafe { &*(ptr::from_ref(entry) as usize as *const Self) }
    }

    /// The segment that holds `addr` in the program's view.
    #[inline]
    pub fn at(addr: usize) -> Option<&'static Self> {
        registry::segment_at(addr).map(Self::of_entry)
    }

    /// The segment that holds `addr`, and the base of the view in which it does.
    #[inline]
    pub(super) fn in_either_view(addr: usize) -> Option<(&'static Self, usize)> {
        match Self::at(addr) {
            Some(segment) => Some((segment, segment.entry.range().start)),
            None => registry::driver_view_at(addr).map(|it| (Self::of_entry(it), it.driver_view())),
        }
    }

    /// Gets `len` bytes, a multiple of 64 KiB. This is slow, so the caller holds no lock.
    pub fn obtain(backing: Backing, len: usize) -> Result<&'static Self, Refusal> {
        let spare = SEGMENTS.lock().spare.pop_front();
        let segment = spare.or_else(Self::leak).ok_or(Refusal::NO_RECORDS)?;
        let filled = segment.fill(backing, len);
        let mut segments = SEGMENTS.lock();
        let private = filled.inspect_err(|_| segments.spare.push_front(segment))?;
        if backing.is_twin() {
            segment.open_views(private);
        }
        segments.in_use.push_back(segment);
        // Under the lock, because a fork may take a twin's second view out of the map again.
        let entered = registry::enter_segment(&segment.entry);
        drop(segments);
        if entered.is_none() {
            // SAFETY: nothing has seen the segment.
            let _ = unsafe { segment.release() };
            return Err(Refusal::NO_RECORDS);
        }
        Ok(segment)
    }

    /// Gets the memory, and gives a twin's private view.
    fn fill(&self, backing: Backing, len: usize) -> Result<Option<OsMapping>, Refusal> {
        let place = |base, second| self.entry.reset(base..base + len, backing.kind(), second);
        self.backing.store(backing as usize, Relaxed);
        if backing.kind() == Kind::Pinned {
            pinned::check_support()?;
        }
        match backing {
            Backing::Plain => {
                place(plain::obtain(len)?.keep(), 0);
                Kind::Plain.counters().reserved.add(len);
            }
            Backing::Pinned => {
                let session = Session::open()?;
                pinned::within_limit(len, || {
                    let twin = Twin::lasting(len)?;
                    // SAFETY: the view is unregistered before it is unmapped.
                    let on_device = unsafe { pinned::register(&session, twin.drivers.range())? };
                    place(twin.programs.keep(), twin.drivers.keep());
                    self.entry.set_device(on_device, session.ordinal);
                    Ok(())
                })?;
            }
            Backing::TwinHeap | Backing::TwinOnUse => {
                if backing == Backing::TwinOnUse {
                    // Only the global heap has to do without the driver's word that there is a GPU.
                    drop(Session::open()?);
                }
                let twin = pinned::within_limit(len, || Twin::with_private_view(len))?;
                place(twin.programs.keep(), twin.drivers.keep());
                return Ok(twin.private);
            }
            Backing::Visible => {
                let session = Session::open()?;
                let (base, on_device) = pinned::obtain_visible(&session, len)?;
                place(base, 0);
                self.entry.set_device(on_device, session.ordinal);
            }
            Backing::Managed => {
                let (allocation, ordinal) = managed::obtain(len)?;
                let base = allocation.next_multiple_of(CHUNK);
                self.allocation.store(allocation, Relaxed);
                place(base, 0);
                self.entry.set_device(base as u64, ordinal);
            }
        }
        Ok(None)
    }

    /// Gives the memory back. If that needs the driver and it cannot be called, nothing changes.
    ///
    /// # Safety
    /// Nothing uses the segment, and after `Ok` nothing will.
    pub unsafe fn release(&'static self) -> Result<(), Refusal> {
        let (base, len) = (self.entry.range().start, self.len());
        let mut session = None;
        match self.backing() {
            backing if backing.is_twin() => self.close_drivers_view()?,
            _ if self.entry.kind() == Kind::Plain => {}
            // SAFETY: no block is left in the segment, so no work uses it.
            Backing::Visible => unsafe { pinned::unregister(base, len)? },
            _ => session = Some(Session::open()?),
        }
        SEGMENTS.lock().in_use.remove(self);
        // The system may hand the address out again at once, so it leaves the map first.
        self.leave_map(self.entry.range());
        self.unmap_other_views();
        let allocation = self.allocation.load(Relaxed);
        // SAFETY: the segment owns this memory, which nothing uses or can find any more.
        let freed = unsafe {
            match session {
                Some(session) => {
                    release::blocking(len, || session.free_managed(allocation)).is_ok()
                }
                None => {
                    drop(OsMapping::adopt(base, len));
                    true
                }
            }
        };
        // A twin's pinned bytes went with the driver's view.
        if freed && (!self.backing().is_twin() || self.is_demoted()) {
            refund(self.entry.kind(), len);
        }
        SEGMENTS.lock().spare.push_front(self);
        Ok(())
    }

    fn leave_map(&self, range: Range<usize>) {
        huge::withdraw(self, range.clone());
        registry::remove_segment(range);
    }

    /// Adds `more` bytes, which are whole chunks, to a plain segment if the room above it is free. Only
    /// the holder of the heap's lock on its pages changes a segment's length.
    pub fn extend(&'static self, more: usize) -> Option<()> {
        let old = self.entry.range();
        let added =
            (self.backing() == Backing::Plain).then(|| OsMapping::sparse_at(old.end, more))??;
        self.entry.set_len(old.len() + more);
        if registry::enter_segment(&self.entry).is_none() {
            self.entry.set_len(old.len());
            return None;
        }
        added.keep();
        Kind::Plain.counters().reserved.add(more);
        Some(())
    }

    /// Unmaps a plain segment from the chunk at `end` on.
    ///
    /// # Safety
    /// Nothing uses that part, or will.
    pub unsafe fn truncate(&self, end: usize) {
        let old = self.entry.range();
        self.leave_map(end..old.end);
        self.entry.set_len(end - old.start);
        // SAFETY: the part is the segment's, and nothing uses it or can find it any more.
        drop(unsafe { OsMapping::adopt(end, old.end - end) });
        refund(Kind::Plain, old.end - end);
    }

    /// Whether its pages come as they are touched, and may be given back or moved.
    #[inline]
    pub fn is_pageable(&self) -> bool {
        match self.backing() {
            Backing::Plain => true,
            Backing::TwinHeap | Backing::TwinOnUse => {
                self.is_demoted() || !self.has_registered_view()
            }
            _ => false,
        }
    }

    /// Gives the pages of `range` back if the segment is pageable, and says whether they now read as
    /// zeros. Those of a twin that a fork has made private may show its file's bytes instead.
    ///
    /// # Safety
    /// The range is in the segment, and its bytes are not needed.
    pub unsafe fn purge(&self, range: Range<usize>) -> bool {
        let purge = |advice| {
            huge::withdraw(self, range.clone());
            // SAFETY: the caller gives up the range, and the driver holds none of its pages.
            unsafe { os::purge(range.clone(), advice) };
        };
        match self.backing() {
            Backing::Plain => purge(libc::MADV_DONTNEED),
            // If a fork makes the view private first, the kernel refuses this and zeros are written.
            Backing::TwinHeap | Backing::TwinOnUse if !self.is_demoted() => {
                return self.while_unregistered(|| purge(libc::MADV_REMOVE));
            }
            Backing::TwinHeap | Backing::TwinOnUse => {
                // Or a fork could copy the old bytes to private pages while the file's are going.
                let no_fork = SEGMENTS.lock();
                if !self.has_private_view() {
                    drop(no_fork);
                    // No zeros are written, since a child has only the addresses of an empty segment.
                    // SAFETY: the pages lie in the range, which the caller gives up.
                    unsafe { os::discard(os::pages_within(range), libc::MADV_DONTNEED) };
                    return false;
                }
                purge(libc::MADV_REMOVE);
            }
            _ => return false,
        }
        true
    }

    #[inline]
    pub fn backing(&self) -> Backing {
        Backing::from_index(self.backing.load(Relaxed))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entry.range().len()
    }

    /// Whether a fork or a refused registration has left it plain. Its blocks stay valid.
    #[inline]
    pub fn is_demoted(&self) -> bool {
        self.entry.kind() != self.backing().kind()
    }

    /// Whether releasing it calls the driver, which waits for running kernels.
    pub fn needs_driver(&self) -> bool {
        self.has_registered_view() || self.entry.addressing().ordinal().is_some()
    }

    /// Whether it counts against the limit of its backing's kind, and need not.
    pub(super) fn is_idle(&self) -> bool {
        match self.is_demoted() {
            true => self.is_charged(),
            false => self.used.load(Relaxed) == 0,
        }
    }

    /// With the list of segments locked.
    pub(super) fn demote(&self) {
        let kind = self.entry.kind();
        if kind != Kind::Plain {
            if !self.backing().is_twin() {
                refund(kind, self.len());
            }
            Kind::Plain.counters().reserved.add(self.len());
            self.entry.make_plain();
        }
    }
}
