//! Results that never reached the host, because their data was freed or moved with no `exit`.
//!
//! Freed data cannot miss them. Data that `realloc` moved or shrank lives on with old values, and
//! the heap tells which block it once was.

use std::sync::Mutex;

use super::mapping::Mapping;
use super::section::HostRange;
use super::{Site, fault, table};
use crate::Result;
use crate::base::lock;
use crate::gpu::ByteRange;
use crate::heap::{self, Ticket};

/// Most are of freed data, which never asks for them.
const MOST_LOSSES: usize = 1024;

/// A ring for all GPUs, and how many it has had. Nothing allocates under the lock, because a
/// shortage of memory sweeps the tables.
static LOSSES: Mutex<([Option<Loss>; MOST_LOSSES], usize)> = Mutex::new(([None; _], 0));

/// What is left of a mapping.
#[derive(Clone, Copy)]
pub(super) struct Loss {
    block: Ticket,
    pub(super) host: HostRange,
    pub(super) site: Site,
}

/// Remembers a stale mapping that is leaving its table, if it takes results with it.
pub(super) fn note(stale: &Mapping) {
    if let Some(watch) = stale.watch.get().filter(|_| stale.is_ahead_of_host()) {
        let (ring, count) = &mut *lock(&LOSSES);
        ring[*count % MOST_LOSSES] = Some(Loss {
            block: watch.ticket,
            host: stale.host,
            site: stale.site,
        });
        *count += 1;
    }
}

/// Fails, once, if `host` is absent because it has moved away from its results. No table may be
/// locked.
pub(super) fn check(site: Site, host: &ByteRange) -> Result<()> {
    let Some(block) = heap::take_moved(host.address as usize) else {
        return Ok(());
    };
    table::sweep_all()?;
    let loss = (lock(&LOSSES).0.iter().flatten())
        .find(|loss| loss.block == block)
        .copied();
    loss.map_or(Ok(()), |loss| Err(fault::moved(site, host, &loss)))
}
