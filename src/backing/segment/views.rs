//! The life of a twin segment's extra views: the driver's, and the private one that waits for a fork.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::{SEGMENTS, Segment};
use crate::backing::os::OsMapping;
use crate::backing::{limit, pinned};
use crate::base::sync::Gate;
use crate::base::{Kind, wait_until};
use crate::driver::{self, Refusal, Session};
use crate::registry;

/// There is no driver's view, as in every segment that is not a twin.
const GONE: usize = 0;
const UNREGISTERED: usize = 1;
const REGISTERED: usize = 2;
/// One thread is changing the state, and owns the driver's view meanwhile.
const BUSY: usize = 3;

/// The copies that may be using the driver's view of the heap's twins. A fork waits for them.
pub(in crate::backing) static LEASES: Gate = Gate::new();

/// The driver's view counts against the pinned limit until it is gone.
pub(super) struct Views {
    state: AtomicUsize,
    /// The private view's address; 0 if there is none, or once it has been used.
    private: AtomicUsize,
    /// Set if the private view could not be moved, or if other code has registered the program's.
    stays_shared: AtomicBool,
    /// How many [`KeptShared`] there are.
    keepers: AtomicUsize,
}

/// While it lives, a fork leaves a twin its pages, which DMA uses, and gives the child a copy.
pub(in crate::backing) struct KeptShared(&'static Segment);

impl KeptShared {
    pub fn at(addr: usize) -> Option<Self> {
        let segment = Segment::at(addr)?;
        let _no_fork = SEGMENTS.lock();
        segment.views.keepers.fetch_add(1, Relaxed);
        Some(Self(segment))
    }
}

impl Drop for KeptShared {
    fn drop(&mut self) {
        self.0.views.keepers.fetch_sub(1, Relaxed);
    }
}

/// Unpins the twins that a fork has made plain.
pub(in crate::backing) fn unregister_forked() {
    let next = || {
        let claim = |segment: &&Segment| segment.is_demoted() && segment.claim_from(REGISTERED);
        SEGMENTS.lock().in_use.iter().find(claim)
    };
    while next().is_some_and(|segment| segment.close(REGISTERED).is_ok()) {}
}

impl Segment {
    /// With the list of segments locked, takes charge of a new twin's views.
    pub(super) fn open_views(&self, private: Option<OsMapping>) {
        let is_registered = self.entry.addressing().ordinal().is_some();
        self.views
            .private
            .store(private.map_or(0, OsMapping::keep), Relaxed);
        self.views.stays_shared.store(false, Relaxed);
        self.unclaim(if is_registered {
            REGISTERED
        } else {
            UNREGISTERED
        });
    }

    pub(super) fn has_drivers_view(&self) -> bool {
        self.views.state.load(Relaxed) != GONE
    }

    pub(super) fn has_registered_view(&self) -> bool {
        self.views.state.load(Relaxed) >= REGISTERED
    }

    /// Registers the driver's view if nobody has. If the driver refuses, the segment turns plain.
    #[inline]
    pub(in crate::backing) fn register_twin(&self) {
        if self.views.state.load(Acquire) != REGISTERED && driver::may_call().is_ok() {
            self.register_now();
        }
    }

    #[cold]
    fn register_now(&self) {
        let state = self.claim();
        if state != UNREGISTERED {
            return self.unclaim(state);
        }
        let registered = Session::open().and_then(|session| {
            // SAFETY: the view is unregistered before it is unmapped.
            let on_device =
                unsafe { session.register(self.entry.driver_view(), self.len(), true)? };
            self.entry.set_device(on_device, session.ordinal);
            Ok(())
        });
        match registered {
            Ok(()) => self.unclaim(REGISTERED),
            Err(refusal) => {
                refusal.fall_back(Kind::Pinned);
                let _list = SEGMENTS.lock();
                self.demote();
                self.unmap_drivers_view();
            }
        }
    }

    /// Waits for whoever is changing the state, and gives it. Unless it is `GONE`, the caller owns
    /// the driver's view until it stores another.
    fn claim(&self) -> usize {
        let mut state = BUSY;
        wait_until(None, || {
            state = self.views.state.load(Acquire);
            state == GONE || state != BUSY && self.claim_from(state)
        });
        state
    }

    fn claim_from(&self, state: usize) -> bool {
        (self
            .views
            .state
            .compare_exchange(state, BUSY, Acquire, Relaxed))
        .is_ok()
    }

    fn unclaim(&self, state: usize) {
        if state != GONE {
            self.views.state.store(state, Release);
        }
    }

    /// Ends the driver's view of a segment that holds no block.
    pub(super) fn close_drivers_view(&self) -> Result<(), Refusal> {
        match self.claim() {
            GONE => Ok(()),
            state => self.close(state),
        }
    }

    fn close(&self, claimed: usize) -> Result<(), Refusal> {
        if claimed == REGISTERED {
            // SAFETY: the segment is empty, or a fork has waited for its last lease.
            unsafe { pinned::unregister(self.entry.driver_view(), self.len()) }
                .inspect_err(|_| self.unclaim(claimed))?;
        }
        let _list = SEGMENTS.lock();
        self.unmap_drivers_view();
        Ok(())
    }

    /// With the list of segments locked, so that a fork sees all of this or none.
    fn unmap_drivers_view(&self) {
        // SAFETY: the caller has claimed the view, which is not registered.
        let _unmapped_last = unsafe { OsMapping::adopt(self.entry.driver_view(), self.len()) };
        self.forget_drivers_view();
    }

    /// Notes that the driver's view is not mapped, as in a forked child.
    pub(in crate::backing) fn forget_drivers_view(&self) {
        if self.has_drivers_view() {
            registry::remove_driver_view(&self.entry);
            limit::refund(Kind::Pinned, self.len());
            self.views.state.store(GONE, Release);
        }
    }

    /// Whether this is a twin of the heap's that no fork has made private.
    pub(in crate::backing) fn has_private_view(&self) -> bool {
        self.views.private.load(Relaxed) != 0
    }

    /// With the list of segments locked, keeps forks from ever making it private.
    pub(in crate::backing) fn keep_shared(&self) {
        self.views.stays_shared.store(true, Relaxed);
    }

    /// During a fork: puts the private view in place of the program's, if there is one and nothing
    /// needs the shared pages. The segment is then plain.
    pub(in crate::backing) fn make_private(&self) {
        let is_needed =
            self.views.stays_shared.load(Relaxed) || self.views.keepers.load(Relaxed) > 0;
        let Some(private) = (!is_needed).then(|| self.take_private_view()).flatten() else {
            return;
        };
        let moved = match private.open_up() {
            // SAFETY: an untouched private view shows the file's bytes, whoever wrote them last.
            true => unsafe { private.move_to(self.entry.range().start) },
            false => Err(private),
        };
        if let Err(private) = moved {
            self.views.private.store(private.keep(), Relaxed);
            return self.keep_shared();
        }
        self.demote();
        if self.claim_from(UNREGISTERED) {
            self.unmap_drivers_view();
        }
    }

    pub(in crate::backing) fn take_private_view(&self) -> Option<OsMapping> {
        let base = self.views.private.swap(0, Relaxed);
        // SAFETY: the swap gives the view to one caller.
        (base != 0).then(|| unsafe { OsMapping::adopt(base, self.len()) })
    }
}
