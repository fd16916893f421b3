//! One CUDA context, and what cuheap keeps for it.

use std::ptr;
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::lock;
use crate::driver::{self, RelaxedCapture};
use crate::driver::{out_of_reach, unless_exiting};
use crate::{Error, ErrorKind, Result};

/// A context. It is kept until the process ends, because its last release would destroy memory.
pub(crate) struct Gpu {
    context: Arc<CudaContext>,
    /// Events that no fence holds. Recording one again leaves earlier waits on it alone.
    spare_events: Mutex<Vec<usize>>,
    /// Set once, when the context is found dead.
    failure: OnceLock<Error>,
    /// Read-locked by stream callbacks while they touch memory, and write-locked to set `failure`.
    callbacks: RwLock<()>,
}

static GPUS: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

impl Gpu {
    /// The entry for `context`, whichever cudarc object stands for it.
    pub(crate) fn of(context: &Arc<CudaContext>) -> &'static Gpu {
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.raw() == context.cu_ctx()) {
            return gpu;
        }
        let gpu = Box::leak(Box::new(Gpu {
            context: context.clone(),
            spare_events: Mutex::default(),
            failure: OnceLock::new(),
            callbacks: RwLock::default(),
        }));
        gpus.push(gpu);
        gpu
    }

    /// A stream of cuheap's own cudarc object for the primary context of GPU `ordinal`.
    ///
    /// The stream lives for ever, which keeps cudarc's event tracking on for that object.
    pub(crate) fn open(ordinal: usize) -> Result<&'static Arc<CudaStream>> {
        static OPENED: Mutex<Vec<&'static Arc<CudaStream>>> = Mutex::new(Vec::new());

        driver::start()?;
        let _restore = Bound::keep_current()?;
        let mut opened = lock(&OPENED);
        if let Some(stream) = opened.iter().find(|s| s.context().ordinal() == ordinal) {
            return Ok(stream);
        }
        let count = result::device::get_count()? as usize;
        if ordinal >= count {
            return Err(Error::new(
                ErrorKind::NoDevice,
                format_args!(
                    "there is no GPU {ordinal}: the driver shows {count}, numbered from 0; \
                     check the ordinal and CUDA_VISIBLE_DEVICES"
                ),
            ));
        }
        let context = CudaContext::new(ordinal)?;
        Gpu::of(&context);
        // SAFETY: the context has no slices yet. With tracking on, its first stream would wait
        // for every kernel that other users of the GPU are running.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        // SAFETY: as above.
        unsafe { context.enable_event_tracking() };
        let stream = Box::leak(Box::new(stream));
        opened.push(stream);
        Ok(stream)
    }

    /// Waits for everything that any stream of this process may be running.
    pub(crate) fn synchronize_all() -> Result<()> {
        let caller = Bound::keep_current()?;
        if caller.found_context() {
            result::ctx::synchronize()?;
        }
        for ordinal in 0..result::device::get_count()? {
            let (mut flags, mut active) = (0, 0);
            let device = result::device::get(ordinal)?;
            // SAFETY: both out-pointers are valid.
            unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }.result()?;
            if active != 0 {
                Gpu::open(ordinal as usize)?;
            }
        }
        let gpus = lock(&GPUS).clone();
        for gpu in gpus.iter().filter(|gpu| gpu.raw() != caller.previous) {
            let _bound = gpu.bind()?;
            result::ctx::synchronize()?;
        }
        Ok(())
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    pub(crate) fn raw(&self) -> sys::CUcontext {
        self.context.cu_ctx()
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.context.ordinal()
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
            unsafe { result::ctx::set_current(self.raw()) }?;
        }
        Ok(bound)
    }

    /// An event to record. The context must be current.
    pub(super) fn take_event(&self) -> Result<sys::CUevent> {
        let spare = lock(&self.spare_events).pop();
        match spare {
            Some(event) => Ok(event as sys::CUevent),
            None => Ok(result::event::create(
                sys::CUevent_flags::CU_EVENT_DISABLE_TIMING,
            )?),
        }
    }

    pub(super) fn return_event(&self, event: sys::CUevent) {
        lock(&self.spare_events).push(event as usize);
    }

    /// Polls `query` until its work has ended, after a call that should have waited for it failed.
    ///
    /// Whatever this returns, nothing touches that work's memory any more; on an error, because
    /// the context is dead.
    #[cold]
    pub(super) fn outlast(&self, query: impl Fn() -> CUresult) -> Result<()> {
        let mut patience = 100;
        while driver::usable() && self.failure.get().is_none() {
            match query().result() {
                Ok(()) => return Ok(()),
                Err(error) if error.0 == CUresult::CUDA_ERROR_NOT_READY => {}
                Err(error) if patience == 0 || driver::is_fatal(error.0 as u32) => {
                    let _no_callback_runs = self.callbacks.write();
                    self.failure.get_or_init(|| error.into());
                }
                Err(_) => patience -= 1,
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        Err(self.failure.get().cloned().unwrap_or_else(out_of_reach))
    }

    /// Runs the body of a stream callback, unless its memory may have been given back on an error.
    pub(crate) fn unless_dead(&self, body: impl FnOnce()) {
        let _running = self.callbacks.read();
        if self.failure.get().is_none() {
            let _ = unless_exiting(body);
        }
    }
}

/// Puts the caller's current context back on drop. While it lives, this thread's driver calls
/// do no harm to a graph that another stream is capturing.
pub(crate) struct Bound {
    previous: sys::CUcontext,
    /// False if the context that was wanted was current already, and will stay so.
    restores: bool,
    _relaxed: RelaxedCapture,
}

impl Bound {
    /// For running code that may make any context current.
    #[inline]
    pub(crate) fn keep_current() -> Result<Self> {
        if !driver::usable() {
            return Err(out_of_reach());
        }
        Ok(Self {
            previous: result::ctx::get_current()?.unwrap_or(ptr::null_mut()),
            restores: true,
            _relaxed: RelaxedCapture::enter(),
        })
    }

    /// Whether the thread already had a context, as it has once it uses CUDA by other means.
    pub(crate) fn found_context(&self) -> bool {
        !self.previous.is_null()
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
