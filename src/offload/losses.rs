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

/// The heap does not tell a freed block from a moved one until the moved one is named, and freed data
/// never asks for its loss. So the older half is forgotten at this many, which take 8 MiB.
const MOST_LOSSES: usize = 1 << 18;

static LOSSES: Mutex<Losses> = Mutex::new(Losses {
    kept: Vec::new(),
    forgotten: 0,
});

/// Those of all GPUs.
struct Losses {
    /// Oldest first.
    kept: Vec<Loss>,
    /// How many were forgotten before [`check_replaced`] had told of them. It still does.
    forgotten: usize,
}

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
        let Losses { kept, forgotten } = &mut *lock(&LOSSES);
        if kept.len() == MOST_LOSSES {
            let older = kept.drain(..MOST_LOSSES / 2);
            *forgotten += older.filter(|loss| !loss.is_reported).count();
        }
        kept.push(Loss {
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
    let loss = (lock(&LOSSES)
        .kept
        .extract_if(.., |loss| loss.block == block))
    .last();
    loss.map_or(Ok(()), |loss| Err(fault::moved(site, host, &loss)))
}

/// Fails, once for each loss, because `host` is absent though its results are wanted: it has
/// probably replaced the data that had them. No table may be locked.
pub(super) fn check_replaced(site: Site, host: &ByteRange) -> Result<()> {
    table::sweep_all()?;
    let Losses { kept, forgotten } = &mut *lock(&LOSSES);
    match kept.iter_mut().rfind(|loss| !loss.is_reported) {
        Some(loss) => {
            loss.is_reported = true;
            Err(fault::replaced(site, host, Some(loss)))
        }
        None if *forgotten > 0 => {
            *forgotten -= 1;
            Err(fault::replaced(site, host, None))
        }
        None => Ok(()),
    }
}
