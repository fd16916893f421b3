//! One public call on a queue, and how its work is ordered against other work on its ends.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{mem, ptr};

use cudarc::driver::{CudaEvent, CudaStream, result, sys};

use super::end::{End, Keeper};
use super::path::Timing;
use super::queue::Queue;
use crate::order::{Access, Bound, Fence, Gpu, Stream, Work};
use crate::profile::Cause;
use crate::{Error, ErrorKind, Result};

/// Whether any caller has had a context of its own. If so, the program uses CUDA by other means too,
/// maybe through another cudarc object, and maybe on another thread than the one that copies.
static SAW_OTHER_USE: AtomicBool = AtomicBool::new(false);

/// While it lives, the queue's context is current, and the stream is known not to be capturing.
pub(crate) struct Call<'q> {
    queue: &'q Queue,
    site: &'static Location<'static>,
    cause: Cause,
    _bound: Bound,
}

impl<'q> Call<'q> {
    #[inline]
    #[track_caller]
    pub(crate) fn begin(queue: &'q Queue) -> Result<Self> {
        let bound = queue.line().gpu().bind()?;
        queue.line().refuse_capture()?;
        let site = Location::caller();
        if bound.found_context() && !SAW_OTHER_USE.load(Relaxed) {
            SAW_OTHER_USE.store(true, Relaxed);
        }
        Ok(Self {
            queue,
            site,
            cause: Cause::Explicit,
            _bound: bound,
        })
    }

    /// Makes the profile show this call's copies under another line, and say why they were made.
    #[inline]
    pub(crate) fn on_behalf_of(self, site: &'static Location<'static>, cause: Cause) -> Self {
        Self {
            site,
            cause,
            ..self
        }
    }

    pub(super) fn cause(&self) -> Cause {
        self.cause
    }

    pub(crate) fn queue(&self) -> &'q Queue {
        self.queue
    }

    pub(crate) fn stream(&self) -> &'q Arc<Stream> {
        self.queue.line()
    }

    /// The line of the user's program that made the call.
    pub(crate) fn site(&self) -> &'static Location<'static> {
        self.site
    }

    /// Puts the work that this call queues next behind the earlier work on `ends`.
    pub(crate) fn order<'e>(
        &self,
        ends: impl IntoIterator<Item = &'e End<'e>>,
        timing: Timing,
    ) -> Result<()> {
        let stream = self.stream();
        let mut swept = ptr::null_mut();
        for end in ends {
            match &end.keeper {
                Keeper::Nobody => {}
                Keeper::Stream => {
                    self.queue.context().check_err()?;
                    if timing == Timing::Blocking {
                        stream.synchronize()?;
                    }
                }
                // A blocking copy may touch host memory with the CPU, outside the stream's order.
                Keeper::Box(uses, None) if timing == Timing::Blocking => {
                    uses.wait(end.bytes(), end.access)?;
                }
                Keeper::Box(uses, _) => uses.order(stream, end.bytes(), end.access)?,
                Keeper::Cudarc { owner, .. } => {
                    self.order_after_cudarc(owner, timing, &mut swept)?;
                }
            }
        }
        Ok(())
    }

    /// `swept` is the context whose unseen work this call has already come after.
    fn order_after_cudarc(
        &self,
        owner: &CudaStream,
        timing: Timing,
        swept: &mut sys::CUcontext,
    ) -> Result<()> {
        // cudarc has queued the waits for its own events, and parks their errors.
        self.queue.context().check_err()?;
        let gpu = || Gpu::of(owner.context());
        let follow = |line| {
            let tail = gpu()
                .bind()
                .and_then(|_bound| Fence::record(gpu(), line, None))?;
            self.stream().wait_for(&tail)
        };
        if let Some(line) = self.line_of(owner, timing) {
            let _bound = gpu().bind()?;
            refuse_capturing_owner(line)?;
        }
        let context = owner.context().cu_ctx();
        let is_untracked = !owner.context().is_managing_stream_synchronization();
        let has_unseen_work = self.may_have_unseen_work(owner);
        if has_unseen_work && mem::replace(swept, context) != context {
            let _bound = gpu().bind()?;
            match timing {
                Timing::Blocking => result::ctx::synchronize()?,
                // The default stream comes after every per-thread one, and only `unsafe` code can
                // make any other stream leave no events.
                Timing::Queued => refuse_capturing_owner(ptr::null_mut())
                    .and_then(|()| follow(ptr::null_mut()))?,
            }
        }
        match self.line_of(owner, Timing::Blocking) {
            Some(line) if is_untracked && !(has_unseen_work && timing == Timing::Blocking) => {
                follow(line)
            }
            _ => Ok(()),
        }
    }

    /// Tells `end` of the work behind `fence`, which this call queued and will not wait for.
    pub(crate) fn record(&self, end: &End, fence: &Fence) -> Result<()> {
        match &end.keeper {
            Keeper::Nobody | Keeper::Stream => Ok(()),
            Keeper::Box(uses, _) => {
                uses.add(end.bytes(), end.access, Work::Fenced(fence.clone()));
                Ok(())
            }
            Keeper::Cudarc { owner, event } => {
                let tracking = owner.context().is_managing_stream_synchronization();
                self.record_in_cudarc(owner, event.filter(|_| tracking), end.access, fence)
            }
        }
    }

    fn record_in_cudarc(
        &self,
        owner: &CudaStream,
        event: Option<&CudaEvent>,
        access: Access,
        fence: &Fence,
    ) -> Result<()> {
        let same_context = owner.context().cu_ctx() == self.stream().gpu().raw();
        let _bound = (!same_context)
            .then(|| Gpu::of(owner.context()).bind())
            .transpose()?;
        // The slice is freed on its owner, which must not get there first. A write event sees to
        // that, as long as the owner itself keeps tracking on. The next reader replaces a read event.
        let is_created = owner.cu_stream() as usize > Stream::PER_THREAD as usize;
        let event_guards_free =
            event.is_some() && same_context && is_created && access == Access::Write;
        let line = self.line_of(owner, Timing::Queued);
        if !event_guards_free && let Some(line) = line {
            fence.hold_back(line)?;
        }
        let Some(event) = event.map(CudaEvent::cu_event) else {
            return Ok(());
        };
        let stream = line
            .filter(|_| !same_context)
            .unwrap_or(self.stream().raw());
        if access == Access::Read {
            let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            // The one read event must go on standing for the earlier readers too.
            // SAFETY: both handles are alive.
            unsafe { result::stream::wait_event(stream, event, flags) }?;
        }
        // SAFETY: both handles are alive and of one context.
        Ok(unsafe { result::event::record(event, stream) }?)
    }

    /// The stream that stands for `owner` on this thread, or None if that is this call's own.
    /// `Timing::Queued` asks for one that the slice's later uses come after, on any thread.
    fn line_of(&self, owner: &CudaStream, timing: Timing) -> Option<sys::CUstream> {
        let is_own = self.stream().is(owner);
        if owner.cu_stream() != Stream::PER_THREAD {
            return (!is_own).then(|| owner.cu_stream());
        }
        // The slice may come from, or go to, any thread's stream. The default stream is ordered with
        // them all.
        let stays_here =
            is_own && timing == Timing::Blocking && self.queue.was_made_on_this_thread();
        (!stays_here).then(ptr::null_mut)
    }

    /// Whether streams that leave no events behind may be using a slice of `owner`.
    fn may_have_unseen_work(&self, owner: &CudaStream) -> bool {
        let context = owner.context();
        (self.queue.is_opened() && SAW_OTHER_USE.load(Relaxed))
            || (context.is_in_multi_stream_mode() && !context.is_event_tracking())
    }
}

/// Ordering against a capturing stream would ruin its capture. Its context must be current.
fn refuse_capturing_owner(stream: sys::CUstream) -> Result<()> {
    // The default stream's answer while a stream that it is ordered with captures.
    const IMPLICIT: sys::CUresult = sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    // SAFETY: the slice keeps its stream alive.
    match unsafe { result::stream::is_capturing(stream) } {
        Ok(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE) => Ok(()),
        Err(error) if error.0 != IMPLICIT => Err(error.into()),
        _ => Err(Error::new(
            ErrorKind::Capturing,
            "the slice belongs to a stream that a CUDA graph capture has taken over; make the call \
             outside the capture, or use a `Device` box",
        )),
    }
}
