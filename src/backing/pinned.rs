//! Pinning our own huge pages. That is several times faster than `cuMemHostAlloc`, and the memory
//! outlives its context.

use std::ops::Range;
use std::sync::OnceLock;

use super::os::OsMapping;
use super::{limit, release, touch};
use crate::base::Kind;
use crate::driver::{self, Refusal, Session};

const NOT_REGISTERED: u32 = 713;

/// Why the driver will never register a segment.
static UNSUPPORTED: OnceLock<Refusal> = OnceLock::new();

/// Refuses if segments are known to be beyond registering, before any work is spent on one.
pub(super) fn check_support() -> Result<(), Refusal> {
    driver::absence()
        .or(UNSUPPORTED.get().copied())
        .map_or(Ok(()), Err)
}

/// Registers one of a segment's views, and gives what kernels use for its start. All segments are
/// alike to the driver, so a refusal that is final for one is final for all.
///
/// # Safety
/// The view stays mapped to the same pages until it is unregistered.
pub(super) unsafe fn register(session: &Session, view: Range<usize>) -> Result<u64, Refusal> {
    check_support()?;
    // SAFETY: the caller keeps the pages mapped while they are registered.
    unsafe { session.register(view.start, view.len(), true) }.inspect_err(|&refusal| {
        if refusal.is_final() {
            let _ = UNSUPPORTED.set(refusal);
        }
    })
}

/// Runs `pin` with `len` bytes counted against the pinned limit. They stay counted if it succeeds.
pub(super) fn within_limit<T>(
    len: usize,
    pin: impl FnOnce() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    limit::within(limit::pinned(), Kind::Pinned, len, pin)
}

/// Memory that is registered at its own address. Gives the base, and what kernels use for it.
pub(super) fn obtain_visible(session: &Session, len: usize) -> Result<(usize, u64), Refusal> {
    within_limit(len, || {
        let mapping = OsMapping::dense(len)?;
        driver::numa::prefer_home(mapping.range());
        // A fork makes private pages copy-on-write, and the parent's next write then moves it off
        // the page that the GPU holds. So the fork passes these by, and the child is given a copy.
        mapping.advise(libc::MADV_DONTFORK);
        // SAFETY: the mapping is fresh, and a segment is unregistered before it is unmapped.
        let on_device = unsafe {
            touch::in_parallel(mapping.range(), |part| touch::every_page(part));
            register(session, mapping.range())?
        };
        Ok((mapping.keep(), on_device))
    })
}

/// Ends the registration of `len` bytes at `base`. Until this succeeds the pages must stay mapped,
/// or the driver would take the next memory at that address for them.
///
/// # Safety
/// No queued work uses the registration.
pub(super) unsafe fn unregister(base: usize, len: usize) -> Result<(), Refusal> {
    let session = Session::open()?;
    // SAFETY: the caller has seen to it that no work uses the range.
    match release::blocking(len, || unsafe { session.unregister(base) }) {
        // Somebody reset the context, which took the registration with it.
        Err(Refusal::Driver(failure)) if failure.code == NOT_REGISTERED => Ok(()),
        outcome => outcome,
    }
}
