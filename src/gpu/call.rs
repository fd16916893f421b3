//! One public call, and the one way in which it queues work.

use std::panic::Location;

use cudarc::driver::sys;

use super::context::Bound;
use super::fence::Fence;
use super::observe::{Note, Stopwatch};
use super::range::{ByteRange, Tracker};
use super::stream::{self, Stream};
use crate::error::Named;
use crate::profile::{Activity, Cause};
use crate::{Result, driver};

/// While it lives, the stream's context is current, and the stream is known not to be capturing.
pub(crate) struct Call<'s> {
    stream: &'s Stream,
    site: &'static Location<'static>,
    cause: Cause,
    _bound: Bound,
}

/// What the closure of [`Call::submit`] has done.
pub(crate) struct Work {
    pub(crate) ending: Ending,
    /// What the profile shows for it, if anything.
    pub(crate) note: Option<Note>,
}

/// How a submission returns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ending {
    /// The work has ended already.
    Ended,
    /// It goes on, and the trackers of its ranges remember it.
    Tracked,
    /// The same, and the caller gets its fence, with which to keep anything else that it uses.
    Fenced,
    /// The submission waits for it.
    Awaited,
}

impl From<Ending> for Work {
    fn from(ending: Ending) -> Self {
        Self { ending, note: None }
    }
}

impl<'s> Call<'s> {
    #[inline]
    #[track_caller]
    pub(crate) fn begin(stream: &'s Stream) -> Result<Self> {
        let bound = stream.gpu().bind()?;
        stream::refuse_capture(
            stream.raw(),
            "the stream is capturing a CUDA graph, and this call waits for or keeps track of its \
             work; make it outside the capture, or capture `Queue::enqueue_copy` instead",
        )?;
        Ok(Self {
            stream,
            site: Location::caller(),
            cause: Cause::Explicit,
            _bound: bound,
        })
    }

    /// Makes the profile show this call's work under another line, and say why it was done.
    #[inline]
    pub(crate) fn on_behalf_of(self, site: &'static Location<'static>, cause: Cause) -> Self {
        Self {
            site,
            cause,
            ..self
        }
    }

    #[inline]
    pub(crate) fn stream(&self) -> &'s Stream {
        self.stream
    }

    /// The line of the user's program that made the call.
    pub(crate) fn site(&self) -> &'static Location<'static> {
        self.site
    }

    /// Runs `work`, which queues work on the stream that touches `ranges`, and keeps that work from
    /// every conflicting use of them, earlier or later. It gives a fence for [`Ending::Fenced`],
    /// unless the work has ended by then.
    ///
    /// This is the crate's safety rule. When it returns, the work has ended, or every range that has
    /// a tracker remembers it. After an error, nothing is still running.
    #[inline]
    pub(crate) fn submit(
        &self,
        ranges: &[ByteRange],
        work: impl FnOnce(&Stream) -> Result<Work>,
    ) -> Result<Option<Fence>> {
        self.order(ranges)?;
        let mut stopwatch = Stopwatch::start(self.stream);
        let submitted = work(self.stream).and_then(|Work { ending, note }| {
            stopwatch.stop(self.stream);
            let mut fence = None;
            let is_tracked = matches!(ending, Ending::Tracked | Ending::Fenced)
                && self.record(ranges, ending, &mut fence)?;
            if !is_tracked && ending != Ending::Ended {
                self.stream.synchronize()?;
            }
            if let Some(note) = note {
                stopwatch.report(self.stream, self.site, self.cause, note);
            }
            Ok(fence.filter(|_| is_tracked && ending == Ending::Fenced))
        });
        submitted.inspect_err(|_| drop(self.stream.synchronize()))
    }

    /// Puts the work that is queued next behind the earlier work that conflicts with `ranges`.
    #[inline]
    fn order(&self, ranges: &[ByteRange]) -> Result<()> {
        let mut followed = None;
        for range in ranges {
            match &range.tracker {
                Tracker::Borrowed | Tracker::Raw(_) => {}
                Tracker::Unified(_) => assert_eq!(range.size, 0, "it must be given a place first"),
                Tracker::HostBox(uses) | Tracker::DeviceBox(uses, _) => {
                    uses.order(self.stream, range.bytes(), range.access)?;
                }
                Tracker::Cudarc(slice) => slice.order(self.stream, range.access, &mut followed)?,
            }
        }
        Ok(())
    }

    /// Tells the trackers of `ranges` of the work that was just queued, and says whether all could
    /// take it. A fence is made only if it is needed.
    #[inline]
    fn record(
        &self,
        ranges: &[ByteRange],
        ending: Ending,
        fence: &mut Option<Fence>,
    ) -> Result<bool> {
        if ending == Ending::Fenced || ranges.iter().any(|range| range.uses().is_some()) {
            let fence = fence.insert(self.stream.fence()?);
            for range in ranges {
                (range.uses()).inspect(|uses| uses.add(range.bytes(), range.access, fence));
            }
        }
        let mut fence = || match fence {
            Some(fence) => Ok(fence.clone()),
            None => Ok(fence.insert(self.stream.fence()?).clone()),
        };
        for range in ranges {
            if let Tracker::Cudarc(slice) = &range.tracker
                && !slice.record(self.stream, &mut fence)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Queues a fill of `range`, which is device memory, with zeros.
    pub(crate) fn fill_with_zeros(&self, range: ByteRange) -> Result<()> {
        let fill = |stream: &Stream| {
            if range.size > 0 {
                // SAFETY: device memory has a tracker, which keeps it until the fill has ended.
                unsafe { sys::cuMemsetD8Async(range.address, 0, range.size, stream.raw()) }
                    .named("cuMemsetD8Async")?;
            }
            Ok(Ending::Tracked.into())
        };
        self.submit(&[range], fill).map(drop)
    }

    /// Queues a move of `range`, which is managed memory, to the GPU `to`, or to the host for None.
    /// The inner error is the driver's refusal, which harms nothing.
    pub(crate) fn prefetch(&self, range: ByteRange, to: Option<usize>) -> Result<Result<()>> {
        let mut queued = Ok(());
        self.submit(&[range], |stream| {
            queued = driver::prefetch(range.address as usize, range.size, to, stream.raw());
            // It changes no byte, so it may outlast a borrow.
            let ending = Ending::Tracked;
            let note = (queued.is_ok()).then(|| Note::new(Activity::Prefetch, range.size));
            Ok(Work { ending, note })
        })?;
        Ok(queued)
    }
}
