//! The life of a twin segment's extra views: the driver's, and the private one that waits for a fork.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::{Backing, SEGMENTS, Segment};
use crate::backing::os::OsMapping;
use crate::backing::{huge, janitor, limit, pinned, twin};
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

static ANY_REGISTERED_ON_USE: AtomicBool = AtomicBool::new(false);

/// Whether the GPU has ever needed a twin that is registered on first use.
#[inline]
pub(crate) fn any_registered_on_use() -> bool {
    ANY_REGISTERED_ON_USE.load(Relaxed)
}

pub(super) struct Views {
    state: AtomicUsize,
    /// Where the driver's view is mapped, or 0. Once the driver is done with it, it still reaches the file.
    file: AtomicUsize,
    /// How many of the file's first bytes have yet to be emptied since a fork made the segment private.
    pub(super) stranded: AtomicUsize,
    /// The counter of the children that may show those bytes.
    pub(super) children: AtomicUsize,
    /// Whether it counts against the pinned limit: while the driver may use it, or bytes are stranded.
    charged: AtomicBool,
    /// The private view's address; 0 if there is none, or once it has been used.
    pub(super) private: AtomicUsize,
    /// Set if the backing lasts through a fork, if the private view could not be moved, or if other code
    /// has registered the program's.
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
        let claim = |segment: &'static Segment| {
            let mut states = [REGISTERED, UNREGISTERED].into_iter();
            Some((
                segment,
                states.find(|&it| segment.is_demoted() && segment.claim_from(it))?,
            ))
        };
        SEGMENTS.lock().in_use.iter().find_map(claim)
    };
    while next().is_some_and(|(segment, state)| segment.close(state).is_ok()) {}
    super::empty_forked_files();
}

impl Segment {
    /// With the list of segments locked, takes charge of a new twin's views.
    pub(super) fn open_views(&self, private: Option<OsMapping>) {
        let is_registered = self.entry.addressing().ordinal().is_some();
        self.views
            .private
            .store(private.map_or(0, OsMapping::keep), Relaxed);
        (self.views.stays_shared).store(self.backing() == Backing::TwinOnUse, Relaxed);
        self.views.file.store(self.entry.driver_view(), Relaxed);
        self.views.charged.store(true, Relaxed);
        self.unclaim(if is_registered {
            REGISTERED
        } else {
            UNREGISTERED
        });
    }

    pub(super) fn has_drivers_view(&self) -> bool {
        self.views.state.load(Relaxed) != GONE
    }

    pub(super) fn is_charged(&self) -> bool {
        self.views.charged.load(Relaxed)
    }

    /// With the list of segments locked, or once it has left that.
    pub(super) fn update_charge(&self) {
        let is_due = self.has_drivers_view() || self.views.stranded.load(Relaxed) > 0;
        match (self.views.charged.swap(is_due, Relaxed), is_due) {
            (true, false) => limit::refund(Kind::Pinned, self.len()),
            (false, true) => Kind::Pinned.counters().reserved.add(self.len()),
            _ => {}
        }
    }

    pub(super) fn file_view(&self) -> Range<usize> {
        match self.views.file.load(Relaxed) {
            0 => 0..0,
            base => base..base + self.len(),
        }
    }

    /// Gives a new twin all its pages, if it has none. That is much quicker than faulting them in.
    pub fn populate(&self) {
        if self.backing().is_registered_on_use() {
            self.populate_through(self.entry.range());
        }
    }

    fn populate_through(&self, view: Range<usize>) {
        // Or the program's view would map the huge pages in small pieces.
        huge::expect_dense(self.entry.range().start, self.len());
        // SAFETY: the segment is in use, and no fork unmaps the parent's views.
        unsafe { twin::populate(view) };
    }

    /// Runs `change` unless the driver has the pages, or is being given them. Says whether it did.
    pub(super) fn while_unregistered(&self, change: impl FnOnce()) -> bool {
        let done = self.claim_from(UNREGISTERED).then(change);
        done.inspect(|()| self.unclaim(UNREGISTERED)).is_some()
    }

    pub(super) fn is_registered(&self) -> bool {
        self.views.state.load(Relaxed) == REGISTERED
    }

    /// Whether it is registered, or may be about to be.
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
        // A fork that finds the view claimed leaves it, though the program no longer sees its pages.
        if state != UNREGISTERED || self.is_demoted() {
            return self.unclaim(state);
        }
        let registered = Session::open().and_then(|session| {
            pinned::check_support()?;
            // The program may have protected pages of its own view by now.
            self.populate_through(self.file_view());
            // SAFETY: the view is unregistered before it is unmapped.
            let on_device = unsafe { pinned::register(&session, self.entry.driver_range())? };
            self.entry.set_device(on_device, session.ordinal);
            Ok(())
        });
        match registered {
            Ok(()) => {
                self.unclaim(REGISTERED);
                ANY_REGISTERED_ON_USE.store(true, Relaxed);
                janitor::start();
            }
            Err(refusal) => {
                refusal.fall_back(Kind::Pinned);
                let _list = SEGMENTS.lock();
                self.demote();
                self.retire_drivers_view();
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
        self.retire_drivers_view();
        Ok(())
    }

    /// With the list of segments locked, so that a fork sees all of this or none.
    fn retire_drivers_view(&self) {
        registry::remove_driver_view(&self.entry);
        self.views.state.store(GONE, Release);
        self.update_charge();
    }

    /// In a forked child, where the driver's view is not mapped and the file is the parent's.
    pub(in crate::backing) fn forget_file(&self) {
        self.views.file.store(0, Relaxed);
        self.retire_drivers_view();
        self.unmap_other_views();
    }

    /// Unmaps all but the program's view, once the driver's has been retired.
    pub(super) fn unmap_other_views(&self) {
        drop(self.take_private_view());
        let file = self.file_view();
        self.views.file.store(0, Relaxed);
        // SAFETY: the view is the segment's, is not registered, and can no longer be found.
        drop(unsafe { OsMapping::adopt(file.start, file.len()) });
        self.views.stranded.store(0, Relaxed);
        self.update_charge();
    }

    /// Whether a fork has put the private view in place of the program's.
    pub fn is_made_private(&self) -> bool {
        self.backing() == Backing::TwinHeap && !self.has_private_view()
    }

    /// Whether this twin is registered on first use, and the program still sees its file's own pages.
    pub(in crate::backing) fn has_private_view(&self) -> bool {
        self.views.private.load(Relaxed) != 0
    }

    /// Whether a fork would put the private view in place of the program's.
    pub(in crate::backing) fn may_be_made_private(&self) -> bool {
        self.has_private_view() && !self.views.stays_shared.load(Relaxed)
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
        self.views.stranded.store(self.len(), Relaxed);
        if self.claim_from(UNREGISTERED) {
            self.retire_drivers_view();
        }
        self.update_charge();
        self.empty_file_before_fork();
    }

    fn take_private_view(&self) -> Option<OsMapping> {
        let base = self.views.private.swap(0, Relaxed);
        // SAFETY: the swap gives the view to one caller.
        (base != 0).then(|| unsafe { OsMapping::adopt(base, self.len()) })
    }
}
