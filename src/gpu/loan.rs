//! Work that cudarc queues on a box's bytes: its copies, its launch builder, and cuBLAS.
//!
//! cudarc has no hook for when it has queued such work. It will record an event, though: that of a
//! guard, or that of a slice given to its launch builder. A loan lends it such an event.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, CudaView, LaunchArgs, SyncOnDrop, sys,
};

use super::context::{Gpu, track_events_for_good};
use super::fence::{Fence, ForeignEvent, extend_event, record_event};
use super::intervals::Access;
use super::per_gpu::PerGpu;
use super::stream::{self, Stream};
use crate::base::lock;
use crate::error::Named;
use crate::{Error, ErrorKind, Result, driver};

/// The stream on which other code is about to use a box.
#[derive(Clone, Copy)]
pub(crate) struct Borrower {
    pub(super) gpu: &'static Gpu,
    stream: usize,
    /// The per-thread handle needs it to name a stream. And one thread's uses follow each other, so
    /// they can share an event.
    thread: libc::pthread_t,
    /// A new thread often gets the `pthread_t` of one that has ended, but never its number.
    thread_number: u64,
    /// Whether cudarc may record no event for the work, which is then on the default or a per-thread
    /// stream.
    is_eventless: bool,
    /// Whether it is cudarc's launch builder, which may queue its work long after it has borrowed.
    is_builder: bool,
}

impl Borrower {
    fn new(gpu: &'static Gpu, stream: sys::CUstream, is_eventless: bool) -> Self {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
        Self {
            gpu,
            stream: stream as usize,
            // SAFETY: `pthread_self` has no preconditions.
            thread: unsafe { libc::pthread_self() },
            thread_number: NUMBER.with(|number| *number),
            is_eventless,
            is_builder: false,
        }
    }

    /// Code that will drop a guard once it has queued its work on `stream`.
    pub(crate) fn with_guard(stream: &CudaStream) -> Self {
        Self::new(Gpu::of(stream.context()), stream.cu_stream(), false)
    }

    /// cudarc's launch builder, which shows its stream only in its `Debug` text.
    pub(crate) fn of_builder(builder: &LaunchArgs) -> Result<Self> {
        let mut start = [0; 192];
        // The formatting stops when the buffer is full, by which point the stream has been shown.
        let _ = write!(Cursor::new(&mut start[..]), "{builder:?}");
        let field = |name, radix| {
            let (_, rest) = str::from_utf8(&start).ok()?.split_once(name)?;
            usize::from_str_radix(rest.split_once(',')?.0, radix).ok()
        };
        let (Some(stream), Some(context), Some(ordinal)) = (
            field("cu_stream: 0x", 16),
            field("cu_ctx: 0x", 16),
            field("ordinal: ", 10),
        ) else {
            let message = "this version of cudarc hides its launch builder's stream; use \
                           `Queue::launch`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        driver::start()?;
        let gpu = Gpu::of_handle(context as sys::CUcontext, ordinal)?;
        let is_created = stream > Stream::PER_THREAD as usize;
        Ok(Self {
            is_builder: true,
            ..Self::new(gpu, stream as sys::CUstream, !is_created)
        })
    }

    pub(crate) fn place(&self) -> (&'static Gpu, sys::CUstream) {
        (self.gpu, self.stream())
    }

    pub(super) fn stream(&self) -> sys::CUstream {
        self.stream as sys::CUstream
    }

    /// Whether the stream was capturing a graph. Its replays could use the box at any time, even
    /// after its drop, so this ruins the capture, and the program gets an error.
    pub(super) fn ruin_capture(&self) -> Result<bool> {
        let is_capturing = stream::is_capturing(self.stream())?;
        if is_capturing {
            let _ = stream::is_idle(self.stream());
        }
        Ok(is_capturing)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        let key = |this: &Self| (this.gpu.raw(), this.stream, this.thread, this.is_builder);
        key(self) == key(other)
    }
}

/// What one context has for its loans.
pub(super) struct Lender {
    /// The program's own object may record no events, or skip one because of an error that is parked
    /// in it. This one always records.
    pub(super) context: &'static Arc<CudaContext>,
    /// Slices that span all addresses and own none. Only their events matter.
    spare: Mutex<Vec<&'static CudaSlice<u8>>>,
}

impl Lender {
    pub(super) fn of(gpu: &'static Gpu) -> Result<&'static Self> {
        static LENDERS: PerGpu<Lender> = PerGpu::new();
        LENDERS.get_or_try_init(gpu, || {
            let (context, spare) = (gpu.private_context()?, Mutex::default());
            track_events_for_good(context).map(|()| Self { context, spare })
        })
    }

    /// Fails for good once cudarc has parked an error here, since it then skips later records too.
    pub(super) fn check(&self) -> Result<()> {
        let parked = self.context.check_err();
        self.context.record_err(parked);
        parked.named("cuEventRecord")
    }
}

/// What cudarc borrows. It stays in place while any clone of its loan or fence lives.
pub(super) struct Props {
    lender: &'static Lender,
    slice: &'static CudaSlice<u8>,
    /// The read event of `slice`.
    event: &'static CudaEvent,
    write_event: &'static CudaEvent,
    /// The borrower's stream, as a stream of the lender's context object.
    stream: Arc<CudaStream>,
    /// Views of `slice`, by their address. The builder keeps a pointer into each until it launches.
    views: Mutex<BTreeMap<u64, Arc<CudaView<'static, u8>>>>,
}

impl Props {
    fn new(borrower: &Borrower) -> Result<Self> {
        let lender = Lender::of(borrower.gpu)?;
        lender.check()?;
        // SAFETY: only guards use this wrapper, each within a borrow of the stream itself.
        let stream = unsafe { lender.context.wrap_borrowed_stream(borrower.stream()) };
        let spare = lock(&lender.spare).pop();
        let slice = match spare {
            Some(slice) => slice,
            // SAFETY: the slice is leaked, and only views of live boxes are made from it.
            None => unsafe { super::slice::leak(&lender.context.default_stream(), 0, usize::MAX) }?,
        };
        let inspector = super::slice::Inspector::get(borrower.gpu)?;
        let (_, uses) = inspector.inspect(slice.as_view(), slice.stream());
        let (event, write_event) = (uses.read.zip(uses.write)).expect("the lender tracks events");
        Ok(Self {
            lender,
            slice,
            event,
            write_event,
            stream,
            views: Mutex::default(),
        })
    }

    /// A guard that records the loan's event when it is dropped.
    pub(super) fn guard(&self) -> SyncOnDrop<'_> {
        SyncOnDrop::Record(Some((self.event, &self.stream)))
    }

    /// A kernel argument of value `address`, after which the builder records the loan's event.
    pub(super) fn argument(&self, address: u64) -> &CudaView<'static, u8> {
        let view = || Arc::new(self.slice.slice(address as usize..address as usize));
        let view = Arc::as_ptr(lock(&self.views).entry(address).or_insert_with(view));
        // SAFETY: entries are never removed, so the view lives as long as `self`.
        unsafe { &*view }
    }
}

impl ForeignEvent for Props {
    fn handle(&self) -> sys::CUevent {
        self.event.cu_event()
    }

    fn check(&self) -> Result<()> {
        self.lender.check()
    }
}

impl Drop for Props {
    fn drop(&mut self) {
        // In a forked child, the lock may belong to a thread that is not there.
        if driver::usable() {
            lock(&self.lender.spare).push(self.slice);
        }
    }
}

/// One borrower's uses of some bytes.
#[derive(Clone)]
pub(super) struct Loan {
    pub(super) bytes: Range<u64>,
    /// Whether it stands for borrows of several ranges, which may have other owners' bytes between them.
    is_widened: bool,
    pub(super) access: Access,
    pub(super) borrower: Borrower,
    pub(super) props: Arc<Props>,
    /// Set once the borrow is known to be over, so that no more work can join the loan.
    pub(super) end: Option<Fence>,
}

impl Loan {
    /// The borrower's context must be current, and its stream behind the conflicting work. The event
    /// is recorded at once, so the loan stands for that work even if nothing is ever queued.
    pub(super) fn new(bytes: Range<u64>, access: Access, borrower: Borrower) -> Result<Self> {
        let props = Arc::new(Props::new(&borrower)?);
        record_event(borrower.stream(), props.handle())?;
        // The stream may begin a capture before the launch. The builder then waits for the write
        // event, and a capture fails when it waits for an event that was recorded outside it.
        if borrower.is_builder {
            record_event(borrower.stream(), props.write_event.cu_event())?;
        }
        Ok(Self {
            bytes,
            is_widened: false,
            access,
            borrower,
            props,
            end: None,
        })
    }

    /// Lets `borrower`, which [is](Borrower::is) the loan's, queue more work on the same terms as
    /// [`new`](Self::new).
    pub(super) fn renew(&mut self, bytes: &Range<u64>, borrower: Borrower) -> Result<()> {
        // The handle may by now name a new stream, or a new thread's, which is not behind the loan's
        // earlier work. The event stands for that work only if cudarc has recorded it.
        let is_new_thread = borrower.thread_number != self.borrower.thread_number;
        if is_new_thread && borrower.is_eventless && self.access == Access::Write {
            self.fence()?.hold_back(borrower.stream())?;
        }
        extend_event(borrower.stream(), self.props.handle())?;
        self.is_widened |= self.bytes != *bytes;
        self.bytes = self.bytes.start.min(bytes.start)..self.bytes.end.max(bytes.end);
        self.borrower = borrower;
        Ok(())
    }

    pub(super) fn conflicts(&self, bytes: &Range<u64>, access: Access) -> bool {
        self.access.max(access) == Access::Write
            && self.bytes.start.max(bytes.start) < self.bytes.end.min(bytes.end)
    }

    /// Whether a conflicting borrow of `bytes` proves that all the loan's borrows are over.
    pub(super) fn is_ended_by(&self, bytes: &Range<u64>) -> bool {
        match self.is_widened {
            true => bytes.start <= self.bytes.start && self.bytes.end <= bytes.end,
            false => self.conflicts(bytes, Access::Write),
        }
    }

    /// A fence behind the work so far, if that takes no driver call.
    pub(super) fn known_fence(&self) -> Option<Fence> {
        let by_event = || Fence::of_foreign(self.borrower.gpu, self.props.clone());
        (self.end.clone()).or_else(|| (!self.borrower.is_eventless).then(by_event))
    }

    /// A fence behind the work so far.
    pub(super) fn fence(&self) -> Result<Fence> {
        match self.known_fence() {
            Some(fence) => Ok(fence),
            None => stream::fence_foreign(self.borrower.gpu, Stream::DEFAULT)
                .map(|fence| fence.unwrap_or_else(Fence::passed)),
        }
    }
}
