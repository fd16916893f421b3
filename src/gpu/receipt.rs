//! Tells when code that borrowed device memory through cudarc's traits has queued its work.
//!
//! A box's memory stays put, so its loans need not know. Memory that may be evicted must stay until
//! the guard has been dropped, and all that the drop does is record an event. The driver refuses to
//! time an event that was never recorded, so a new event for each guard shows that moment.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaEvent, CudaStream, SyncOnDrop, result};

use super::context::Gpu;
use super::fence::{Fence, ForeignEvent};
use super::loan::Lender;
use super::per_gpu::PerGpu;
use crate::Result;
use crate::base::lock;
use crate::error::Named;

/// The event of one guard.
pub(crate) struct Receipt {
    gpu: &'static Gpu,
    lender: &'static Lender,
    event: ManuallyDrop<CudaEvent>,
    stream: &'static CudaStream,
}

impl Receipt {
    /// For work that is about to be queued on `stream`, a stream of `gpu`, which must be current.
    pub(crate) fn new(gpu: &'static Gpu, stream: &CudaStream) -> Result<Arc<Self>> {
        // A guard's drop still reads its stream after the record, by when the receipt may be gone.
        // So these last for ever, one for each handle.
        static WRAPPERS: PerGpu<Mutex<BTreeMap<usize, &CudaStream>>> = PerGpu::new();

        let (lender, handle) = (Lender::of(gpu)?, stream.cu_stream());
        lender.check()?;
        let wrap = || {
            // SAFETY: only guards use this wrapper, each within a borrow of a stream of that handle.
            let wrapper = unsafe { lender.context.wrap_borrowed_stream(handle) };
            &**Box::leak(Box::new(wrapper))
        };
        let wrappers = WRAPPERS.get_or_init(gpu, Mutex::default);
        let stream = *lock(wrappers).entry(handle as usize).or_insert_with(wrap);
        let keeps_time = Some(sys::CUevent_flags::CU_EVENT_DEFAULT);
        destroy_spent(gpu);
        let event = ManuallyDrop::new(
            lender
                .context
                .new_event(keeps_time)
                .named("cuEventCreate")?,
        );
        Ok(Arc::new(Self {
            gpu,
            lender,
            event,
            stream,
        }))
    }

    /// The guard. There is one for each receipt.
    pub(crate) fn guard(&self) -> SyncOnDrop<'_> {
        SyncOnDrop::Record(Some((&self.event, self.stream)))
    }

    /// Whether the guard has been dropped.
    pub(crate) fn is_returned(&self) -> Result<bool> {
        let _bound = self.gpu.bind()?;
        self.lender.check()?;
        // SAFETY: the event is alive.
        match unsafe { result::event::elapsed(self.handle(), self.handle()) } {
            Err(error) if error.0 == CUresult::CUDA_ERROR_INVALID_HANDLE => Ok(false),
            Err(error) if error.0 == CUresult::CUDA_ERROR_NOT_READY => Ok(true),
            time => time.named("cuEventElapsedTime").map(|_| true),
        }
    }

    /// A fence behind the borrower's work, once the guard has been dropped.
    pub(crate) fn into_fence(self: Arc<Self>) -> Fence {
        Fence::of_foreign(self.gpu, self)
    }
}

impl ForeignEvent for Receipt {
    fn handle(&self) -> sys::CUevent {
        self.event.cu_event()
    }

    fn check(&self) -> Result<()> {
        self.lender.check()
    }
}

impl Drop for Receipt {
    /// A fence is dropped without a driver call, and cudarc would park a failure of this one where it
    /// stops every later guard. So the event is destroyed by its handle, with the next receipt.
    fn drop(&mut self) {
        let handle = self.handle() as usize;
        if crate::driver::usable() {
            lock(SPENT.get_or_init(self.gpu, Mutex::default)).push(handle);
        }
    }
}

/// The events of dropped receipts.
static SPENT: PerGpu<Mutex<Vec<usize>>> = PerGpu::new();

/// The context must be current.
fn destroy_spent(gpu: &'static Gpu) {
    let spent = std::mem::take(&mut *lock(SPENT.get_or_init(gpu, Mutex::default)));
    for handle in spent {
        // SAFETY: the receipt that owned the event is gone, and gave it up once.
        let _ = unsafe { result::event::destroy(handle as sys::CUevent) };
    }
}
