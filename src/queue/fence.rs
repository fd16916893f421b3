//! Points in a queue's work, which the host and other queues can wait for.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;

use cudarc::driver::CudaEvent;

use super::handle::{Aliased, Transfer};
use crate::Result;
use crate::copy::Queue;
use crate::gpu::Fence;

impl Queue {
    /// A fence that passes once all the work queued so far has ended.
    ///
    /// ```
    /// # cuheap_test::init!();
    /// # pollster::block_on(async {
    /// # let queue = cuheap::Queue::open(0)?;
    /// # let other = queue.sibling()?;
    /// let fence = queue.fence()?;
    /// other.wait_for(&fence)?; // the GPU waits
    /// fence.await?; // this task waits
    /// # Ok::<(), cuheap::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Those of [`Queue`].
    pub fn fence(&self) -> Result<Fence> {
        let fence = self.call()?.stream().fence()?;
        // A failure that is over already is not this fence's to report.
        Ok(fence.and(self.off_stream().running()))
    }

    /// Puts this queue's later work behind a [`Fence`], or behind all that another queue has queued so
    /// far. The host does not wait.
    ///
    /// # Errors
    /// Those of [`Queue`], for either queue.
    pub fn wait_for(&self, earlier: &(impl ?Sized + Fenced)) -> Result<()> {
        let fence = earlier.to_fence()?;
        self.call()?.stream().wait_for(fence.on_gpu())?;
        self.off_stream().follow(&fence);
        Ok(())
    }

    /// Whether the next asynchronous copy or batch would return without waiting for this queue's earlier
    /// ones. A queue has room for 32 MiB of small staged copies, 16 large ones, or some hundreds in all.
    #[must_use]
    pub fn has_room(&self) -> bool {
        self.oldest_in_the_way().is_none()
    }

    /// Waits, without blocking its thread, until the queue [has room](Self::has_room).
    pub async fn room(&self) {
        while let Some(oldest) = self.oldest_in_the_way() {
            // A failure is for that copy's own handle to report.
            let _ = oldest.await;
        }
    }
}

/// Work that [`Queue::wait_for`] can wait for: a [`Fence`], or a [`Queue`] as far as it has got.
pub trait Fenced {
    #[doc(hidden)]
    fn to_fence(&self) -> Result<Fence>;
}

impl Fenced for Fence {
    fn to_fence(&self) -> Result<Fence> {
        Ok(self.clone())
    }
}

impl Fenced for Queue {
    fn to_fence(&self) -> Result<Fence> {
        self.fence()
    }
}

impl<P: Deref<Target: Fenced>> Fenced for P {
    fn to_fence(&self) -> Result<Fence> {
        (**self).to_fence()
    }
}

impl Fence {
    /// Whether the work has ended, well or not, so that [`wait`](Self::wait) would not block.
    #[must_use]
    pub fn is_done(&self) -> bool {
        self.poll() != Ok(false)
    }
}

/// A fence for the event's latest record. An event that was never recorded has passed.
impl From<CudaEvent> for Fence {
    fn from(event: CudaEvent) -> Self {
        Self::of_cudarc(event)
    }
}

/// A new event that is complete once the fence's work on the GPU has ended.
impl TryFrom<&Fence> for CudaEvent {
    type Error = crate::Error;

    fn try_from(fence: &Fence) -> Result<Self> {
        fence.to_cudarc()
    }
}

impl TryFrom<Fence> for CudaEvent {
    type Error = crate::Error;

    fn try_from(fence: Fence) -> Result<Self> {
        fence.to_cudarc()
    }
}

/// It can be awaited on any executor.
impl IntoFuture for Fence {
    type Output = Result<()>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<()>> + Send + Sync>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { Ok(Transfer::borrowing(Aliased::new(()), Some(self)).await?) })
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fence").finish_non_exhaustive()
    }
}
