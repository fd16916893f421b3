//! Moving managed pages ahead of need.

use crate::transfer::call::Call;
use crate::transfer::end::Source;
use crate::transfer::observe;
use crate::transfer::queue::Queue;
use crate::{Kind, Result, driver, kind_of};

impl Queue {
    /// Queues a move of managed memory to this queue's GPU. Other memory is left alone, so a
    /// program can call it under any policy.
    #[track_caller]
    pub fn prefetch<S: ?Sized + Source>(&self, data: &S) -> Result<()> {
        self.prefetch_to(data, Some(self.ordinal()))
    }

    /// Queues a move of managed memory to the host. Other memory is left alone.
    #[track_caller]
    pub fn prefetch_to_host<S: ?Sized + Source>(&self, data: &S) -> Result<()> {
        self.prefetch_to(data, None)
    }

    #[track_caller]
    fn prefetch_to<S: ?Sized + Source>(&self, data: &S, gpu: Option<usize>) -> Result<()> {
        let call = Call::begin(self)?;
        let end = data.as_end(self.stream());
        if end.size == 0 || kind_of(end.address as *const u8) != Kind::Managed {
            return Ok(());
        }
        let watch = observe::start(&call);
        driver::prefetch(end.address as usize, end.size, gpu, call.stream().raw())?;
        observe::note_prefetch(&call, watch, end.size);
        Ok(())
    }
}
