//! A CUDA stream with an identity.

use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaStream, result};

use super::context::Gpu;
use super::fence::{Fence, Timeline, record_event, wait_for_event};
use super::per_gpu::PerGpu;
use crate::base::lock;
use crate::error::Named;
use crate::{Error, ErrorKind, Result};

/// A stream. Methods that call the driver need its context to be current.
pub(crate) struct Stream {
    handle: usize,
    gpu: &'static Gpu,
    /// None for the per-thread handle, which names another stream on each thread.
    timeline: Option<Arc<Timeline>>,
    /// Keeps the handle valid. None for a stream that this value made and destroys.
    cudarc: Option<Arc<CudaStream>>,
    /// The stream whose work it does, if that work must leave the same traces in cudarc's slices.
    stands_in_for: Weak<Self>,
}

impl Stream {
    /// The context's default stream. Its work comes after the earlier work, and before the later
    /// work, of every thread's per-thread stream. Created streams are not ordered with it.
    pub(super) const DEFAULT: sys::CUstream = ptr::null_mut();
    /// The driver's handle for the calling thread's own stream.
    pub(crate) const PER_THREAD: sys::CUstream = 2 as sys::CUstream;

    fn new(handle: sys::CUstream, gpu: &'static Gpu, cudarc: Option<Arc<CudaStream>>) -> Self {
        Self {
            handle: handle as usize,
            gpu,
            timeline: (handle != Self::PER_THREAD).then(Arc::default),
            cudarc,
            stands_in_for: Weak::new(),
        }
    }

    /// The one wrapper of `stream`, so that queues made from it know each other's work.
    pub(crate) fn wrap(stream: Arc<CudaStream>) -> Arc<Self> {
        static WRAPPED: Mutex<Vec<(usize, Weak<Stream>)>> = Mutex::new(Vec::new());

        let gpu = Gpu::of(stream.context());
        // Only a precaution, which the next stream tries again.
        let _ = start_callback_thread(gpu);
        let (key, mut all) = (Arc::as_ptr(&stream).addr(), lock(&WRAPPED));
        all.retain(|(_, wrapper)| wrapper.strong_count() > 0);
        let known = all.iter().find(|(other, _)| *other == key);
        (known.and_then(|(_, wrapper)| wrapper.upgrade())).unwrap_or_else(|| {
            let wrapper = Arc::new(Self::new(stream.cu_stream(), gpu, Some(stream)));
            all.push((key, Arc::downgrade(&wrapper)));
            wrapper
        })
    }

    /// A new stream that cudarc does not count, so that its event tracking stays as it is.
    pub(crate) fn create(gpu: &'static Gpu) -> Result<Self> {
        let handle = result::stream::create(StreamKind::NonBlocking).named("cuStreamCreate")?;
        Ok(Self::new(handle, gpu, None))
    }

    /// As [`create`](Self::create), for kernels of `home` that go ahead of other streams' waiting ones.
    pub(crate) fn create_urgent(home: &Arc<Self>) -> Result<Self> {
        let (mut handle, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: `handle` is valid for writing. The driver takes the highest priority that it has.
        unsafe { sys::cuStreamCreateWithPriority(&mut handle, flags as u32, i32::MIN) }
            .named("cuStreamCreateWithPriority")?;
        let mut urgent = Self::new(handle, home.gpu, None);
        urgent.stands_in_for = Arc::downgrade(home);
        Ok(urgent)
    }

    /// A stream of `gpu` that is always idle: it only frees memory that nothing uses.
    pub(super) fn idle(gpu: &'static Gpu) -> Result<&'static Self> {
        static IDLE: PerGpu<Stream> = PerGpu::new();
        IDLE.get_or_try_init(gpu, || Self::create(gpu))
    }

    /// Whether it belongs to the cudarc object behind `Queue::open`.
    pub(crate) fn is_opened(&self) -> bool {
        (self.cudarc.as_ref()).is_some_and(|stream| self.gpu.is_opened(stream.context()))
    }

    /// Whether it came from `Queue::from_raw`, so that nothing here keeps its handle valid.
    pub(super) fn is_raw(&self) -> bool {
        (self.cudarc.as_ref()).is_some_and(|stream| self.gpu.is_borrowing(stream.context()))
    }

    /// Whether cudarc's own work on this stream records the events of the slices that it uses.
    pub(super) fn records_events(&self) -> bool {
        match &self.cudarc {
            Some(stream) => stream.context().is_managing_stream_synchronization(),
            None => (self.stands_in_for.upgrade()).is_some_and(|home| home.records_events()),
        }
    }

    /// The stream that cudarc frees a slice on, if the slice was made on this one.
    ///
    /// Beside an opened queue, the program may have a cudarc object of its own that records no
    /// events. Its work is on the default or a per-thread stream, so only a free on the default
    /// stream is sure to come after it.
    pub(super) fn slice_owner(self: &Arc<Self>) -> &Arc<Self> {
        static DEFAULTS: PerGpu<Arc<Stream>> = PerGpu::new();
        let default = || Self::wrap(self.cudarc().context().default_stream());
        match self.is_opened() {
            true => DEFAULTS.get_or_init(self.gpu, default),
            false => self,
        }
    }

    pub(crate) fn raw(&self) -> sys::CUstream {
        self.handle as sys::CUstream
    }

    pub(crate) fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// The cudarc stream of a value made by [`wrap`](Self::wrap).
    pub(crate) fn cudarc(&self) -> &Arc<CudaStream> {
        self.cudarc.as_ref().expect("only wrapped streams leave")
    }

    /// Whether later work here comes after `fence` anyway.
    #[inline]
    pub(super) fn is_behind(&self, fence: &Fence) -> bool {
        (self.timeline_id()).is_some_and(|id| fence.timeline_id() == Some(id))
    }

    /// The [`timeline_id`](Fence::timeline_id) of its fences.
    #[inline]
    pub(super) fn timeline_id(&self) -> Option<usize> {
        (self.timeline.as_ref()).map(|timeline| Arc::as_ptr(timeline).addr())
    }

    /// A fence behind all the work queued so far.
    pub(crate) fn fence(&self) -> Result<Fence> {
        Fence::record(self.gpu, self.raw(), self.timeline.as_ref())
    }

    /// Puts later work behind `fence`.
    pub(crate) fn wait_for(&self, fence: &Fence) -> Result<()> {
        match self.is_behind(fence) {
            true => Ok(()),
            false => fence.hold_back(self.raw()),
        }
    }

    /// Puts later work behind all that other code has put on `other`, a live stream of `gpu`.
    ///
    /// It does not ask whether `other` is idle, which takes the driver twice as long as this does.
    #[inline]
    pub(super) fn follow(&self, gpu: &'static Gpu, other: sys::CUstream) -> Result<()> {
        let bound = (!ptr::eq(gpu, self.gpu)).then(|| gpu.bind()).transpose()?;
        refuse_capture(other, OWNER_IS_CAPTURING)?;
        let (event, kind) = gpu.take_event()?;
        let recorded = record_event(other, event);
        drop(bound);
        let followed = recorded.and_then(|()| wait_for_event(self.raw(), event));
        gpu.return_event(event, kind);
        followed
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        is_idle(self.raw())
    }

    /// Whether new work may have to wait. An idle per-thread stream still follows the default one.
    pub(crate) fn is_busy(&self) -> bool {
        match self.raw() {
            Self::PER_THREAD => !Self::defaults_are_idle(),
            _ => self.is_idle() != Ok(true),
        }
    }

    /// Whether the default and per-thread streams of the current context are known to have no work.
    pub(crate) fn defaults_are_idle() -> bool {
        is_capturing(Self::DEFAULT) == Ok(false) && is_idle(Self::DEFAULT) == Ok(true)
    }

    /// Waits for the queued work. Even after an error, none of it is still running.
    pub(crate) fn synchronize(&self) -> Result<()> {
        const CALL: &str = "cuStreamSynchronize";
        let wait = || {
            // SAFETY: `self` keeps the handle alive.
            let waited = unsafe { sys::cuStreamSynchronize(self.raw()) }.named(CALL);
            waited.inspect_err(|_| drop(self.gpu.outlast(CALL, || query(self.raw()))))
        };
        match &self.timeline {
            Some(timeline) => timeline.drain(wait),
            None => wait(),
        }
    }
}

fn query(stream: sys::CUstream) -> CUresult {
    // SAFETY: the callers in this layer hold the stream's owner.
    unsafe { sys::cuStreamQuery(stream) }
}

/// The default stream answers for the per-thread streams too. Asking a stream that is capturing
/// ruins its capture.
pub(super) fn is_idle(stream: sys::CUstream) -> Result<bool> {
    match query(stream) {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        answer => answer.named("cuStreamQuery").map(|()| true),
    }
}

/// Whether using `stream` would join or ruin the capture of a graph.
#[inline]
pub(super) fn is_capturing(stream: sys::CUstream) -> Result<bool> {
    // SAFETY: the callers in this layer hold the stream's owner.
    match unsafe { result::stream::is_capturing(stream) } {
        // The default stream's answer while a per-thread stream captures.
        Err(error) if error.0 == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
        status => Ok(status.named("cuStreamIsCapturing")?
            != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE),
    }
}

/// Fails with `message` if `stream` [is capturing](is_capturing).
#[inline]
pub(super) fn refuse_capture(stream: sys::CUstream, message: &str) -> Result<()> {
    match is_capturing(stream)? {
        true => Err(Error::new(ErrorKind::Capturing, message)),
        false => Ok(()),
    }
}

/// A fence behind the work that other code has put on `stream`, a live stream of `gpu`, or None if
/// it has none.
pub(super) fn fence_foreign(gpu: &'static Gpu, stream: sys::CUstream) -> Result<Option<Fence>> {
    let _bound = gpu.bind()?;
    refuse_capture(stream, OWNER_IS_CAPTURING)?;
    let fence = (!is_idle(stream)?).then(|| Fence::record(gpu, stream, None));
    fence.transpose()
}

pub(super) const OWNER_IS_CAPTURING: &str = "the data is ordered through a stream that a CUDA graph \
    capture has taken over; make the call outside the capture, or use a `Device` box";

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
        unsafe { sys::cuLaunchHostFunc(stream.raw(), Some(nothing), ptr::null_mut()) }
            .named("cuLaunchHostFunc")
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
