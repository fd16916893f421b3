//! Ordering against cudarc's slices.
//!
//! A slice has a read event, a write event, and an owner: the stream that it is freed on. cudarc
//! waits for and records the events only while the context object has a created stream. Otherwise
//! its work is on the default or a per-thread stream, and leaves no trace. So cuheap's work on a
//! slice waits for the events, and it also follows and rejoins the stream that such work is on.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, OnceLock};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DriverError, SyncOnDrop,
};

use super::context::Gpu;
use super::fence::{Fence, extend_event, record_event, wait_for_event};
use super::intervals::Access;
use super::stream::{self, OWNER_IS_CAPTURING, Stream};
use crate::base::lock;
use crate::error::Named;
use crate::{Error, ErrorKind, Result};

/// What cudarc knows of the work on a device slice, or on its pinned host slice.
#[derive(Clone, Copy)]
pub(crate) struct SliceUses<'a> {
    pub(super) context: &'a Arc<CudaContext>,
    /// None for host memory.
    pub(super) owner: Option<&'a CudaStream>,
    pub(super) read: Option<&'a CudaEvent>,
    pub(super) write: Option<&'a CudaEvent>,
    /// Whether this call made it, so that nothing has used it.
    pub(super) is_new: bool,
}

impl<'a> SliceUses<'a> {
    /// Of cudarc's pinned host slice, which has one event for all its uses.
    pub(crate) fn of_host(context: &'a Arc<CudaContext>, event: Option<&'a CudaEvent>) -> Self {
        Self {
            context,
            owner: None,
            read: None,
            write: event,
            is_new: false,
        }
    }

    /// The slice's context. It is usually `likely`, which then saves a search.
    #[inline]
    pub(super) fn gpu(&self, likely: &'static Gpu) -> &'static Gpu {
        match self.context.cu_ctx() == likely.raw() {
            true => likely,
            false => Gpu::of(self.context),
        }
    }

    /// Whether cudarc waits for the slice's events, and records them.
    fn is_tracked(&self) -> bool {
        let is_host = self.owner.is_none();
        self.write.is_some() && (is_host || self.context.is_managing_stream_synchronization())
    }

    /// The stream, of the slice's `gpu`, that is ordered with the work that leaves no events. None if
    /// there is no such work, or if `own` is that stream.
    #[inline]
    pub(super) fn eventless_stream(&self, gpu: &Gpu, own: &Stream) -> Option<sys::CUstream> {
        let owner = self.owner?.cu_stream();
        let stream = if owner <= Stream::PER_THREAD || gpu.is_opened(self.context) {
            // The slice may be used on any thread's stream, and the default stream is ordered with
            // them all.
            Stream::DEFAULT
        } else if self.is_tracked() {
            return None;
        } else {
            owner
        };
        (!ptr::eq(gpu, own.gpu()) || stream != own.raw()).then_some(stream)
    }

    /// Puts later work on `stream`, whose context is current, behind the conflicting work.
    /// `followed` is the last other stream that this submission has come after.
    #[inline]
    pub(super) fn order(
        &self,
        stream: &Stream,
        access: Access,
        followed: &mut Option<(sys::CUcontext, sys::CUstream)>,
    ) -> Result<()> {
        if self.is_new {
            return Ok(());
        }
        let gpu = self.gpu(stream.gpu());
        // While the owner captures, the events are part of its graph, and a wait would join that.
        if let Some(owner) = self.owner.map(CudaStream::cu_stream)
            && owner > Stream::PER_THREAD
            && owner != stream.raw()
        {
            stream::refuse_capture(owner, OWNER_IS_CAPTURING)?;
        }
        if let Some(other) = self.eventless_stream(gpu, stream)
            && followed.replace((gpu.raw(), other)) != Some((gpu.raw(), other))
        {
            stream.follow(gpu, other)?;
        }
        let conflicts = [self.write, self.read.filter(|_| access == Access::Write)];
        (conflicts.iter().flatten())
            .try_for_each(|event| wait_for_event(stream.raw(), event.cu_event()))?;
        // A capture fails when it waits for a slice's earlier work. cudarc does not wait for that of
        // an untracked slice, so a stream of another context object can capture its events, and
        // `stream` has then just joined that capture.
        if self.write.is_some() && stream.raw() > Stream::PER_THREAD && !self.is_tracked() {
            stream::refuse_capture(stream.raw(), OWNER_IS_CAPTURING)?;
        }
        Ok(())
    }

    /// Waits until the host may touch a pinned host slice.
    pub(super) fn wait(&self) -> Result<()> {
        let _bound = Gpu::of(self.context).bind()?;
        (self.write.map_or(Ok(()), CudaEvent::synchronize)).named("cuEventSynchronize")
    }

    /// Puts the slice's later uses, and its free, behind the work that `stream` has just queued.
    /// False if that cannot be done, and the caller must wait for the work instead.
    ///
    /// A read is recorded as a write. cudarc's next read would replace the read event, and then a
    /// write could overtake ours.
    #[inline]
    pub(super) fn record(
        &self,
        stream: &Stream,
        mut fence: impl FnMut() -> Result<Fence>,
    ) -> Result<bool> {
        let gpu = self.gpu(stream.gpu());
        let is_here = ptr::eq(gpu, stream.gpu());
        // cudarc's launch builder goes by its stream's context object, whichever made the slice.
        let event = (self.write).filter(|_| self.is_tracked() || stream.records_events());
        // An event can only be recorded in its own context, so there the owner stands in for us.
        let stand_in = || self.owner.map_or(Stream::DEFAULT, CudaStream::cu_stream);
        let rejoined = (self.eventless_stream(gpu, stream)).or_else(|| (!is_here).then(stand_in));
        let fence = rejoined.map(|_| fence()).transpose()?;
        let _bound = (!is_here).then(|| gpu.bind()).transpose()?;
        if let Some((other, fence)) = rejoined.zip(fence) {
            if stream::is_capturing(other)? {
                return Ok(false);
            }
            fence.hold_back(other)?;
        }
        let recorder = rejoined.filter(|_| !is_here).unwrap_or(stream.raw());
        match event.map(CudaEvent::cu_event) {
            Some(event) if self.is_new => record_event(recorder, event)?,
            // Other views of the slice share the event, and may be in use on other threads.
            Some(event) => extend_event(recorder, event)?,
            None => {}
        }
        Ok(true)
    }
}

/// Finds the address and the events of a cudarc slice, and queues nothing.
///
/// cudarc gives them out only for a stream, which it first makes wait. It skips that wait while an
/// error is parked in the stream's context object, and parks the error again. This is such a stream,
/// of an object that nothing else uses.
pub struct Inspector {
    stream: Arc<CudaStream>,
    /// The error is absent for a moment in each use.
    in_use: Mutex<()>,
}

impl Inspector {
    /// The one inspector, which serves every context. It is made in that of `gpu`.
    #[inline]
    pub(crate) fn get(gpu: &Gpu) -> Result<&'static Self> {
        static INSPECTOR: OnceLock<Inspector> = OnceLock::new();
        match INSPECTOR.get() {
            Some(inspector) => Ok(inspector),
            None => Self::new(gpu).map(|new| INSPECTOR.get_or_init(|| new)),
        }
    }

    #[cold]
    fn new(gpu: &Gpu) -> Result<Self> {
        let _bound = gpu.bind()?;
        let stream = gpu.private_context()?.per_thread_stream();
        // SAFETY: the slice is leaked, and no view of it reaches the driver.
        let sample = unsafe { leak(&stream, 1, 2) }?;
        // SAFETY: both types are five words with no padding. All five differ in this slice, so equal
        // arrays mean equal layouts.
        let (shared, exclusive) = unsafe {
            let shared = mem::transmute::<CudaView<u8>, [usize; 5]>(sample.as_view());
            let exclusive = mem::transmute::<CudaViewMut<u8>, [usize; 5]>(sample.as_view_mut());
            (shared, exclusive)
        };
        if shared != exclusive {
            let message = "this build of cudarc lays out its two kinds of view differently";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let parked = DriverError(CUresult::CUDA_ERROR_NOT_PERMITTED);
        stream.context().record_err(Err::<(), _>(parked));
        let in_use = Mutex::new(());
        Ok(Self { stream, in_use })
    }

    /// Calls one of cudarc's accessors, and gives the event of its guard, which records nothing.
    #[inline]
    pub(crate) fn event_of<'a, R>(
        &'static self,
        access: impl FnOnce(&'a CudaStream) -> (R, SyncOnDrop<'a>),
    ) -> (R, Option<&'a CudaEvent>) {
        let _alone = lock(&self.in_use);
        let (value, mut guard) = access(&self.stream);
        let event = match &mut guard {
            SyncOnDrop::Record(target) => target.take().map(|(event, _)| event),
            SyncOnDrop::Sync(_) => None,
        };
        (value, event)
    }

    /// The address and the uses of `view`, whose slice belongs to `owner`.
    #[inline]
    pub(crate) fn inspect<'a>(
        &'static self,
        view: CudaView<'a, u8>,
        owner: &'a CudaStream,
    ) -> (u64, SliceUses<'a>) {
        let (address, read) = self.event_of(|stream| view.slice(..).view_ptr(stream));
        // Only an exclusive view gives out the write event.
        // SAFETY: `new` found the layouts equal. A view holds only shared references, and this one
        // is gone before anything could write through it.
        let view = unsafe { mem::transmute::<CudaView<'a, u8>, CudaViewMut<'a, u8>>(view) };
        let (_, write) = self.event_of(|stream| view.view_ptr_mut(stream));
        let uses = SliceUses {
            context: owner.context(),
            owner: Some(owner),
            read,
            write,
            is_new: false,
        };
        (address, uses)
    }
}

/// A cudarc slice of `len` elements at `address`, unless its events cannot be made.
///
/// # Safety
/// The slice will be freed on `owner`, so the block must be one that cudarc can free there.
pub(super) unsafe fn adopt<T>(
    owner: &Arc<CudaStream>,
    address: u64,
    len: usize,
) -> Result<CudaSlice<T>> {
    // cudarc unwraps the creation of the events, which also fails on an error that is parked in it.
    owner.context().check_err()?;
    // SAFETY: the caller vouches for the block.
    let upgrade = || unsafe { owner.upgrade_device_ptr(address, len) };
    let refused = |_| Error::driver("cuEventCreate", CUresult::CUDA_ERROR_UNKNOWN as u32);
    panic::catch_unwind(AssertUnwindSafe(upgrade)).map_err(refused)
}

/// As [`adopt`], for a slice that is never freed.
///
/// # Safety
/// The driver is given only such parts of it as are real memory.
pub(super) unsafe fn leak(
    owner: &Arc<CudaStream>,
    address: u64,
    len: usize,
) -> Result<&'static mut CudaSlice<u8>> {
    // SAFETY: a leaked slice is never freed.
    unsafe { adopt(owner, address, len) }.map(|slice| Box::leak(Box::new(slice)))
}
