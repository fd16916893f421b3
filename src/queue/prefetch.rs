//! Moving managed pages and `Unified` buffers ahead of need.

use crate::copy::{Queue, Source, unified_among};
use crate::{Kind, Result, kind_of};

impl Queue {
    /// Queues a move of managed memory or a `Unified` buffer to this queue's GPU. Other memory is
    /// left alone, so a program can call it under any policy.
    ///
    /// # Errors
    /// The driver's, if it refuses the move.
    #[track_caller]
    pub fn prefetch<S: ?Sized + Source>(&self, data: &S) -> Result<()> {
        self.prefetch_to(data, Some(self.ordinal()))
    }

    /// Queues a move of managed memory or a `Unified` buffer to the host. Other memory is left alone.
    ///
    /// # Errors
    /// The driver's, if it refuses the move.
    #[track_caller]
    pub fn prefetch_to_host<S: ?Sized + Source>(&self, data: &S) -> Result<()> {
        self.prefetch_to(data, None)
    }

    #[track_caller]
    fn prefetch_to<S: ?Sized + Source>(&self, data: &S, gpu: Option<usize>) -> Result<()> {
        let (call, range) = (self.call()?, data.byte_range(self.inspector()?));
        if let Some(unified) = unified_among(&[range]) {
            return unified.prefetch(self, &call, range, gpu.is_some());
        }
        if range.size == 0 || kind_of(range.address as *const u8) != Kind::Managed {
            return Ok(());
        }
        call.prefetch(range, gpu)?
    }
}
