//! Times submitted work for the profile.

use std::panic::Location;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};

use super::context::Gpu;
use super::fence::{Fence, record_event};
use super::per_gpu::PerGpu;
use super::stream::Stream;
use super::watcher;
use crate::base::lock;
use crate::error::Named;
use crate::profile::{self, Activity, Cause, Sample, Timer};
use crate::{Path, Result, driver};

/// The driver gives the time between events as an `f32`, which is exact enough for this long.
const ANCHOR_LIFE: Duration = Duration::from_secs(1);

/// What the profile shows for a piece of work.
pub(crate) struct Note {
    pub(crate) activity: Activity,
    pub(crate) bytes: usize,
    /// For a copy.
    pub(crate) path: Option<Path>,
    /// For a contiguous upload from memory, the host address.
    pub(crate) source: Option<u64>,
    pub(crate) clock: Clock,
}

/// Where a piece of work ends.
pub(crate) enum Clock {
    Stream,
    /// On the calling thread, where it also began.
    Caller,
    /// On another thread, which opens this fence.
    Background(Fence),
}

impl Note {
    #[inline]
    pub(crate) fn new(activity: Activity, bytes: usize) -> Self {
        Self {
            activity,
            bytes,
            path: None,
            source: None,
            clock: Clock::Stream,
        }
    }
}

/// Times some work. It is empty while the profile is off.
pub(super) struct Stopwatch(Option<Box<Times>>);

struct Times {
    /// `None` if the driver refused. The work is then counted, and not timed.
    start: Option<(Stamp, Arc<Anchor>)>,
    end: Option<Stamp>,
    start_on_host: Instant,
}

impl Stopwatch {
    /// Starts timing what is queued next on `stream`, whose context must be current.
    #[inline]
    pub(super) fn start(stream: &Stream) -> Self {
        #[cold]
        fn start_now(stream: &Stream) -> Box<Times> {
            let anchor = Anchor::of(stream.gpu());
            Box::new(Times {
                start: (anchor.and_then(|anchor| Ok((Stamp::record(stream)?, anchor)))).ok(),
                end: None,
                start_on_host: Instant::now(),
            })
        }
        Self(profile::is_on().then(|| start_now(stream)))
    }

    #[inline]
    pub(super) fn stop(&mut self, stream: &Stream) {
        if let Some(times) = &mut self.0 {
            times.end = Stamp::record(stream).ok();
        }
    }

    #[inline]
    pub(super) fn report(
        self,
        stream: &Stream,
        site: &'static Location<'static>,
        cause: Cause,
        note: Note,
    ) {
        let Some(times) = self.0 else { return };
        let sample = Sample {
            site,
            activity: note.activity,
            // A launch is the cause of its implicit copies, and is itself explicit.
            cause: match note.activity {
                Activity::Launch => Cause::Explicit,
                _ => cause,
            },
            bytes: note.bytes,
            path: note.path,
            source: note.source,
            gpu: stream.gpu().ordinal(),
            stream: matches!(note.clock, Clock::Stream).then(|| stream.raw() as usize),
        };
        profile::record(&sample, times.into_timer(note.clock));
    }
}

impl Times {
    #[cold]
    fn into_timer(self, clock: Clock) -> Timer {
        match clock {
            Clock::Caller => {
                let span = self.start_on_host..Instant::now();
                Box::new(move || Poll::Ready(Some(span.clone())))
            }
            Clock::Stream => Box::new(move || {
                let (Some((start, anchor)), Some(end)) = (&self.start, &self.end) else {
                    return Poll::Ready(None);
                };
                end.since(start).map(|time| {
                    let began = anchor.time_of(start)?;
                    Some(began..began + time?)
                })
            }),
            Clock::Background(fence) => {
                let end = Arc::new(OnceLock::new());
                let slot = end.clone();
                watcher::after(&fence, move || _ = slot.set(Instant::now()));
                Box::new(move || match (end.get(), &self.start) {
                    (None, Some(_)) if fence.poll().is_ok() => Poll::Pending,
                    (Some(&end), Some((start, anchor))) => {
                        Poll::Ready(anchor.time_of(start).map(|start| start..end))
                    }
                    _ => Poll::Ready(None),
                })
            }
        }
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
        let event =
            result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).named("cuEventCreate")?;
        let stamp = Self {
            event: event as usize,
            gpu: stream.gpu(),
        };
        record_event(stream.raw(), event).map(|()| stamp)
    }

    fn raw(&self) -> sys::CUevent {
        self.event as sys::CUevent
    }

    /// The time from `earlier` to this, once both have been reached; `None` after an error.
    fn since(&self, earlier: &Self) -> Poll<Option<Duration>> {
        let Ok(_bound) = self.gpu.bind() else {
            return Poll::Ready(None);
        };
        let (Some(elapsed), mut milliseconds) = (driver::elapsed_time(), 0.0) else {
            return Poll::Ready(None);
        };
        // SAFETY: both events are alive, and the result is valid for writing.
        match unsafe { elapsed(&mut milliseconds, earlier.raw().cast(), self.raw().cast()) } {
            0 => Poll::Ready(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).ok()),
            code if code == sys::CUresult::CUDA_ERROR_NOT_READY as u32 => Poll::Pending,
            _ => Poll::Ready(None),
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
        let mut latest = lock(LATEST.get_or_init(gpu, Mutex::default));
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
