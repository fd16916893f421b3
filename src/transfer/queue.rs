//! `Queue` itself. Its copies are in `api`.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use crossbeam::atomic::AtomicCell;
use cudarc::driver::{CudaContext, CudaStream};

use super::call::Call;
use super::path::Path;
use super::staging::SLOTS;
use crate::order::{Fence, Gpu, Stream, lock};
use crate::{Result, driver};

/// With more pinned bytes than this in a queue's small copies, the next waits for the oldest.
const MOST_SMALL_BYTES: usize = 32 << 20;

/// An ordered line of GPU work on one cudarc stream. Clones are the same queue.
///
/// ```no_run
/// let queue = cuheap::Queue::open(0)?;
/// let on_gpu = queue.upload(&vec![1.0f32; 1 << 20])?;
/// let back: Vec<f32> = queue.download(&on_gpu)?;
/// # Ok::<(), cuheap::Error>(())
/// ```
///
/// No call changes the calling thread's current context.
#[derive(Clone)]
pub struct Queue(Arc<Inner>);

struct Inner {
    stream: Arc<Stream>,
    /// Whether `open` made it, so that its cudarc context is not the program's own.
    opened: bool,
    creator: ThreadId,
    last_path: AtomicCell<Option<Path>>,
    /// One stream for each slot of an asynchronous staged copy.
    side_streams: OnceLock<Vec<Stream>>,
    /// Downloads that are finishing on other threads, and those that failed there.
    errands: Mutex<Vec<Fence>>,
    small_copies: Mutex<SmallCopies>,
}

/// Asynchronous copies that have pinned memory of their own, outside the ring.
#[derive(Default)]
struct SmallCopies {
    /// Oldest first, each with its part of `bytes`.
    unfinished: VecDeque<(Fence, usize)>,
    bytes: usize,
}

impl Queue {
    /// A queue on a new stream of GPU `ordinal`.
    ///
    /// If the program already has a stream from cudarc or candle, use `Queue::from` on it. A queue
    /// made here cannot see the work of other contexts' streams, so before it copies a cudarc slice
    /// in a blocking call, it waits for the whole GPU.
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::on_new_stream(Gpu::open(ordinal)?.context(), true)
    }

    /// Another queue, on a new stream of the same context, whose work can overlap this one's.
    pub fn sibling(&self) -> Result<Self> {
        Self::on_new_stream(self.context(), self.0.opened)
    }

    fn on_new_stream(context: &Arc<CudaContext>, opened: bool) -> Result<Self> {
        let _bound = Gpu::of(context).bind()?;
        Ok(Self::new(context.new_stream()?, opened))
    }

    fn new(stream: Arc<CudaStream>, opened: bool) -> Self {
        Self(Arc::new(Inner {
            stream: Stream::wrap(stream),
            opened,
            creator: thread::current().id(),
            last_path: AtomicCell::new(None),
            side_streams: OnceLock::new(),
            errands: Mutex::default(),
            small_copies: Mutex::default(),
        }))
    }

    /// The cudarc stream. Work put on it comes after everything queued here so far.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream.cudarc()
    }

    /// The cudarc context, for loading modules.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream().context()
    }

    /// The GPU that it runs on.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    /// The path of the latest copy on this queue.
    pub fn last_path(&self) -> Option<Path> {
        self.0.last_path.load()
    }

    /// Waits for all the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        let call = Call::begin(self)?;
        let errands = lock(&self.0.errands).clone();
        let outcome = call.stream().synchronize().and(Fence::wait_all(&errands));
        lock(&self.0.errands).retain(|fence| fence.poll() == Ok(false));
        outcome
    }

    /// Whether all the work queued so far has ended.
    pub fn is_idle(&self) -> Result<bool> {
        let mut idle = Call::begin(self)?.stream().is_idle()?;
        for errand in lock(&self.0.errands).iter() {
            idle &= errand.poll()?;
        }
        Ok(idle)
    }

    /// Puts this queue's later work behind all that `other` has queued so far. The host does not
    /// wait.
    pub fn wait_for(&self, other: &Queue) -> Result<()> {
        // Not nested: the inner call would take the outer one's context for the program's own.
        let fence = Call::begin(other)?.stream().fence()?;
        Call::begin(self)?.stream().wait_for(&fence)
    }

    pub(crate) fn line(&self) -> &Arc<Stream> {
        &self.0.stream
    }

    pub(super) fn is_opened(&self) -> bool {
        self.0.opened
    }

    pub(super) fn was_made_on_this_thread(&self) -> bool {
        self.0.creator == thread::current().id()
    }

    pub(super) fn note_path(&self, path: Path) {
        self.0.last_path.store(Some(path));
    }

    pub(super) fn note_errand(&self, fence: Fence) {
        let mut errands = lock(&self.0.errands);
        errands.retain(|errand| !errand.has_passed());
        errands.push(fence);
    }

    /// Counts `bytes` as pinned until `fence` passes, and slows a caller that gets far ahead.
    pub(super) fn pace(&self, fence: Fence, bytes: usize) {
        let copies = &mut *lock(&self.0.small_copies);
        copies.unfinished.push_back((fence, bytes));
        copies.bytes += bytes;
        while let Some((oldest, bytes)) = copies.unfinished.front()
            && (oldest.has_passed() || copies.bytes > MOST_SMALL_BYTES)
        {
            // A failure is for that copy's own handle to report.
            let _ = oldest.wait();
            copies.bytes -= bytes;
            copies.unfinished.pop_front();
        }
    }

    /// The context must be current.
    pub(super) fn side_streams(&self) -> Result<&[Stream]> {
        if let Some(streams) = self.0.side_streams.get() {
            return Ok(streams);
        }
        let streams = (0..SLOTS).map(|_| Stream::create(self.line().gpu()));
        let streams = streams.collect::<Result<_>>()?;
        Ok(self.0.side_streams.get_or_init(|| streams))
    }
}

/// A queue on a stream that the program already has: default, per-thread or created.
impl From<Arc<CudaStream>> for Queue {
    fn from(stream: Arc<CudaStream>) -> Self {
        // The stream shows that there is a driver. This arms the hooks for exit and fork.
        let _ = driver::start();
        Self::new(stream, false)
    }
}

impl From<&Arc<CudaStream>> for Queue {
    fn from(stream: &Arc<CudaStream>) -> Self {
        stream.clone().into()
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stream, ordinal) = (self.line().raw(), self.ordinal());
        write!(f, "Queue(stream {stream:p} on GPU {ordinal})")
    }
}
