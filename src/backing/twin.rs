//! Twin segments: the same pages at two addresses. The program gets one view and the driver
//! registers the other, so other libraries still see pageable memory.
//!
//! A third, private and untouched view waits for a fork, when it takes the program's view's place.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::os::{self, Mapping};
use super::segment::{SEGMENTS, Segment};
use super::{pinned, refund, touch};
use crate::counters::Kind;
use crate::driver::sync::{Gate, pause};
use crate::driver::{self, Refusal, Session};
use crate::registry::CHUNK;

/// In Linux from 6.1; an older kernel refuses it, and the segment stays on small pages.
const MADV_COLLAPSE: c_int = 25;

/// There is no driver's view, as in every segment that is not a twin.
const GONE: usize = 0;
const UNREGISTERED: usize = 1;
const REGISTERED: usize = 2;
/// One thread is changing the state, and owns the driver's view meanwhile.
const BUSY: usize = 3;

pub(super) static LEASES: Gate = Gate::new();

/// Holds a fork back while DMA may use a twin's second address.
pub(crate) struct TwinLease(());

impl Drop for TwinLease {
    #[inline]
    fn drop(&mut self) {
        LEASES.leave();
    }
}

/// A segment's extra views. The driver's counts against the pinned limit until it is gone.
pub(super) struct Views {
    state: AtomicUsize,
    /// Only ever an integer to Rust.
    drivers: AtomicUsize,
    /// 0 once it has been used.
    private: AtomicUsize,
    /// A forked child gets a copy, because the private view could not be moved, or because the
    /// program's view has been registered too and must keep the pages that DMA uses.
    stays_shared: AtomicBool,
}

/// Whether a twin of `len` bytes could be made, and gives its file.
pub(crate) fn check(len: usize) -> Result<OwnedFd, Refusal> {
    // Passing this limit would raise SIGXFSZ.
    if len > os::limit_on(libc::RLIMIT_FSIZE as _) {
        return Err(Refusal::System {
            call: "ftruncate",
            errno: libc::EFBIG,
        });
    }
    // SAFETY: a new descriptor has no other owner.
    unsafe {
        let file = match libc::memfd_create(c"cuheap".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => return Err(Refusal::system("memfd_create")),
            descriptor => OwnedFd::from_raw_fd(descriptor),
        };
        match libc::ftruncate(file.as_raw_fd(), len as libc::off_t) {
            0 => Ok(file),
            _ => Err(Refusal::system("ftruncate")),
        }
    }
}

/// Gives the program's view, the driver's and the private one. It makes no driver call.
pub(super) fn obtain(len: usize) -> Result<[usize; 3], Refusal> {
    if let Some(refusal) = driver::absence() {
        return Err(refusal);
    }
    pinned::within_limit(len, || {
        let file = check(len)?;
        let view = |access, flags| Mapping::new(len, access, flags, file.as_raw_fd());
        let shared = || view(os::READ_WRITE, libc::MAP_SHARED);
        let (programs, drivers) = (shared()?, shared()?);
        // Were it writable, `mlockall` would give it pages of its own, with the bytes of that moment.
        let private = view(libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_NORESERVE)?;
        drivers.advise(libc::MADV_DONTFORK);
        // SAFETY: the view is fresh.
        unsafe { touch::in_parallel(programs.range(), make_huge) };
        Ok([programs, drivers, private].map(Mapping::keep))
    })
}

/// Shared memory gets huge pages only by being collapsed, and only where it has a page already.
unsafe fn make_huge(range: Range<usize>) {
    // SAFETY: the range is fresh, and collapsing it changes no byte.
    unsafe {
        for chunk in range.clone().step_by(CHUNK) {
            (chunk as *mut u8).write_volatile(0);
        }
        if libc::madvise(range.start as *mut c_void, range.len(), MADV_COLLAPSE) != 0 {
            touch::every_page(range);
        }
    }
}

/// A lease on a twin segment, which is registered by then unless the driver refused.
#[inline]
pub(super) fn lease(segment: &Segment) -> Option<TwinLease> {
    let lease = LEASES.enter().then(|| TwinLease(()))?;
    if segment.views.state.load(Acquire) != REGISTERED {
        register(segment);
    }
    Some(lease)
}

#[cold]
fn register(segment: &Segment) {
    if driver::may_call().is_err() {
        return;
    }
    let views = &segment.views;
    let state = views.claim();
    if state != UNREGISTERED {
        return views.unclaim(state);
    }
    let len = segment.len();
    let registered = Session::open().and_then(|session| {
        // SAFETY: the view is unregistered before it is unmapped.
        let on_device = unsafe { session.register(views.drivers.load(Relaxed), len, true)? };
        segment.region.set_device(on_device, session.ordinal);
        Ok(())
    });
    match registered {
        Ok(()) => views.unclaim(REGISTERED),
        Err(refusal) => {
            refusal.fall_back(Kind::Pinned);
            let _list = SEGMENTS.lock();
            segment.demote();
            views.unmap_drivers(len);
        }
    }
}

/// Unpins the twins that a fork has made plain.
pub(crate) fn unregister_forked() {
    loop {
        let claimed = SEGMENTS.lock().in_use.iter().find(|segment| {
            let state = &segment.views.state;
            segment.is_demoted()
                && (state.compare_exchange(REGISTERED, BUSY, Acquire, Relaxed)).is_ok()
        });
        if claimed.is_none_or(|segment| segment.views.close(REGISTERED, segment.len()).is_err()) {
            return;
        }
    }
}

impl Views {
    pub fn open(&self, drivers: usize, private: usize) {
        self.drivers.store(drivers, Relaxed);
        self.private.store(private, Relaxed);
        self.stays_shared.store(false, Relaxed);
        self.state.store(UNREGISTERED, Release);
    }

    /// Whether this is a twin that no fork has made private.
    pub fn is_shared(&self) -> bool {
        self.private.load(Relaxed) != 0
    }

    /// With the list of segments locked.
    pub fn keep_shared(&self) {
        self.stays_shared.store(true, Relaxed);
    }

    pub fn must_stay_shared(&self) -> bool {
        self.is_shared() && self.stays_shared.load(Relaxed)
    }

    /// Waits for whoever is changing the state, and gives it. Unless it is `GONE`, the caller owns
    /// the driver's view until it stores another.
    fn claim(&self) -> usize {
        let take = |state| matches!(state, UNREGISTERED | REGISTERED).then_some(BUSY);
        let mut round = 0u32;
        loop {
            match self.state.fetch_update(Acquire, Acquire, take) {
                Err(BUSY) => pause(round),
                Ok(state) | Err(state) => return state,
            }
            round = round.saturating_add(1);
        }
    }

    fn unclaim(&self, state: usize) {
        if state != GONE {
            self.state.store(state, Release);
        }
    }

    /// Ends the driver's view of a segment that holds no block.
    pub fn close_drivers(&self, len: usize) -> Result<(), Refusal> {
        match self.claim() {
            GONE => Ok(()),
            state => self.close(state, len),
        }
    }

    fn close(&self, claimed: usize, len: usize) -> Result<(), Refusal> {
        if claimed == REGISTERED {
            // SAFETY: the segment is empty, or a fork has waited for its last lease.
            unsafe { pinned::unregister(self.drivers.load(Relaxed)) }
                .inspect_err(|_| self.unclaim(claimed))?;
        }
        let _list = SEGMENTS.lock();
        self.unmap_drivers(len);
        Ok(())
    }

    /// With the list of segments locked, so that a fork sees all of this or none.
    fn unmap_drivers(&self, len: usize) {
        // SAFETY: the caller owns the view, which is not registered.
        drop(unsafe { Mapping::adopt(self.drivers.load(Relaxed), len) });
        self.forget_drivers(len);
    }

    /// Notes that the driver's view is not mapped, as in a forked child.
    pub fn forget_drivers(&self, len: usize) {
        if self.state.swap(GONE, Release) != GONE {
            refund(Kind::Pinned, len);
        }
    }

    /// During a fork: drops a driver's view that was never registered.
    pub fn drop_unregistered(&self, len: usize) {
        if (self
            .state
            .compare_exchange(UNREGISTERED, BUSY, Acquire, Relaxed))
        .is_ok()
        {
            self.unmap_drivers(len);
        }
    }

    /// During a fork: puts the private view in place of the program's, and says whether it did.
    pub fn make_private(&self, programs: Range<usize>) -> bool {
        let Some(private) = self.take_private(programs.len()) else {
            return false;
        };
        let moved = match private.open_up() {
            // SAFETY: an untouched private view shows the file's bytes, whoever wrote them last.
            true => unsafe { private.move_to(programs.start) },
            false => Err(private),
        };
        let put_back = |private: Mapping| {
            self.private.store(private.keep(), Relaxed);
            self.keep_shared();
        };
        moved.map_err(put_back).is_ok()
    }

    pub fn take_private(&self, len: usize) -> Option<Mapping> {
        let base = self.private.swap(0, Relaxed);
        // SAFETY: the swap gives the view to one caller.
        (base != 0).then(|| unsafe { Mapping::adopt(base, len) })
    }
}
