//! Clauses with their types erased.

use smallvec::SmallVec;

use super::section::HostRange;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum IfAbsent {
    Map,
    Refuse,
    Skip,
}

/// What one clause asks for.
#[derive(Clone, Copy, Debug)]
pub struct ErasedClause {
    pub(super) host: HostRange,
    pub(super) align: usize,
    pub(super) is_writable: bool,
    /// Whether the slice was taken from a `Unified` buffer, which has device memory of its own.
    pub(super) is_unified: bool,
    pub(super) if_absent: IfAbsent,
    pub(super) uploads: bool,
    /// Only if `is_writable`.
    pub(super) downloads: bool,
    pub(super) discards: bool,
    pub(super) zeroes: bool,
    pub(super) separates: bool,
    pub(super) always: bool,
    pub(super) finalizes: bool,
}

pub type ErasedClauses = SmallVec<[ErasedClause; 4]>;

impl ErasedClause {
    /// Whether it asks for a mirror that differs from the host's data, which managed memory cannot
    /// be for itself.
    pub(super) fn needs_own_mirror(&self) -> bool {
        self.separates || (self.zeroes && !self.uploads)
    }
}
