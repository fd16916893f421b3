//! Results that never reached the host, because their data was freed or moved with no `exit`.
//!
//! Data that `realloc` moved or shrank lives on with old values, and the heap tells which block it
//! once was. Freed data cannot miss its results, but a copy that took its place can.

use std::sync::{Mutex, TryLockError};

use super::mapping::Mapping;
use super::{Site, fault, table};
use crate::Result;
use crate::base::lock;
use crate::gpu::ByteRange;
use crate::heap::{self, Ticket};

/// For all GPUs, oldest first. The heap does not tell a freed block from a moved one until the
/// moved one is named, so none can be forgotten before that.
static LOSSES: Mutex<Vec<Loss>> = Mutex::new(Vec::new());

/// What is left of a mapping.
#[derive(Clone, Copy)]
pub(super) struct Loss {
    block: Ticket,
    pub(super) len: usize,
    pub(super) site: Site,
    /// Whether [`check_replaced`] has told of it.
    is_reported: bool,
}

/// Remembers a stale mapping that is leaving its table, if it takes results with it.
pub(super) fn note(stale: &Mapping) {
    if let Some(watch) = stale.watch.get().filter(|_| stale.has_results()) {
        lock(&LOSSES).push(Loss {
            block: watch.ticket,
            len: stale.host.len,
            site: stale.site,
            is_reported: false,
        });
    }
}

/// Whether some thread is using the list. It may be this one, which has run short of memory in
/// [`note`].
pub(super) fn are_locked() -> bool {
    matches!(LOSSES.try_lock(), Err(TryLockError::WouldBlock))
}

/// Fails, once, if `host` is absent because it has moved away from its results. No table may be
/// locked.
pub(super) fn check(site: Site, host: &ByteRange) -> Result<()> {
    let Some(block) = heap::take_moved(host.address as usize) else {
        return Ok(());
    };
    table::sweep_all()?;
    let loss = (lock(&LOSSES).extract_if(.., |loss| loss.block == block)).last();
    loss.map_or(Ok(()), |loss| Err(fault::moved(site, host, &loss)))
}

/// Fails, once for each loss, because `host` is absent though its results are wanted: it has
/// probably replaced the data that had them. No table may be locked.
pub(super) fn check_replaced(site: Site, host: &ByteRange) -> Result<()> {
    table::sweep_all()?;
    let mut losses = lock(&LOSSES);
    let Some(loss) = losses.iter_mut().rfind(|loss| !loss.is_reported) else {
        return Ok(());
    };
    loss.is_reported = true;
    Err(fault::replaced(site, host, loss))
}
