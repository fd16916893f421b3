//! Large asynchronous downloads to pageable memory.
//!
//! Queueing every chunk of a gigabyte would take the caller most of a millisecond, and hold up the
//! stream until the last had crossed the link. A copy within the GPU is fifty times quicker than the
//! link, so the stream makes one, and another thread downloads that.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::call::Call;
use super::dma::{self, Held};
use super::execute::stage_and_wait;
use super::path::Path;
use super::plan::{Leg, Plan, Span};
use super::shape::{Direction, Shape, Tape};
use crate::buffer::DeviceMemory;
use crate::order::{Access, Fence, PerGpu, Stream, Work, unless_exiting, watcher};
use crate::{ErrorKind, Result, driver};

const THRESHOLD: usize = 128 << 20;
/// Snapshots take no more than one part in this many of a GPU's memory.
const SHARE: usize = 16;

/// The bytes that snapshots may still take on each GPU.
static ALLOWANCE: PerGpu<AtomicUsize> = PerGpu::new();

struct Claim(&'static AtomicUsize, usize);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.fetch_add(self.1, Ordering::Relaxed);
    }
}

pub(super) struct Snapshot {
    memory: DeviceMemory,
    taken: Fence,
    destination: u64,
    _claim: Claim,
}

/// Queues a snapshot of the plan's source, if the plan is such a download and there is room.
pub(super) fn take(call: &Call, plan: &Plan) -> Result<Option<Snapshot>> {
    let (
        Span::Link(Direction::Down),
        [
            Leg {
                path: Path::Pageable,
                shape,
            },
        ],
    ) = (plan.span, &plan.legs[..])
    else {
        return Ok(None);
    };
    let Some(run) = shape.contiguous().filter(|run| run.len >= THRESHOLD) else {
        return Ok(None);
    };
    let stream = call.stream();
    let allowance = ALLOWANCE.get_or_try_init(stream.gpu(), || {
        Ok((cudarc::driver::result::mem_get_info()?.1 / SHARE).into())
    })?;
    let claim = |left: usize| left.checked_sub(run.len);
    if (allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim)).is_err() {
        return Ok(None);
    }
    let _claim = Claim(allowance, run.len);
    let memory = match DeviceMemory::new::<u8>(stream, run.len) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(None),
        memory => memory?,
    };
    let within_gpu = Shape::single(run.src, memory.bytes().start, run.len);
    // SAFETY: the source is the call's, and the copy is recorded in both ends or waited for.
    let queued = unsafe { dma::direct(stream, &within_gpu, &mut Held::default()) };
    let taken =
        (queued.and_then(|()| stream.fence())).inspect_err(|_| drop(stream.synchronize()))?;
    let uses = memory.region::<u8>(0, run.len).uses;
    uses.add(memory.bytes(), Access::Write, Work::Fenced(taken.clone()));
    let destination = run.dst;
    Ok(Some(Snapshot {
        memory,
        taken,
        destination,
        _claim,
    }))
}

impl Snapshot {
    /// Passes when the source is no longer needed.
    pub(super) fn taken(&self) -> &Fence {
        &self.taken
    }

    /// Starts the download.
    ///
    /// # Safety
    /// The destination stays valid, and otherwise untouched, until the fence has ended.
    pub(super) unsafe fn download(self) -> Fence {
        let fence = Fence::on_host();
        let done = fence.clone();
        watcher::after(self.taken.clone(), move || {
            watcher::errand(move || {
                let _permit = driver::permit();
                // SAFETY: by the caller's promise.
                let outcome = unless_exiting(|| unsafe { self.stage() }).flatten();
                drop(self);
                done.open(outcome);
            });
        });
        fence
    }

    /// # Safety
    /// As for [`download`](Self::download).
    unsafe fn stage(&self) -> Result<()> {
        self.taken.wait()?;
        let (gpu, bytes) = (self.memory.home().gpu(), self.memory.bytes());
        let _bound = gpu.bind()?;
        let stream = Stream::create(gpu)?;
        let len = (bytes.end - bytes.start) as usize;
        let tape = Tape::new(Shape::single(bytes.start, self.destination, len));
        // SAFETY: by the caller's promise, and the wait below outlasts the copy.
        let staged = unsafe { stage_and_wait(&stream, &tape, Direction::Down) };
        staged.and(stream.synchronize())
    }
}
