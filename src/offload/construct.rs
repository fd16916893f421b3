//! One call that carries out a list of clauses. Data that stays present costs no driver call.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Site;
use super::mapping::Mapping;
use super::table::{Counter, Table};
use crate::copy::Timing;
use crate::gpu::{Call, Fence};
use crate::profile::Cause;
use crate::{Queue, Result};

/// One count for each clause that has something to count. Dropping it releases them.
pub(super) struct HeldCounts {
    pub(super) table: &'static Table,
    pub(super) counter: Counter,
    /// In the order of the clauses.
    pub(super) mappings: SmallVec<[Option<Arc<Mapping>>; 4]>,
    pub(super) unmirrored: Vec<Range<u64>>,
}

impl HeldCounts {
    /// Leaves the counts as they are.
    #[inline]
    pub(super) fn keep(mut self) {
        self.mappings.clear();
        self.unmirrored.clear();
    }
}

impl Drop for HeldCounts {
    #[inline]
    fn drop(&mut self) {
        if !(self.mappings.is_empty() && self.unmirrored.is_empty())
            && let Ok(mut entries) = self.table.lock()
        {
            for mapping in self.mappings.iter().flatten() {
                entries.release(mapping, self.counter, 1);
            }
            for bytes in &self.unmirrored {
                entries.unmirrored.release(bytes, self.counter, 1);
            }
        }
    }
}

/// The call. Its two halves are in `entering` and `leaving`.
pub(super) struct Construct<'a> {
    pub(super) queue: &'a Queue,
    pub(super) site: Site,
    pub(super) table: &'static Table,
    pub(super) timing: Timing,
    /// The latest copy, whether or not the call went on to fail.
    pub(super) copy: Option<Fence>,
}

impl<'a> Construct<'a> {
    /// With `Timing::Queued`, it must be given one clause only.
    #[inline]
    #[track_caller]
    pub(super) fn new(queue: &'a Queue, timing: Timing) -> Self {
        let (site, table) = (Location::caller(), Table::of(queue));
        Self {
            queue,
            site,
            table,
            timing,
            copy: None,
        }
    }

    pub(super) fn call(&self) -> Result<Call<'a>> {
        Ok(self.queue.call()?.on_behalf_of(self.site, Cause::Mapping))
    }
}
