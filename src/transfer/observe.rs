//! Tells the counters and the profile of each copy, launch and prefetch.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};

use super::call::Call;
use super::end::End;
use super::path::Path;
use super::plan::{Plan, Span};
use super::shape::Direction;
use crate::Result;
use crate::counters::TRANSFERS;
use crate::order::{Fence, Gpu, PerGpu, Stream, lock, watcher};
use crate::profile::{self, Activity, Cause, Sample, Timer};

/// The driver gives the time between events as an `f32`, which is exact enough for this long.
const ANCHOR_LIFE: Duration = Duration::from_secs(1);

/// The start of some work. It is empty while the profile is off.
pub(crate) struct Stopwatch(Option<Box<Start>>);

struct Start {
    /// `None` if the driver refused. The work is then counted, and not timed.
    on_gpu: Option<(Stamp, Arc<Anchor>)>,
    on_host: Instant,
}

/// Starts timing what `call` queues next, which must already be ordered after earlier work.
#[inline]
pub(crate) fn start(call: &Call) -> Stopwatch {
    #[cold]
    fn start_now(stream: &Stream) -> Box<Start> {
        let anchor = Anchor::of(stream.gpu());
        let on_gpu = anchor
            .and_then(|anchor| Ok((Stamp::record(stream)?, anchor)))
            .ok();
        Box::new(Start {
            on_gpu,
            on_host: Instant::now(),
        })
    }
    Stopwatch(profile::is_on().then(|| start_now(call.stream())))
}

/// Notes a copy that has been carried out, or is queued before `fence`. `src` is `None` for a file.
#[inline]
pub(super) fn note(
    call: &Call,
    watch: Stopwatch,
    src: Option<&End>,
    plan: &Plan,
    fence: Option<&Fence>,
) {
    let path = plan.path();
    call.queue().note_path(path);
    for leg in &plan.legs {
        TRANSFERS.record(leg.path.route(), leg.shape.size());
    }
    if let Some(start) = watch.0.filter(|_| path != Path::Empty) {
        record_copy(call, *start, src, plan, fence);
    }
}

#[cold]
fn record_copy(call: &Call, start: Start, src: Option<&End>, plan: &Plan, fence: Option<&Fence>) {
    let (path, bytes) = (
        plan.path(),
        plan.legs.iter().map(|leg| leg.shape.size()).sum(),
    );
    let activity = match plan.span {
        Span::Link(Direction::Up) => Activity::Upload,
        Span::Link(Direction::Down) => Activity::Download,
        Span::Host | Span::Device { .. } => Activity::Copy,
    };
    let src = src.filter(|src| activity == Activity::Upload && src.size == bytes);
    let mut sample = Sample {
        path: Some((path.route(), path.reason(), &path)),
        source: src.map(|src| src.address),
        ..sample(call, activity, bytes)
    };
    let timer: Timer = match (fence, plan.span) {
        (None, Span::Host) => {
            sample.stream = None;
            let span = start.on_host..Instant::now();
            Box::new(move || Poll::Ready(Some(span.clone())))
        }
        (Some(fence), _) if !fence.is_event() => {
            sample.stream = None;
            start.until_host_fence(fence)
        }
        _ => start.until_now(call.stream()),
    };
    profile::record(&sample, timer);
}

/// Notes the kernel that `call` has just queued.
#[inline]
pub(crate) fn note_kernel(call: &Call, watch: Stopwatch) {
    if let Some(start) = watch.0 {
        let sample = Sample {
            cause: Cause::Explicit,
            ..sample(call, Activity::Launch, 0)
        };
        profile::record(&sample, start.until_now(call.stream()));
    }
}

/// Notes the prefetch that `call` has just queued.
pub(crate) fn note_prefetch(call: &Call, watch: Stopwatch, bytes: usize) {
    if let Some(start) = watch.0 {
        profile::record(
            &sample(call, Activity::Prefetch, bytes),
            start.until_now(call.stream()),
        );
    }
}

fn sample(call: &Call, activity: Activity, bytes: usize) -> Sample<'static> {
    Sample {
        site: call.site(),
        activity,
        cause: call.cause(),
        bytes,
        path: None,
        source: None,
        gpu: call.stream().gpu().ordinal(),
        stream: Some(call.stream().raw() as usize),
    }
}

impl Start {
    /// Times the work up to this point of `stream`.
    fn until_now(self, stream: &Stream) -> Timer {
        let end = Stamp::record(stream).ok();
        Box::new(move || {
            let (Some((start, anchor)), Some(end)) = (&self.on_gpu, &end) else {
                return Poll::Ready(None);
            };
            end.since(start).map(|time| {
                let began = anchor.time_of(start)?;
                Some(began..began + time?)
            })
        })
    }

    fn until_host_fence(self, fence: &Fence) -> Timer {
        let end = Arc::new(OnceLock::new());
        let (slot, fence) = (end.clone(), fence.clone());
        watcher::after(fence.clone(), move || _ = slot.set(Instant::now()));
        Box::new(move || match (end.get(), &self.on_gpu) {
            (None, Some(_)) if fence.poll().is_ok() => Poll::Pending,
            (Some(&end), Some((start, anchor))) => {
                Poll::Ready(anchor.time_of(start).map(|start| Range { start, end }))
            }
            _ => Poll::Ready(None),
        })
    }
}

/// An event that keeps time, as those of fences do not.
struct Stamp {
    event: usize,
    gpu: &'static Gpu,
}

impl Stamp {
    /// The stream's context must be current.
    fn record(stream: &Stream) -> Result<Self> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        let stamp = Self {
            event: event as usize,
            gpu: stream.gpu(),
        };
        // SAFETY: both handles are alive and of one context.
        unsafe { result::event::record(event, stream.raw()) }?;
        Ok(stamp)
    }

    fn raw(&self) -> sys::CUevent {
        self.event as sys::CUevent
    }

    /// The time from `earlier` to this, once both have been reached; `None` after an error.
    fn since(&self, earlier: &Self) -> Poll<Option<Duration>> {
        let Ok(_bound) = self.gpu.bind() else {
            return Poll::Ready(None);
        };
        // SAFETY: both events are alive.
        match unsafe { result::event::elapsed(earlier.raw(), self.raw()) } {
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NOT_READY => Poll::Pending,
            milliseconds => Poll::Ready(
                milliseconds
                    .ok()
                    .and_then(|ms| Duration::try_from_secs_f64(f64::from(ms) / 1e3).ok()),
            ),
        }
    }
}

impl Drop for Stamp {
    fn drop(&mut self) {
        if let Ok(_bound) = self.gpu.bind() {
            // SAFETY: the event is alive, and not used again.
            let _ = unsafe { result::event::destroy(self.raw()) };
        }
    }
}

/// One moment by a GPU's clock and by the host's.
struct Anchor(Stamp, Instant);

impl Anchor {
    /// A recent anchor of `gpu`, which must be current.
    fn of(gpu: &'static Gpu) -> Result<Arc<Self>> {
        static LATEST: PerGpu<Mutex<Option<Arc<Anchor>>>> = PerGpu::new();
        let mut latest = lock(LATEST.get_or_try_init(gpu, || Ok(Mutex::default()))?);
        if let Some(anchor) = latest
            .as_ref()
            .filter(|anchor| anchor.1.elapsed() < ANCHOR_LIFE)
        {
            return Ok(anchor.clone());
        }
        let idle = Stream::idle(gpu)?;
        let stamp = Stamp::record(idle)?;
        idle.synchronize()?;
        Ok(latest.insert(Arc::new(Self(stamp, Instant::now()))).clone())
    }

    /// When `stamp`, which has been reached, was.
    fn time_of(&self, stamp: &Stamp) -> Option<Instant> {
        match stamp.since(&self.0) {
            Poll::Ready(Some(time)) => Some(self.1 + time),
            _ => None,
        }
    }
}
