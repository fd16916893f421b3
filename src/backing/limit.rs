//! Counts bytes against the limit of their kind.

use crate::base::Kind;
use crate::config::{Key, settings};
use crate::driver::Refusal;

pub(super) fn pinned() -> usize {
    settings().fix(Key::PinnedLimit).pinned_limit()
}

/// Runs `obtain` with `wanted` bytes counted against `limit`. They stay counted if it succeeds.
pub(super) fn within<T>(
    limit: usize,
    kind: Kind,
    wanted: usize,
    obtain: impl FnOnce() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let charged = kind.counters().reserved.add_within(wanted, limit);
    let sum = charged.map_err(|held| Refusal::Limit {
        kind,
        wanted,
        held,
        limit,
    })?;
    let made = obtain().inspect_err(|_| refund(kind, wanted))?;
    kind.counters().reserved.reached(sum);
    Ok(made)
}

pub(super) fn refund(kind: Kind, len: usize) {
    kind.counters().reserved.sub(len);
}
