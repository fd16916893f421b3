//! Carries out a plan.

use smallvec::SmallVec;

use super::call::Call;
use super::dma::{self, Held};
use super::end::{End, Keeper};
use super::path::{Path, STAGING_THRESHOLD, Timing};
use super::plan::{Leg, Plan, Span};
use super::shape::{Direction, Shape, Tape};
use super::staging::{self, Flow, HostEnd};
use super::{observe, snapshot};
use crate::order::{Fence, Stream, Work, watcher};
use crate::{Result, driver};

/// Smaller managed ranges are not worth a prefetch, which rounds out to their neighbours' pages.
const PREFETCH_THRESHOLD: usize = 64 << 10;

impl Call<'_> {
    /// Copies `shape` from `src` to `dst`, and waits. After an error, nothing is still running.
    ///
    /// # Safety
    /// The runs of `shape` lie in memory that is borrowed as `src` and `dst` say, and within these
    /// ends unless they are bare host memory.
    pub(crate) unsafe fn copy(&self, src: &End, dst: &End, shape: Shape) -> Result<()> {
        let mut plan = self.prepare(src, dst, shape, Timing::Blocking)?;
        let (mut held, watch) = (Held::default(), observe::start(self));
        let queued = plan.legs.iter_mut().try_for_each(|leg| {
            // SAFETY: by the caller's promise, and the wait below outlasts the copy.
            unsafe {
                self.run_leg(
                    leg,
                    plan.span,
                    Timing::Blocking,
                    &mut held,
                    &mut HostEnd::Shared,
                )
            }
        });
        match plan.span {
            Span::Host => queued?,
            _ => queued.and(self.stream().synchronize())?,
        }
        observe::note(self, watch, Some(src), &plan, None);
        Ok(())
    }

    /// Queues a copy of `shape` from `src` to `dst`. After an error, nothing is still running.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy). Bare host memory stays borrowed until the fence has ended.
    pub(crate) unsafe fn queue_copy(&self, src: &End, dst: &End, shape: Shape) -> Result<Fence> {
        let is_free_on_host = |end: &End| match end.keeper {
            Keeper::Box(uses, None) => !uses.may_conflict(end.access),
            _ => matches!(end.keeper, Keeper::Nobody),
        };
        if shape.size() < STAGING_THRESHOLD
            && is_free_on_host(src)
            && is_free_on_host(dst)
            && self.stream().is_idle()?
        {
            // SAFETY: by the caller's promise. Queueing this would take longer than doing it.
            return unsafe { self.copy(src, dst, shape) }.map(|()| Fence::passed());
        }
        let mut plan = self.prepare(src, dst, shape, Timing::Queued)?;
        let (mut held, watch) = (Held::default(), observe::start(self));
        let mut host = match (&src.keeper, &dst.keeper) {
            (Keeper::Nobody, _) | (_, Keeper::Nobody) => HostEnd::Exclusive(None),
            _ => HostEnd::Shared,
        };
        // SAFETY: by the caller's promise.
        let queued = unsafe { self.queue_plan(src, dst, &mut plan, &mut held, &mut host) };
        let fence = queued.inspect_err(|_| drop(self.stream().synchronize()))?;
        observe::note(self, watch, Some(src), &plan, Some(&fence));
        if !plan.leases.is_empty() {
            // Not a release, which a failure would leak: every later fork would wait for it.
            watcher::after(fence.clone(), move || drop(plan.leases));
        }
        let pinned = held.size();
        if pinned == 0 {
            return Ok(fence);
        }
        let fence = match host {
            HostEnd::Exclusive(Some(epilogue)) => fence.then(Box::new(move || {
                epilogue();
                drop(held);
            })),
            _ => {
                watcher::release_after(vec![Work::Fenced(fence.clone())], held);
                fence
            }
        };
        // The fence that frees the memory, so that waiting for it also runs any epilogue.
        self.queue().pace(fence.clone(), pinned);
        Ok(fence)
    }

    fn prepare(&self, src: &End, dst: &End, shape: Shape, timing: Timing) -> Result<Plan> {
        // Ordered first: a lease on twin memory holds up `fork`, so it should not span a wait.
        self.order([src, dst], timing)?;
        Plan::new(self.stream().gpu(), (src, dst), shape, timing)
    }

    /// # Safety
    /// As for [`queue_copy`](Self::queue_copy).
    unsafe fn queue_plan(
        &self,
        src: &End,
        dst: &End,
        plan: &mut Plan,
        held: &mut Held,
        host: &mut HostEnd,
    ) -> Result<Fence> {
        if let Some(snapshot) = snapshot::take(self, plan)? {
            self.record(src, snapshot.taken())?;
            // SAFETY: by the caller's promise, or by the record in `dst`.
            let fence = unsafe { snapshot.download() };
            self.queue().note_errand(fence.clone());
            return self.record(dst, &fence).map(|()| fence);
        }
        for leg in &mut plan.legs {
            // SAFETY: by the caller's promise, or by the records below.
            unsafe { self.run_leg(leg, plan.span, Timing::Queued, held, host) }?;
        }
        let fence = self.stream().fence()?;
        self.record(src, &fence)?;
        self.record(dst, &fence)?;
        Ok(fence)
    }

    /// # Safety
    /// The leg's memory stays valid, and `held` alive, until the stream has passed this point.
    unsafe fn run_leg(
        &self,
        leg: &mut Leg,
        span: Span,
        timing: Timing,
        held: &mut Held,
        host: &mut HostEnd,
    ) -> Result<()> {
        let stream = self.stream();
        let tape = || Tape::new(leg.shape.clone());
        // SAFETY: every arm only passes the caller's promise on.
        unsafe {
            match (span, leg.path) {
                (Span::Host, _) if timing == Timing::Blocking => staging::copy_on_host(&tape()),
                (Span::Host, _) => staging::queue_on_host(stream, tape())?,
                (Span::Device { src, dst }, Path::BetweenGpus) => {
                    dma::between_gpus(stream, &leg.shape, src, dst)?;
                }
                (Span::Link(direction), Path::Small) => {
                    dma::pageable(stream, &leg.shape, direction)?
                }
                (Span::Link(direction), Path::Pageable) => {
                    let queued = timing == Timing::Queued
                        && staging::queue(self.queue(), tape(), direction, held, host)?;
                    if !queued {
                        leg.path = stage_and_wait(stream, &tape(), direction)?;
                    }
                }
                (Span::Link(direction), Path::Managed) => {
                    copy_managed(stream, &leg.shape, direction, held)?;
                }
                _ => dma::direct(stream, &leg.shape, held)?,
            }
        }
        Ok(())
    }
}

/// Copies pageable memory behind the stream's work, and tells which path that took.
///
/// # Safety
/// The tape's memory stays valid until the stream has passed this point.
pub(super) unsafe fn stage_and_wait(
    stream: &Stream,
    tape: &Tape,
    direction: Direction,
) -> Result<Path> {
    // SAFETY: by the caller's promise.
    if unsafe { staging::run(stream, tape, Flow::Memory(direction), &mut |_| ()) }? {
        return Ok(Path::Pageable);
    }
    // The driver's copy must not run out of a registration, which the plan may not have seen.
    let mut runs = SmallVec::new();
    tape.for_each_run(0..tape.len(), |_, mut run| {
        while run.len > 0 {
            let host = run.host(direction) as usize;
            let pinned = driver::describe(host).map(|found| found.range.end - host);
            let len = pinned.map_or(run.len, |pinned| pinned.min(run.len));
            runs.push(run.part(0, len));
            run = run.part(len, run.len - len);
        }
    });
    // SAFETY: as above.
    unsafe { dma::pageable(stream, &Shape::Runs(runs), direction) }.map(|()| Path::NoStagingMemory)
}

/// Moves managed pages in bulk to where they are needed next, rather than fault by fault.
///
/// # Safety
/// As for [`dma::direct`].
unsafe fn copy_managed(
    stream: &Stream,
    shape: &Shape,
    direction: Direction,
    held: &mut Held,
) -> Result<()> {
    let prefetch = |to| {
        let Shape::Runs(runs) = shape else { return };
        for run in runs.iter().filter(|run| run.len >= PREFETCH_THRESHOLD) {
            // Only a hint: the copy is right without it.
            let _ = driver::prefetch(run.host(direction) as usize, run.len, to, stream.raw());
        }
    };
    if direction == Direction::Up {
        prefetch(Some(stream.gpu().ordinal()));
    }
    // SAFETY: by the caller's promise.
    unsafe { dma::direct(stream, shape, held) }?;
    if direction == Direction::Down {
        prefetch(None);
    }
    Ok(())
}
