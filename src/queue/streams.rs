//! Making a queue, and waiting for one.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use crate::copy::Queue;
use crate::error::Named;
use crate::gpu::Gpu;
use crate::{Result, driver};

impl Queue {
    /// A queue on a new stream of GPU `ordinal`. The cudarc slices that it makes belong to the
    /// default stream, which orders them with whatever other cudarc objects the program has.
    ///
    /// # Errors
    /// [`NoDriver`](crate::ErrorKind::NoDriver) or [`NoDevice`](crate::ErrorKind::NoDevice).
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::on_new_stream(Gpu::open(ordinal)?)
    }

    /// A queue on a `CUstream` or `cudaStream_t` of another library's, which it never destroys. Null is
    /// the default stream of the current context.
    ///
    /// # Errors
    /// The driver's, if it cannot tell the stream's context.
    ///
    /// # Safety
    /// The stream outlives the queue, and every box and slice that is made on it. Its context is a GPU's
    /// primary one, or is never destroyed.
    pub unsafe fn from_raw(stream: *mut c_void) -> Result<Self> {
        // SAFETY: only the queue, and what is made on it, keep the result.
        unsafe { Gpu::borrow_stream(stream.cast()) }.map(Self::new)
    }

    /// Another queue, on a new stream of the same context, whose work can overlap this one's.
    ///
    /// If this is the first created stream of the program's own cudarc context, cudarc waits for that
    /// context's earlier work, which has no events. Siblings of an opened queue never wait.
    ///
    /// # Errors
    /// The driver's, if it makes no stream.
    pub fn sibling(&self) -> Result<Self> {
        Self::on_new_stream(self.context())
    }

    fn on_new_stream(context: &Arc<CudaContext>) -> Result<Self> {
        let _bound = Gpu::of(context).bind()?;
        Ok(Self::new(context.new_stream().named("cuStreamCreate")?))
    }

    /// The cudarc stream. Work put on it comes after everything queued here so far.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.home().cudarc()
    }

    /// The cudarc context, for loading modules.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream().context()
    }

    /// The GPU that it runs on.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    /// Waits for all the work queued so far.
    ///
    /// # Errors
    /// That of the work, if any failed. A file's error that a [`Transfer`](crate::Transfer) has returned
    /// is not repeated.
    pub fn synchronize(&self) -> Result<()> {
        let call = self.call()?;
        call.stream().synchronize().and(self.off_stream().wait())
    }

    /// Whether all the work queued so far has ended.
    ///
    /// # Errors
    /// That of the work, if any failed.
    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.call()?.stream().is_idle()? & self.off_stream().is_idle()?)
    }
}

/// A queue on a stream that the program already has: default, per-thread or created.
impl From<Arc<CudaStream>> for Queue {
    fn from(stream: Arc<CudaStream>) -> Self {
        // The stream shows that there is a driver. This arms the hooks for exit and fork.
        let _ = driver::start();
        Self::new(stream)
    }
}

impl From<&Arc<CudaStream>> for Queue {
    fn from(stream: &Arc<CudaStream>) -> Self {
        stream.clone().into()
    }
}
