//! Managed segments.

use std::sync::OnceLock;

use super::limit;
use crate::base::Kind;
use crate::config::{Key, settings};
use crate::driver::{self, Refusal, Session};
use crate::registry::CHUNK;

/// The cap on managed bytes, or why there can be none at all. It allocates no managed memory.
pub(crate) fn limit() -> Result<usize, Refusal> {
    static FREE_AT_FIRST: OnceLock<usize> = OnceLock::new();
    driver::check_managed_access()?;
    match (settings().managed_limit(), FREE_AT_FIRST.get()) {
        (Some(0), _) => Err(Refusal::Limit {
            kind: Kind::Managed,
            wanted: 0,
            held: 0,
            limit: 0,
        }),
        (Some(limit), _) | (None, Some(&limit)) => Ok(limit),
        (None, None) => {
            let free = Session::open()?.free_device_memory()?;
            Ok(*FREE_AT_FIRST.get_or_init(|| free))
        }
    }
}

/// Gives the driver's allocation, in which `len` bytes lie at the first chunk boundary, and its GPU.
pub(super) fn obtain(len: usize) -> Result<(usize, usize), Refusal> {
    settings().fix(Key::ManagedLimit);
    limit::within(limit()?, Kind::Managed, len, || {
        let session = Session::open()?;
        // The driver promises no alignment. The padding is never touched, so it holds no memory.
        Ok((
            session.allocate_managed(len.saturating_add(CHUNK))?,
            session.ordinal,
        ))
    })
}
