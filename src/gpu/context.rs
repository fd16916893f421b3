//! One CUDA context, and what cuheap keeps for it.

use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::per_gpu::PerGpu;
use crate::base::{lock, wait_until};
use crate::driver::{self, RelaxedCapture};
use crate::error::Named;
use crate::heap::Scope;
use crate::{Error, ErrorKind, Result};

/// A context. It is kept until the process ends, because its last release would destroy memory.
pub(crate) struct Gpu {
    /// The default stream of the first cudarc object that was seen for the context.
    default_stream: Arc<CudaStream>,
    /// The cudarc object behind `Queue::open`.
    opened: OnceLock<Arc<CudaContext>>,
    /// Events that no fence holds, by [`EventKind`]. Recording one again leaves earlier waits on it
    /// alone.
    spare_events: [Mutex<Vec<usize>>; 2],
    /// Set once, when the context is found dead.
    failure: OnceLock<Error>,
    /// Read-locked by stream callbacks while they touch memory, and write-locked to set `failure`.
    callbacks: RwLock<()>,
}

/// How a thread waits for an event. The driver goes by the event's flag, not by the context's.
#[derive(Clone, Copy)]
pub(super) enum EventKind {
    Spinning,
    Sleeping,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

/// The cudarc objects behind [`Gpu::borrow_stream`].
static BORROWING: PerGpu<&Arc<CudaContext>> = PerGpu::new();
static GPUS: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

impl Gpu {
    /// The entry for `context`, whichever cudarc object stands for it.
    pub(crate) fn of(context: &Arc<CudaContext>) -> &'static Gpu {
        let _own = Scope::for_own_state();
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.raw() == context.cu_ctx()) {
            return gpu;
        }
        let gpu = Box::leak(Box::new(Gpu {
            default_stream: context.default_stream(),
            opened: OnceLock::new(),
            spare_events: Default::default(),
            failure: OnceLock::new(),
            callbacks: RwLock::default(),
        }));
        gpus.push(gpu);
        gpu
    }

    /// The entry for a context that is known only by its handle and its GPU. It must be the primary
    /// one or have a queue, since nothing else could keep it alive.
    pub(crate) fn of_handle(handle: sys::CUcontext, ordinal: usize) -> Result<&'static Gpu> {
        let find = || lock(&GPUS).iter().copied().find(|gpu| gpu.raw() == handle);
        if find().is_none() {
            Self::open(ordinal)?;
        }
        find().ok_or_else(|| {
            let message = "this context is not a GPU's primary one; make a `Queue` on it first";
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    /// The entry for the calling thread's current context, if it has one. It fails as
    /// [`of_handle`](Self::of_handle) does.
    pub(crate) fn current() -> Option<Result<&'static Gpu>> {
        driver::start().ok()?;
        let (handle, mut device) = (result::ctx::get_current().ok()??, 0);
        // SAFETY: `device` is valid for writing.
        unsafe { sys::cuCtxGetDevice(&mut device) }.result().ok()?;
        Some(Self::of_handle(handle, device as usize))
    }

    /// A cudarc stream that stands for `stream`, and never destroys it or its context.
    ///
    /// # Safety
    /// The stream outlives the result, and a context that is not a primary one is never destroyed.
    pub(crate) unsafe fn borrow_stream(stream: sys::CUstream) -> Result<Arc<CudaStream>> {
        driver::start()?;
        let (_restore, mut handle, mut device) = (Bound::keep_current()?, ptr::null_mut(), 0);
        // SAFETY: the stream is alive, and so its context is. The results are valid for writing.
        unsafe {
            sys::cuStreamGetCtx(stream, &mut handle).named("cuStreamGetCtx")?;
            result::ctx::set_current(handle).named("cuCtxSetCurrent")?;
            sys::cuCtxGetDevice(&mut device).named("cuCtxGetDevice")?;
        }
        let gpu = match Self::of_handle(handle, device as usize) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                // SAFETY: the handles belong together. The object is leaked, so it never destroys them.
                let context =
                    unsafe { CudaContext::from_raw_context(device as usize, device, handle) }?;
                Self::of(Box::leak(Box::new(context)))
            }
            gpu => gpu?,
        };
        let context = BORROWING.get_or_try_init(gpu, || {
            let context = gpu.private_context()?;
            track_events_for_good(context).map(|()| context)
        })?;
        // SAFETY: the stream is of this context, and the caller keeps it alive.
        Ok(unsafe { context.wrap_borrowed_stream(stream) })
    }

    /// cuheap's own cudarc object for the primary context of GPU `ordinal`.
    pub(crate) fn open(ordinal: usize) -> Result<&'static Arc<CudaContext>> {
        static OPENING: Mutex<()> = Mutex::new(());

        driver::start()?;
        let _restore = Bound::keep_current()?;
        let _alone = lock(&OPENING);
        let known = (lock(&GPUS).iter())
            .filter_map(|&gpu| gpu.opened.get())
            .find(|context| context.ordinal() == ordinal);
        if let Some(context) = known {
            return Ok(context);
        }
        let count = result::device::get_count().named("cuDeviceGetCount")? as usize;
        if ordinal >= count {
            return Err(Error::new(
                ErrorKind::NoDevice,
                format_args!(
                    "there is no GPU {ordinal}: the driver shows {count}, numbered from 0; \
                     check the ordinal and CUDA_VISIBLE_DEVICES"
                ),
            ));
        }
        let context = CudaContext::new(ordinal).named("cuDevicePrimaryCtxRetain")?;
        let gpu = Gpu::of(&context);
        track_events_for_good(&context)?;
        Ok(gpu.opened.get_or_init(|| context))
    }

    /// Whether `context` is the object behind `Queue::open`, and so not the program's own.
    pub(super) fn is_opened(&self, context: &Arc<CudaContext>) -> bool {
        (self.opened.get()).is_some_and(|opened| Arc::ptr_eq(opened, context))
    }

    /// Whether `context` is the object behind [`borrow_stream`](Self::borrow_stream).
    pub(super) fn is_borrowing(&self, context: &Arc<CudaContext>) -> bool {
        (BORROWING.get(self)).is_some_and(|borrowing| Arc::ptr_eq(borrowing, context))
    }

    /// Another cudarc object for this context, which the program never sees.
    pub(crate) fn private_context(&self) -> Result<&'static Arc<CudaContext>> {
        let _bound = self.bind()?;
        let (ordinal, device) = (self.ordinal(), self.context().cu_device());
        let context = match self.context().is_primary() {
            true => CudaContext::new(ordinal),
            // SAFETY: the handles belong together. The object is leaked, so it never destroys them.
            false => unsafe { CudaContext::from_raw_context(ordinal, device, self.raw()) },
        };
        Ok(Box::leak(Box::new(
            context.named("cuDevicePrimaryCtxRetain")?,
        )))
    }

    pub(crate) fn default_stream(&self) -> &Arc<CudaStream> {
        &self.default_stream
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        self.default_stream.context()
    }

    pub(crate) fn raw(&self) -> sys::CUcontext {
        self.context().cu_ctx()
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    /// Makes this context current until the guard drops.
    #[inline]
    pub(crate) fn bind(&self) -> Result<Bound> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let mut bound = Bound::keep_current()?;
        bound.restores = bound.previous != self.raw();
        if bound.restores {
            // SAFETY: the context is never destroyed.
            unsafe { result::ctx::set_current(self.raw()) }.named("cuCtxSetCurrent")?;
        }
        Ok(bound)
    }

    /// An event to record, whose waiters sleep if the program has asked that of the context. The
    /// context must be current.
    pub(super) fn take_event(&self) -> Result<(sys::CUevent, EventKind)> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};

        let mut context_flags = 0;
        // SAFETY: `context_flags` is valid for writing.
        unsafe { sys::cuCtxGetFlags(&mut context_flags) }.named("cuCtxGetFlags")?;
        let (kind, flag) = match context_flags & sys::CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32
        {
            0 => (EventKind::Spinning, 0),
            _ => (EventKind::Sleeping, CU_EVENT_BLOCKING_SYNC as u32),
        };
        if let Some(event) = lock(&self.spare_events[kind as usize]).pop() {
            return Ok((event as sys::CUevent, kind));
        }
        let mut event = ptr::null_mut();
        // SAFETY: `event` is valid for writing.
        unsafe { sys::cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING as u32 | flag) }
            .named("cuEventCreate")?;
        super::fork::watch(event);
        Ok((event, kind))
    }

    pub(super) fn return_event(&self, event: sys::CUevent, kind: EventKind) {
        lock(&self.spare_events[kind as usize]).push(event as usize);
    }

    /// Polls `query` until its work has ended, after a call that should have waited for it failed.
    ///
    /// Whatever this returns, nothing touches that work's memory any more; on an error, because
    /// the context is dead.
    #[cold]
    pub(super) fn outlast(&self, call: &'static str, query: impl Fn() -> CUresult) -> Result<()> {
        let (mut tries_left, mut has_ended) = (100, false);
        wait_until(None, || {
            if !driver::usable() || self.failure.get().is_some() {
                return true;
            }
            match query() {
                CUresult::CUDA_SUCCESS => has_ended = true,
                CUresult::CUDA_ERROR_NOT_READY => {}
                code if tries_left == 0 || driver::is_fatal(code as u32) => {
                    let _no_callback_runs = self.callbacks.write();
                    self.failure
                        .get_or_init(|| Error::driver(call, code as u32));
                }
                _ => tries_left -= 1,
            }
            has_ended
        });
        match has_ended {
            true => Ok(()),
            false => Err((self.failure.get().cloned()).unwrap_or_else(driver::out_of_reach)),
        }
    }

    /// Runs the body of a stream callback, unless its memory may have been given back on an error.
    pub(crate) fn unless_dead(&self, body: impl FnOnce()) {
        let _running = self.callbacks.read();
        if self.failure.get().is_none() {
            let _ = driver::unless_exiting(body);
        }
    }
}

/// cudarc records events only while a context object has a created stream. This gives a new object
/// one that lives for ever.
pub(super) fn track_events_for_good(context: &Arc<CudaContext>) -> Result<()> {
    // With tracking on, an object's first stream waits for every kernel on the GPU.
    // SAFETY: the object has no slices yet, so there is nothing to track meanwhile.
    unsafe { context.disable_event_tracking() };
    mem::forget(context.new_stream().named("cuStreamCreate")?);
    // SAFETY: it still has no slices, so none lacks its events.
    unsafe { context.enable_event_tracking() };
    Ok(())
}

/// Puts the caller's current context back on drop. While it lives, this thread's driver calls
/// do no harm to a graph that another stream is capturing, and what it allocates is never managed.
pub(crate) struct Bound {
    previous: sys::CUcontext,
    /// False if the context that was wanted was current already, and will stay so.
    restores: bool,
    _relaxed: RelaxedCapture,
    _own: Option<Scope>,
}

impl Bound {
    /// For running code that may make any context current.
    #[inline]
    pub(crate) fn keep_current() -> Result<Self> {
        if !driver::usable() {
            return Err(driver::out_of_reach());
        }
        let previous = result::ctx::get_current().named("cuCtxGetCurrent")?;
        Ok(Self {
            previous: previous.unwrap_or(ptr::null_mut()),
            restores: true,
            _relaxed: RelaxedCapture::enter(),
            _own: Scope::for_own_state(),
        })
    }
}

impl Drop for Bound {
    #[inline]
    fn drop(&mut self) {
        if self.restores && driver::usable() {
            // SAFETY: it was current a moment ago. Null leaves the thread with no context.
            let _ = unsafe { result::ctx::set_current(self.previous) };
        }
    }
}
