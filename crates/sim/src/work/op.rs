//! One operation, which a stream runs once and a graph any number of times.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::Setting;
use crate::context::Context;
use crate::error::Result;
use crate::memory::Region;
use crate::settings;
use crate::state::{self, Driver};

#[derive(Clone)]
pub struct Op {
    action: Arc<dyn Fn() -> Result + Send + Sync>,
    /// The memory that it names, kept alive for it.
    regions: Vec<Arc<Region>>,
    is_kernel: bool,
}

impl Op {
    /// An error from `action` poisons the context.
    pub fn new(
        regions: impl IntoIterator<Item = Arc<Region>>,
        action: impl Fn() -> Result + Send + Sync + 'static,
    ) -> Self {
        Self {
            action: Arc::new(action),
            regions: Vec::from_iter(regions),
            is_kernel: false,
        }
    }

    pub(super) fn into_kernel(self) -> Self {
        Self {
            is_kernel: true,
            ..self
        }
    }

    /// Claims its memory, and returns the job that runs it and gives the claim up.
    pub(super) fn schedule(
        self,
        driver: &mut Driver,
        context: Arc<Context>,
    ) -> impl FnOnce() + Send + use<> {
        for region in &self.regions {
            region.queued.fetch_add(1, SeqCst);
        }
        if self.is_kernel {
            driver.memory.count_kernel(1);
        }
        let delay = settings::random_delay(Setting::JitterMicros);
        move || {
            std::thread::sleep(delay);
            if let Err(error) = context.health().and_then(|()| self.run()) {
                context.poison(error);
            }
            for region in &self.regions {
                region.queued.fetch_sub(1, SeqCst);
            }
            if self.is_kernel {
                state::lock().memory.count_kernel(-1);
            }
        }
    }

    fn run(&self) -> Result {
        self.regions
            .iter()
            .try_for_each(|region| region.check_mapped())?;
        (self.action)()
    }
}
