//! The bare copy that a CUDA graph can capture.

use super::{require_same_length, whole};
use crate::base::Route;
use crate::order::{Bound, Gpu};
use crate::transfer::dma;
use crate::transfer::end::{Destination, Source};
use crate::transfer::path::Timing;
use crate::transfer::plan::Plan;
use crate::transfer::queue::Queue;
use crate::{Error, ErrorKind, Result};

impl Queue {
    /// Puts one DMA between pinned and device memory on the stream, and does nothing else: it does
    /// not wait for earlier work on either end, and neither end remembers it. A graph can capture it.
    ///
    /// # Safety
    /// Whenever the copy runs, which for a graph is at every launch, both ends must be alive, and
    /// nothing else may write the source or touch the destination.
    pub unsafe fn enqueue_copy<S, D>(&self, src: &S, dst: &mut D) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        require_same_length(src.element_count(), dst.element_count())?;
        let gpu = self.line().gpu();
        let _bound = gpu.bind()?;
        // cudarc gives an address only with waits on some stream, and a capture would refuse them.
        let aside = Gpu::open(gpu.ordinal())?;
        let (src, dst) = {
            let _cudarc_binds_its_own = Bound::keep_current()?;
            (src.as_end(aside), dst.as_end_mut(aside))
        };
        let plan = Plan::new(gpu, (&src, &dst), whole(&src, &dst), Timing::Queued)?;
        let path = plan.path();
        let is_bare = matches!(path.route(), Route::Direct | Route::DeviceToDevice);
        // A twin mapping stops being one at a fork, which a graph would not know.
        if !plan.legs.is_empty() && (!is_bare || !plan.leases.is_empty()) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "a bare copy needs pinned or device memory at both ends, but {}; \
                     use a `Pinned` box",
                    path.reason()
                ),
            ));
        }
        for leg in &plan.legs {
            // SAFETY: by the caller's promise.
            unsafe { dma::by_copy_engine(self.line(), &leg.shape) }?;
        }
        Ok(())
    }
}
