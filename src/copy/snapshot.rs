//! Large asynchronous downloads to pageable memory.
//!
//! Queueing every chunk of a gigabyte would take the caller most of a millisecond, and hold up the
//! stream until the last had crossed the link. A copy within the GPU is fifty times quicker than the
//! link, so the stream makes one, and a background job downloads that.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::result;

use super::dma;
use super::shape::{Direction, Shape, Tape};
use super::staging;
use crate::error::Named;
use crate::gpu::{Call, DeviceMemory, Ending, Fence, Gpu, PerGpu, Stream, watcher};
use crate::{ErrorKind, Result, driver};

/// Snapshots take no more than one part in this many of a GPU's memory.
const SHARE: usize = 16;

/// The bytes that snapshots may still take on each GPU.
static ALLOWANCE: PerGpu<AtomicUsize> = PerGpu::new();

/// The most memory that copies may borrow on `gpu`, which must be current.
pub(super) fn most_spare(gpu: &'static Gpu) -> Result<usize> {
    static MOST: PerGpu<usize> = PerGpu::new();
    let ask = || Ok(result::mem_get_info().named("cuMemGetInfo")?.1 / SHARE);
    MOST.get_or_try_init(gpu, ask).copied()
}

/// Bytes taken from an allowance until this is dropped.
struct Allowed(&'static AtomicUsize, usize);

impl Drop for Allowed {
    fn drop(&mut self) {
        self.0.fetch_add(self.1, Ordering::Relaxed);
    }
}

pub(super) struct Snapshot {
    memory: DeviceMemory,
    destination: u64,
    downloaded: Fence,
    allowed: Allowed,
}

impl Snapshot {
    /// Queues a snapshot of the source of `shape`, which is one run, if there is room for it.
    ///
    /// # Safety
    /// The source stays valid, and the snapshot alive, until `stream` has passed this point.
    pub(super) unsafe fn take(stream: &Arc<Stream>, shape: &Shape) -> Result<Option<Self>> {
        let run = shape.contiguous().expect("only one run is snapshot");
        let most = most_spare(stream.gpu())?;
        let allowance = ALLOWANCE.get_or_init(stream.gpu(), || most.into());
        let take = |left: usize| left.checked_sub(run.len);
        if (allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take)).is_err() {
            return Ok(None);
        }
        let allowed = Allowed(allowance, run.len);
        let memory = match DeviceMemory::without_evicting(stream, run.len) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(None),
            memory => memory?,
        };
        let within_gpu = Shape::single(run.src, memory.bytes().start, run.len);
        // SAFETY: the caller keeps both ends until the stream has passed.
        unsafe { dma::by_copy_engine(stream, &within_gpu) }?;
        Ok(Some(Self {
            memory,
            destination: run.dst,
            downloaded: Fence::on_host(),
            allowed,
        }))
    }

    /// Passes when the destination has the bytes.
    pub(super) fn downloaded(&self) -> &Fence {
        &self.downloaded
    }

    /// Starts the download once the snapshot has been `taken`, and gives its fence.
    ///
    /// # Safety
    /// The destination stays valid, and otherwise untouched, until that fence has ended.
    pub(super) unsafe fn download(self, taken: Fence) -> Fence {
        let fence = self.downloaded.clone();
        watcher::after(&taken.clone(), move || {
            watcher::in_background(move || {
                let (_permit, downloaded) = (driver::permit(), self.downloaded.clone());
                // SAFETY: the fence that keeps the destination is opened only afterwards.
                let stage = || taken.wait().and_then(|()| unsafe { self.stage() });
                let outcome = driver::unless_exiting(stage).and_then(|staged| staged);
                self.memory.free_unused();
                drop(self.allowed);
                downloaded.open(outcome);
            });
        });
        fence
    }

    /// # Safety
    /// The destination is valid, and this call's alone.
    unsafe fn stage(&self) -> Result<()> {
        let (gpu, size) = (self.memory.home().gpu(), self.allowed.1);
        let stream = gpu.bind().and_then(|_bound| Stream::create(gpu))?;
        let source = self.memory.range::<u8>(0, size);
        let tape = Tape::new(Shape::single(source.address, self.destination, size));
        let copy = |stream: &Stream| {
            // SAFETY: both ends outlive this call, which waits for the copy.
            unsafe { staging::copy_and_wait(stream, &tape, Direction::Down) }?;
            Ok(Ending::Ended.into())
        };
        Call::begin(&stream)?.submit(&[source], copy).map(drop)
    }
}
