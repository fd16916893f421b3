//! Pinning our own huge pages. That is several times faster than `cuMemHostAlloc`, and the memory
//! outlives its context.

use super::os::OsMapping;
use super::{limit, release, touch};
use crate::base::Kind;
use crate::driver::{Refusal, Session};

const NOT_REGISTERED: u32 = 713;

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
        let mapping = OsMapping::anonymous(len)?;
        // A fork makes private pages copy-on-write, and the parent's next write then moves it off
        // the page that the GPU holds. So the fork passes these by, and the child is given a copy.
        mapping.advise(libc::MADV_DONTFORK);
        // SAFETY: the mapping is fresh, and a segment is unregistered before it is unmapped.
        let on_device = unsafe {
            touch::in_parallel(mapping.range(), |part| touch::every_page(part));
            session.register(mapping.range().start, len, true)?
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
