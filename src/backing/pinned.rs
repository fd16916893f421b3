//! Pinned segments: our own huge pages, registered at their own address. That is several times
//! faster than `cuMemHostAlloc`, and the memory outlives its context and is private after a fork.

use super::os::Mapping;
use super::{charge, refund, touch};
use crate::config::{Key, settings};
use crate::counters::Kind;
use crate::driver::{Refusal, Session};

const NOT_REGISTERED: u32 = 713;

/// Runs `pin` with `len` bytes counted against the pinned limit. They stay counted if it succeeds.
pub(super) fn within_limit<T>(
    len: usize,
    pin: impl FnOnce() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let limit = settings().fix(Key::PinnedLimit).pinned_limit();
    charge(Kind::Pinned, len, limit)?;
    pin().inspect_err(|_| refund(Kind::Pinned, len))
}

/// Gives the base, and what kernels use for it.
pub(super) fn obtain(session: &Session, len: usize) -> Result<(usize, u64), Refusal> {
    within_limit(len, || {
        let mapping = Mapping::anonymous(len)?;
        // SAFETY: the mapping is fresh, and a segment is unregistered before it is unmapped.
        let on_device = unsafe {
            touch::in_parallel(mapping.range(), touch::every_page);
            session.register(mapping.range().start, len, true)?
        };
        Ok((mapping.keep(), on_device))
    })
}

/// Ends the registration at `base`. Until this succeeds the pages must stay mapped, or the driver
/// would take the next memory at that address for them.
///
/// # Safety
/// No queued work uses the registration.
pub(super) unsafe fn unregister(base: usize) -> Result<(), Refusal> {
    // SAFETY: as the caller promises.
    match unsafe { Session::open()?.unregister(base) } {
        // Somebody reset the context, which took the registration with it.
        Err(Refusal::Driver {
            code: NOT_REGISTERED,
            ..
        }) => Ok(()),
        outcome => outcome,
    }
}
