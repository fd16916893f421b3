//! A CUDA stream with an identity.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{CudaStream, result, sys};

use super::{Fence, Gpu, PerGpu, lock};
use crate::{Error, ErrorKind, Result};

/// Names one ordered line of work. Unlike a driver handle, it is never used again.
pub(crate) type StreamId = NonZeroU64;

/// A stream. Methods that call the driver need its context to be current.
pub(crate) struct Stream {
    handle: usize,
    gpu: &'static Gpu,
    /// None for the per-thread handle, which names another stream on each thread.
    id: Option<StreamId>,
    /// Keeps the handle valid. None for a stream that this value made and destroys.
    cudarc: Option<Arc<CudaStream>>,
}

/// Every wrapped cudarc stream, so that a bare `&CudaStream` can be traced to an owner.
static WRAPPED: Mutex<Vec<Weak<Stream>>> = Mutex::new(Vec::new());

impl Stream {
    /// The driver's handle for the calling thread's own default stream.
    pub(crate) const PER_THREAD: sys::CUstream = 2 as sys::CUstream;

    fn new(handle: sys::CUstream, gpu: &'static Gpu, cudarc: Option<Arc<CudaStream>>) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(1);
        let id = StreamId::new(IDS.fetch_add(1, Ordering::Relaxed));
        Self {
            handle: handle as usize,
            gpu,
            id: id.filter(|_| handle != Self::PER_THREAD),
            cudarc,
        }
    }

    pub(crate) fn wrap(stream: Arc<CudaStream>) -> Arc<Self> {
        if let Some(known) = Self::find(&stream).filter(|known| {
            (known.cudarc.as_ref()).is_some_and(|wrapped| Arc::ptr_eq(wrapped, &stream))
        }) {
            return known;
        }
        let gpu = Gpu::of(stream.context());
        // Only a precaution, which the next stream tries again.
        let _ = start_callback_thread(gpu);
        let wrapped = Arc::new(Self::new(stream.cu_stream(), gpu, Some(stream)));
        let mut all = lock(&WRAPPED);
        all.retain(|stream| stream.strong_count() > 0);
        all.push(Arc::downgrade(&wrapped));
        wrapped
    }

    /// A live wrapper of `stream`, which can be kept and used on any thread.
    pub(crate) fn find(stream: &CudaStream) -> Option<Arc<Self>> {
        // Collected first: dropping the last handle of a stream calls the driver.
        let all: Vec<_> = lock(&WRAPPED).iter().filter_map(Weak::upgrade).collect();
        all.into_iter().find(|s| s.id.is_some() && s.is(stream))
    }

    /// A new stream that cudarc does not count, so that its event tracking stays as it is.
    pub(crate) fn create(gpu: &'static Gpu) -> Result<Self> {
        let handle = result::stream::create(StreamKind::NonBlocking)?;
        Ok(Self::new(handle, gpu, None))
    }

    /// A stream of `gpu` that is always idle: it only frees memory that nothing uses.
    pub(crate) fn idle(gpu: &'static Gpu) -> Result<&'static Self> {
        static IDLE: PerGpu<Stream> = PerGpu::new();
        IDLE.get_or_try_init(gpu, || Self::create(gpu))
    }

    pub(crate) fn raw(&self) -> sys::CUstream {
        self.handle as sys::CUstream
    }

    pub(crate) fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub(super) fn id(&self) -> Option<StreamId> {
        self.id
    }

    /// The cudarc stream of a value made by [`wrap`](Self::wrap).
    pub(crate) fn cudarc(&self) -> &Arc<CudaStream> {
        self.cudarc.as_ref().expect("only wrapped streams leave")
    }

    /// Whether `other` has the same handle in the same context.
    pub(crate) fn is(&self, other: &CudaStream) -> bool {
        self.raw() == other.cu_stream() && self.gpu.raw() == other.context().cu_ctx()
    }

    pub(crate) fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the handle is alive.
        let status = unsafe { result::stream::is_capturing(self.raw()) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    pub(crate) fn refuse_capture(&self) -> Result<()> {
        if !self.is_capturing()? {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Capturing,
            "the stream is capturing a CUDA graph, and this call waits for or keeps track of its \
             work; make it outside the capture, or capture `Queue::enqueue_copy` instead",
        ))
    }

    /// A fence behind all the work queued so far.
    pub(crate) fn fence(&self) -> Result<Fence> {
        Fence::record(self.gpu, self.raw(), self.id)
    }

    /// Puts later work behind `fence`.
    pub(crate) fn wait_for(&self, fence: &Fence) -> Result<()> {
        if fence.is_on(self) {
            return Ok(());
        }
        fence.hold_back(self.raw())
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle is alive.
        match unsafe { sys::cuStreamQuery(self.raw()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            answer => Ok(answer.result().map(|()| true)?),
        }
    }

    /// Waits for the queued work. Even after an error, none of it is still running.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        unsafe { result::stream::synchronize(self.raw()) }.map_err(|error| {
            // SAFETY: as above.
            let _ = (self.gpu).outlast(|| unsafe { sys::cuStreamQuery(self.raw()) });
            error.into()
        })
    }
}

/// Makes the driver start its callback thread now.
///
/// Driver 580 can otherwise start it while a thread exits with work on its per-thread stream. It
/// then holds a lock that the new thread needs, and every later thread that uses CUDA hangs too.
fn start_callback_thread(gpu: &'static Gpu) -> Result<()> {
    static STARTED: PerGpu<()> = PerGpu::new();
    unsafe extern "C" fn nothing(_: *mut std::ffi::c_void) {}

    let start = || {
        let _bound = gpu.bind()?;
        let stream = Stream::create(gpu)?;
        // SAFETY: the stream is alive, and the callback touches nothing.
        Ok(
            unsafe { sys::cuLaunchHostFunc(stream.raw(), Some(nothing), std::ptr::null_mut()) }
                .result()?,
        )
    };
    STARTED.get_or_try_init(gpu, start).map(drop)
}

impl Drop for Stream {
    fn drop(&mut self) {
        let cudarc = self.cudarc.take();
        // cudarc's drop makes its context current; the guard undoes that.
        match (self.gpu.bind(), cudarc) {
            (Ok(_bound), Some(stream)) => drop(stream),
            // SAFETY: this value made the stream. Queued work still runs to its end.
            (Ok(_bound), None) => drop(unsafe { result::stream::destroy(self.raw()) }),
            (Err(_), stream) => std::mem::forget(stream),
        }
    }
}
