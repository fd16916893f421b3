//! A segment: one mapping or managed allocation, and at most one registration.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::os::Mapping;
use super::twin::{self, Views};
use super::{managed, pinned, refund};
use crate::counters::Kind;
use crate::driver::sync::Lock;
use crate::driver::{Refusal, Session};
use crate::registry::list::{Linked, Links, List};
use crate::registry::meta::Zeroed;
use crate::registry::{self, CHUNK, Region};

/// Where a segment's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Source {
    Plain = 0,
    Pinned,
    Twin,
    Managed,
}

impl Source {
    pub const ALL: [Self; 4] = [Self::Plain, Self::Pinned, Self::Twin, Self::Managed];

    #[inline]
    pub fn kind(self) -> Kind {
        match self {
            Self::Plain => Kind::Plain,
            Self::Pinned | Self::Twin => Kind::Pinned,
            Self::Managed => Kind::Managed,
        }
    }
}

/// `region` comes first, so that the page map's pointer to it also points to the segment.
#[repr(C)]
pub(crate) struct Segment {
    pub region: Region,
    source: AtomicUsize,
    /// The bytes that the heap has taken out of it.
    pub used: AtomicUsize,
    /// The address of the heap's record of its first pages, or 0 until the heap has one.
    pub first_span: AtomicUsize,
    /// Whether the heap made it for a large block.
    pub for_large: AtomicBool,
    /// What the driver returned for a managed segment.
    allocation: AtomicUsize,
    pub(super) views: Views,
    /// During a fork, the address of a copy for the child, or 0.
    pub(super) copy: Cell<usize>,
    links: Links<Self>,
}

// SAFETY: `SEGMENTS` guards the cells, and the rest is atomic.
unsafe impl Sync for Segment {}
// SAFETY: it holds only integers and optional references.
unsafe impl Zeroed for Segment {}

impl Linked for Segment {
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
    pub fn at(addr: usize) -> Option<&'static Self> {
        let region = ptr::from_ref(registry::region_at(addr)?) as usize;
        // SAFETY: every region in the map is the first field of a segment.
        Some(unsafe { &*(region as *const Self) })
    }

    /// Gets `len` bytes, a multiple of 64 KiB. This is slow, so the caller holds no lock.
    pub fn obtain(source: Source, len: usize) -> Result<&'static Self, Refusal> {
        let spare = SEGMENTS.lock().spare.pop_front();
        let segment = spare.or_else(Self::leak).ok_or(Refusal::NO_RECORDS)?;
        let views = segment.fill(source, len);
        let mut segments = SEGMENTS.lock();
        match views {
            Ok(None) => {}
            Ok(Some([drivers, private])) => segment.views.open(drivers, private),
            Err(refusal) => {
                segments.spare.push_front(segment);
                return Err(refusal);
            }
        }
        segments.in_use.push_back(segment);
        drop(segments);
        if registry::enter_region(&segment.region).is_none() {
            // SAFETY: nothing has seen the segment.
            let _ = unsafe { segment.release() };
            return Err(Refusal::NO_RECORDS);
        }
        Ok(segment)
    }

    /// Gets the memory, and gives a twin's extra views.
    fn fill(&self, source: Source, len: usize) -> Result<Option<[usize; 2]>, Refusal> {
        let place = |base: usize| self.region.reset(base..base + len, source.kind());
        self.source.store(source as usize, Relaxed);
        match source {
            Source::Plain => {
                place(Mapping::anonymous(len)?.keep());
                Kind::Plain.counters().reserved.add(len);
            }
            Source::Pinned => {
                let session = Session::open()?;
                let (base, on_device) = pinned::obtain(&session, len)?;
                place(base);
                self.region.set_device(on_device, session.ordinal);
            }
            Source::Twin => {
                let [base, views @ ..] = twin::obtain(len)?;
                place(base);
                return Ok(Some(views));
            }
            Source::Managed => {
                let (allocation, ordinal) = managed::obtain(len)?;
                let base = allocation.next_multiple_of(CHUNK);
                self.allocation.store(allocation, Relaxed);
                place(base);
                self.region.set_device(base as u64, ordinal);
            }
        }
        Ok(None)
    }

    /// Gives the memory back. If that needs the driver and it cannot be called, nothing changes.
    ///
    /// # Safety
    /// Nothing uses the segment, and after `Ok` nothing will.
    pub unsafe fn release(&'static self) -> Result<(), Refusal> {
        let (base, len) = (self.region.range().start, self.len());
        let mut session = None;
        match self.source() {
            Source::Twin => self.views.close_drivers(len)?,
            _ if self.region.kind() == Kind::Plain => {}
            // SAFETY: as the caller promises.
            Source::Pinned => unsafe { pinned::unregister(base)? },
            _ => session = Some(Session::open()?),
        }
        SEGMENTS.lock().in_use.remove(self);
        // Before the memory goes, because the system may hand the address out again at once.
        registry::remove_region(&self.region);
        drop(self.views.take_private(len));
        // SAFETY: as the caller promises.
        let freed = unsafe {
            match session {
                Some(session) => session.free_managed(self.allocation.load(Relaxed)).is_ok(),
                None => {
                    drop(Mapping::adopt(base, len));
                    true
                }
            }
        };
        // A twin's pinned bytes went with the driver's view.
        if freed && (self.source() != Source::Twin || self.is_demoted()) {
            refund(self.region.kind(), len);
        }
        SEGMENTS.lock().spare.push_front(self);
        Ok(())
    }

    #[inline]
    pub fn source(&self) -> Source {
        Source::ALL[self.source.load(Relaxed) & 3]
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.region.range().len()
    }

    /// Whether a fork or a refused registration has left it plain. Its blocks stay valid.
    #[inline]
    pub fn is_demoted(&self) -> bool {
        self.region.kind() != self.source().kind()
    }

    /// With the list of segments locked.
    pub(super) fn demote(&self) {
        let kind = self.region.kind();
        if kind != Kind::Plain {
            if self.source() != Source::Twin {
                refund(kind, self.len());
            }
            Kind::Plain.counters().reserved.add(self.len());
            self.region.make_plain();
        }
    }
}
