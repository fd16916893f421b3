//! An untyped buffer, and which of its places have the newest value of each byte.
//!
//! Every byte is *current* in one place at least: the host's pages, an extent, or the set of bytes that
//! are known to be zero. A read makes a byte current in one more place, and a write in one place only.

use std::alloc::Layout;
use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicPtr;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::{mem, ptr};

use super::extent::Extents;
use super::interop::ExtentLoan;
use super::pager::Histories;
use super::pages::HostPages;
use super::read_ahead::ReadAhead;
use super::window::Window;
use super::{Offsets, Site, ends, evict};
use crate::base::{RangeSet, lock};
use crate::copy::UNIFIED_ENDS;
use crate::gpu::{Access, ByteRange, Coherent, EVICTOR, Tracker};
use crate::heap::Scope;

pub(super) struct Buffer {
    /// The first byte of the pages, or a dangling address while there are none.
    pub(super) base: AtomicPtr<u8>,
    pub(super) readable: Window,
    pub(super) writable: Window,
    pub(super) element: Layout,
    /// The line that made it.
    pub(super) site: Site,
    pub(super) itself: Weak<Buffer>,
    state: Mutex<Coherence>,
}

impl Coherent for Buffer {}

/// What a buffer's lock guards: where each byte is current, and who may be using it.
#[derive(Default)]
pub(super) struct Coherence {
    pub(super) size: u64,
    /// The size that new pages and a whole extent get, so that growth seldom moves them.
    pub(super) capacity: u64,
    pub(super) zeros: RangeSet,
    /// The bytes that are current in `pages`, or will be after the copies that are queued there.
    pub(super) on_host: RangeSet,
    /// A copy that uses them outside the lock has a clone.
    pub(super) pages: Option<Arc<HostPages>>,
    /// Pages that were replaced while references may have pointed into them.
    pub(super) former_pages: Option<Arc<HostPages>>,
    pub(super) extents: Extents,
    /// Whether a reference into the pages may be alive.
    pub(super) host_may_read: bool,
    /// Whether an exclusive one may be, or a copy is being queued into them. Only a call that borrows
    /// the buffer can then touch the bytes that are current there.
    pub(super) host_may_write: bool,
    pub(super) loans: Vec<ExtentLoan>,
    pub(super) read_ahead: ReadAhead,
    pub(super) histories: Histories,
    pub(super) was_evicted: bool,
    /// The bytes that have crossed the link through staging.
    pub(super) staged: u64,
    pub(super) was_refused_pinning: bool,
}

/// A place that has memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Host,
    Extent(usize),
}

impl Buffer {
    /// `size` bytes: those of `pages`, or else zeros.
    pub(super) fn new(
        element: Layout,
        size: usize,
        pages: Option<HostPages>,
        site: Site,
    ) -> Arc<Self> {
        let _own = Scope::for_own_state();
        UNIFIED_ENDS.get_or_init(|| &ends::Placer);
        EVICTOR.get_or_init(|| evict::make_room_for_others);
        let dangling = ptr::without_provenance_mut(element.align());
        let base = pages.as_ref().map_or(dangling, HostPages::base);
        let mut state = Coherence::default();
        state.size = size as u64;
        state.capacity = pages.as_ref().map_or(size, HostPages::size) as u64;
        state.pages = pages.map(Arc::new);
        match state.pages {
            Some(_) => state.on_host.insert(0..state.size),
            None => state.zeros.insert(0..state.size),
        }
        Arc::new_cyclic(|itself| Self {
            base: AtomicPtr::new(base),
            readable: Window::default(),
            writable: Window::default(),
            element,
            site,
            itself: itself.clone(),
            state: Mutex::new(state),
        })
    }

    /// The buffer that `range` lies in, if it does.
    #[inline]
    pub(super) fn of<'a>(range: &ByteRange<'a>) -> Option<&'a Self> {
        match range.tracker {
            Tracker::Unified(buffer) => (buffer as &dyn Any).downcast_ref(),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> Locked<'_> {
        let state = lock(&self.state);
        Locked {
            buffer: self,
            state,
        }
    }

    pub(super) fn try_lock(&self) -> Option<Locked<'_>> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(Locked {
            buffer: self,
            state,
        })
    }

    /// Locks it for a caller that borrows it, exclusively for `Write`. Such a borrow shows that the
    /// references and loans which conflict with it are over.
    #[inline]
    pub(super) fn enter(&self, access: Access) -> Locked<'_> {
        let mut state = self.lock();
        state.end_loans(access);
        state.end_host_writes();
        if access == Access::Write && mem::take(&mut state.host_may_read) {
            self.readable.close();
            state.former_pages = None;
        }
        state
    }
}

/// A buffer whose lock is held. Nothing that may evict is called under it, since eviction takes it.
pub(super) struct Locked<'a> {
    pub(super) buffer: &'a Buffer,
    state: MutexGuard<'a, Coherence>,
}

impl Deref for Locked<'_> {
    type Target = Coherence;

    #[inline]
    fn deref(&self) -> &Coherence {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Coherence {
        &mut self.state
    }
}

impl Locked<'_> {
    /// For a caller that borrows the buffer, which shows that no exclusive reference is alive.
    #[inline]
    pub(super) fn end_host_writes(&mut self) {
        if mem::take(&mut self.host_may_write) {
            self.buffer.writable.close();
        }
    }
}

impl Coherence {
    #[inline]
    pub(super) fn current(&self, side: Side) -> &RangeSet {
        match side {
            Side::Host => &self.on_host,
            Side::Extent(index) => &self.extents[index].current,
        }
    }

    #[inline]
    pub(super) fn has(&self, side: Side, spans: &[Offsets]) -> bool {
        let current = self.current(side);
        spans.iter().all(|span| current.around(span).is_some())
    }

    pub(super) fn add(&mut self, side: Side, span: Offsets) {
        match side {
            Side::Host => self.on_host.insert(span),
            Side::Extent(index) => self.extents[index].current.insert(span),
        }
    }

    /// Makes `span` stale in every place but `kept`. The buffer must be borrowed exclusively.
    #[inline]
    pub(super) fn outdate(&mut self, span: &Offsets, kept: Option<Side>) {
        self.zeros.remove(span.clone());
        if kept != Some(Side::Host) {
            self.on_host.remove(span.clone());
        }
        for index in self.extents.near(span) {
            if kept != Some(Side::Extent(index)) {
                self.extents[index].current.remove(span.clone());
            }
        }
    }

    /// Notes that `side` has been given new values for `spans`.
    pub(super) fn end_write(&mut self, side: Side, spans: &[Offsets]) {
        for span in spans {
            self.outdate(span, Some(side));
            self.add(side, span.clone());
        }
    }

    /// Notes that `spans` are about to be written at `side`, and tells whether
    /// [`end_write`](Self::end_write) must follow a success.
    ///
    /// The write may fail before or after it has changed anything. So only what is current at `side`
    /// is given up elsewhere, and every byte still has one value either way.
    #[inline]
    pub(super) fn begin_write(&mut self, side: Side, spans: &[Offsets]) -> bool {
        if self.has(side, spans) {
            spans.iter().for_each(|span| self.outdate(span, Some(side)));
            return false;
        }
        let current = self.current(side);
        let parts = spans.iter().flat_map(|span| current.within(span.clone()));
        (parts.collect::<Vec<_>>().iter()).for_each(|part| self.outdate(part, Some(side)));
        true
    }
}
