//! `Queue` and its state. Its public calls are in the layer of that name.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use crossbeam::atomic::AtomicCell;
use cudarc::driver::CudaStream;

use super::dma;
use super::off_stream::OffStream;
use super::staging::{MOST_BACKLOG, SLOTS};
use crate::base::lock;
use crate::gpu::{Backlog, Call, Fence, Inspector, Stream};
use crate::heap::Scope;
use crate::{Path, Result};

/// With more pinned bytes than this in a queue's slots, the next copy waits for the oldest.
const MOST_SLOT_BYTES: usize = 32 << 20;
/// A queue's room is counted in slot bytes. Any copy takes this much of it, because the driver makes
/// callers wait once a stream holds about a thousand operations.
const LEAST_ROOM: usize = MOST_SLOT_BYTES / 256;

/// An ordered line of GPU work on one cudarc stream. Clones are the same queue.
///
/// ```
/// # cuheap_test::init!();
/// let queue = cuheap::Queue::open(0)?;
/// let on_gpu = queue.upload(&vec![1.0f32; 1 << 20])?;
/// let back: Vec<f32> = queue.download(&on_gpu)?;
/// # Ok::<(), cuheap::Error>(())
/// ```
///
/// No call changes the calling thread's current context.
///
/// # Errors
/// Besides the errors that it lists, any call that queues work or waits can fail with
/// [`Capturing`](crate::ErrorKind::Capturing) while a graph is being captured on its stream, with
/// [`NoDriver`](crate::ErrorKind::NoDriver) in a forked child, and with the driver's own error,
/// which may be that of earlier work. A call that fails leaves nothing running.
#[derive(Clone)]
pub struct Queue(Arc<Inner>);

struct Inner {
    stream: Arc<Stream>,
    last_path: AtomicCell<Option<Path>>,
    /// One stream for each chunk of a lane, for streamed copies.
    chunk_streams: OnceLock<Vec<Stream>>,
    /// For filling new slices while `stream` is busy. It never waits for another.
    fill_stream: OnceLock<Stream>,
    /// For the kernels of packed copies.
    urgent_stream: OnceLock<Stream>,
    off_stream: OffStream,
    /// Copies that have pinned memory of their own, by its size.
    slots: Mutex<Backlog>,
    /// The latest queued copies, by the room that they take.
    latest: Mutex<Backlog>,
}

impl Queue {
    pub(crate) fn new(stream: Arc<CudaStream>) -> Self {
        let _own = Scope::for_own_state();
        let stream = Stream::wrap(stream);
        dma::load_kernel_if_idle(&stream);
        Self(Arc::new(Inner {
            stream,
            last_path: AtomicCell::new(None),
            chunk_streams: OnceLock::new(),
            fill_stream: OnceLock::new(),
            urgent_stream: OnceLock::new(),
            off_stream: OffStream::default(),
            slots: Mutex::default(),
            latest: Mutex::default(),
        }))
    }

    /// The path of the latest copy on this queue.
    pub fn last_path(&self) -> Option<Path> {
        self.0.last_path.load()
    }

    /// The stream that its work is on.
    #[inline]
    pub(crate) fn home(&self) -> &Arc<Stream> {
        &self.0.stream
    }

    #[inline]
    #[track_caller]
    pub(crate) fn call(&self) -> Result<Call<'_>> {
        Call::begin(self.home())
    }

    #[inline]
    pub(crate) fn inspector(&self) -> Result<&'static Inspector> {
        Inspector::get(self.home().gpu())
    }

    /// Runs `fill`, which makes a slice whose contents depend on no queued work.
    ///
    /// The default stream must wait for a new slice of an opened queue. Were it filled behind that
    /// queue's other work, all users of the default stream would wait for that work too.
    #[inline]
    #[track_caller]
    pub(crate) fn call_for_new_slice<R>(&self, fill: impl FnOnce(&Call) -> Result<R>) -> Result<R> {
        let (call, home) = (self.call()?, self.home());
        if !home.is_opened() || home.is_idle()? {
            return fill(&call);
        }
        let aside = get_or_try_init(&self.0.fill_stream, || Stream::create(home.gpu()))?;
        let slice = fill(&Call::begin(aside)?)?;
        home.wait_for(&aside.fence()?).map(|()| slice)
    }

    pub(super) fn note_path(&self, path: Path) {
        self.0.last_path.store(Some(path));
    }

    pub(crate) fn off_stream(&self) -> &OffStream {
        &self.0.off_stream
    }

    /// Counts a queued copy until `fence` passes, and slows a caller that gets far ahead. The copy has
    /// `slot_bytes` of pinned memory of its own, and may have a lane.
    #[inline]
    pub(super) fn pace(&self, fence: &Fence, slot_bytes: usize, has_lane: bool) {
        if slot_bytes > 0 {
            let mut slots = lock(&self.0.slots);
            slots.shrink_to(MOST_SLOT_BYTES);
            slots.push(fence.clone(), slot_bytes);
        }
        let room = match has_lane {
            true => MOST_SLOT_BYTES / MOST_BACKLOG,
            false => LEAST_ROOM,
        };
        let mut latest = lock(&self.0.latest);
        latest.push(fence.clone(), room.max(slot_bytes));
        latest.keep_latest(MOST_SLOT_BYTES);
    }

    /// The copy that must end next for the queue to have room, or None if it has room.
    pub(crate) fn oldest_in_the_way(&self) -> Option<Fence> {
        lock(&self.0.latest).oldest_if_at_least(MOST_SLOT_BYTES)
    }

    /// The context must be current.
    pub(super) fn urgent_stream(&self) -> Result<&Stream> {
        get_or_try_init(&self.0.urgent_stream, || Stream::create_urgent(self.home()))
    }

    /// The context must be current.
    pub(super) fn chunk_streams(&self) -> Result<&Vec<Stream>> {
        let create = |_| Stream::create(self.home().gpu());
        get_or_try_init(&self.0.chunk_streams, || (0..SLOTS).map(create).collect())
    }
}

fn get_or_try_init<T>(cell: &OnceLock<T>, init: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => init().map(|value| cell.get_or_init(|| value)),
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stream, ordinal) = (self.home().raw(), self.home().gpu().ordinal());
        write!(f, "Queue(stream {stream:p} on GPU {ordinal})")
    }
}
