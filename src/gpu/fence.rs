//! The end of a piece of queued work.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaEvent, result};

use super::context::{Bound, EventKind, Gpu};
use super::fences::Fences;
use super::stream::Stream;
use crate::Result;
use crate::base::lock;
use crate::driver::{self, RelaxedCapture};
use crate::error::Named;

/// Numbers the fences of one stream. The stream runs in order, so when one is seen to have passed,
/// all the earlier ones have, and nobody need ask the driver about them.
#[derive(Default)]
pub(super) struct Timeline {
    issued: AtomicU64,
    passed: AtomicU64,
}

impl Timeline {
    /// Runs `wait`, which waits for the whole stream, and so passes the fences issued before it.
    pub(super) fn drain(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let issued = self.issued.load(Ordering::Acquire);
        wait().map(|()| _ = self.passed.fetch_max(issued, Ordering::Release))
    }
}

/// The end of some queued work, from [`Queue::fence`](crate::Queue::fence) or a cudarc event.
///
/// The host can [`wait`](Self::wait) for it, ask whether it [`is_done`](Self::is_done), or await it,
/// and a queue can [`wait_for`](crate::Queue::wait_for) it. Clones are the same fence.
#[derive(Clone)]
#[must_use = "a fence holds nothing back by itself"]
pub struct Fence(Arc<Signal>);

enum Signal {
    Event(Event),
    /// Set by the host thread that does the work. The flag says that a handle has returned its failure.
    Host(OnceLock<Result<()>>, AtomicBool),
    /// Work on the GPU, and a last step on the host that whoever first sees its end takes.
    Then(Fence, Mutex<Option<Epilogue>>, OnceLock<Result<()>>),
    /// Work on the GPU, and other work that may outlast it on the host.
    Joined(Fence, Fences),
}

/// The last step of some work, which needs the CPU.
pub(crate) type Epilogue = Box<dyn FnOnce() + Send>;

/// Keeps alive an event that other code records.
pub(super) trait ForeignEvent: Send + Sync {
    fn handle(&self) -> sys::CUevent;
    /// Fails if the event may not have been recorded when it should have been.
    fn check(&self) -> Result<()>;
}

/// An event that the program has given up, so that it is not recorded again.
struct Adopted(Option<CudaEvent>);

impl ForeignEvent for Adopted {
    fn handle(&self) -> sys::CUevent {
        self.0
            .as_ref()
            .map_or(std::ptr::null_mut(), CudaEvent::cu_event)
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        // cudarc's drop makes its context current; the guard undoes that.
        match (Bound::keep_current(), self.0.take()) {
            (Ok(_bound), event) => drop(event),
            (Err(_), event) => std::mem::forget(event),
        }
    }
}

enum EventOwner {
    Pool(EventKind),
    Foreign(Arc<dyn ForeignEvent>),
}

struct Event {
    handle: usize,
    gpu: &'static Gpu,
    owner: EventOwner,
    /// The number is drawn after the work was queued, and before the event is recorded. So an event
    /// comes after the work of all lower numbers, even where threads share the stream.
    position: Option<(Arc<Timeline>, u64)>,
    passed: AtomicBool,
}

impl Event {
    fn raw(&self) -> sys::CUevent {
        self.handle as sys::CUevent
    }

    fn query(&self) -> CUresult {
        // SAFETY: `owner` keeps the event alive.
        unsafe { sys::cuEventQuery(self.raw()) }
    }

    #[inline]
    fn has_passed(&self) -> bool {
        match &self.position {
            Some((timeline, number)) => timeline.passed.load(Ordering::Acquire) >= *number,
            None => self.passed.load(Ordering::Acquire),
        }
    }

    fn note_passed(&self) {
        match &self.position {
            Some((timeline, number)) => _ = timeline.passed.fetch_max(*number, Ordering::Release),
            None => self.passed.store(true, Ordering::Release),
        }
    }

    /// Asks the driver by `call` whether the work has ended. After an error, it has.
    fn ask(&self, name: &'static str, call: impl FnOnce() -> CUresult) -> Result<bool> {
        if self.has_passed() {
            return Ok(true);
        }
        if !driver::usable() {
            let had_passed = super::fork::had_passed(self.raw()).then(|| self.note_passed());
            return had_passed.map(|()| true).ok_or_else(driver::out_of_reach);
        }
        if let EventOwner::Foreign(owner) = &self.owner {
            owner.check()?;
        }
        let _relaxed = RelaxedCapture::enter();
        let answer = call();
        match answer {
            CUresult::CUDA_ERROR_NOT_READY => return Ok(false),
            CUresult::CUDA_SUCCESS => {}
            // It stands for a node of a graph, and for no work that is running.
            CUresult::CUDA_ERROR_CAPTURED_EVENT => return answer.named(name).map(|()| true),
            _ => self.gpu.outlast(name, || self.query())?,
        }
        self.note_passed();
        answer.named(name).map(|()| true)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // In a forked child, the pool's lock may belong to a thread that is not there.
        if let (EventOwner::Pool(kind), true) = (&self.owner, driver::usable()) {
            self.gpu.return_event(self.raw(), *kind);
        }
    }
}

impl Fence {
    /// A fence behind the work on `stream`, a live stream of `gpu`, which must be current.
    pub(super) fn record(
        gpu: &'static Gpu,
        stream: sys::CUstream,
        timeline: Option<&Arc<Timeline>>,
    ) -> Result<Self> {
        let (handle, kind) = gpu.take_event()?;
        let next = |timeline: &Timeline| timeline.issued.fetch_add(1, Ordering::AcqRel) + 1;
        let event = Event {
            handle: handle as usize,
            gpu,
            owner: EventOwner::Pool(kind),
            position: timeline.map(|timeline| (timeline.clone(), next(timeline))),
            passed: AtomicBool::new(false),
        };
        // SAFETY: both handles are alive and of one context.
        unsafe { result::event::record(handle, stream) }.named("cuEventRecord")?;
        Ok(Self(Arc::new(Signal::Event(event))))
    }

    /// A fence behind the latest record of `event`, which belongs to `gpu`. No driver call.
    pub(super) fn of_foreign(gpu: &'static Gpu, event: Arc<dyn ForeignEvent>) -> Self {
        Self(Arc::new(Signal::Event(Event {
            handle: event.handle() as usize,
            gpu,
            owner: EventOwner::Foreign(event),
            position: None,
            passed: AtomicBool::new(false),
        })))
    }

    pub(crate) fn of_cudarc(event: CudaEvent) -> Self {
        Self::of_foreign(Gpu::of(event.context()), Arc::new(Adopted(Some(event))))
    }

    /// A new event that stands for the part of the work that is [`on_gpu`](Self::on_gpu).
    pub(crate) fn to_cudarc(&self) -> Result<CudaEvent> {
        let Signal::Event(Event { gpu, .. }) = &*self.on_gpu().0 else {
            unreachable!("the program is given only fences that begin with an event");
        };
        let _bound = gpu.bind()?;
        // A stream of its own has no other work for the event to come after.
        let (stream, event) = (Stream::create(gpu)?, gpu.context().new_event(None)?);
        stream.wait_for(self.on_gpu())?;
        record_event(stream.raw(), event.cu_event()).map(|()| event)
    }

    /// A fence that passes once this one and `others` have.
    pub(crate) fn and(self, mut others: Fences) -> Self {
        self.joined().for_each(|other| others.insert(other));
        let first = self.on_gpu();
        others.retain(|other| !first.follows(other));
        match others.is_empty() {
            true => first.clone(),
            false => Self(Arc::new(Signal::Joined(first.clone(), others))),
        }
    }

    /// The fence without the work that was [joined](Self::and) to it.
    pub(crate) fn on_gpu(&self) -> &Self {
        match &*self.0 {
            Signal::Joined(first, _) => first,
            _ => self,
        }
    }

    /// The work that was [joined](Self::and) to it.
    pub(crate) fn joined(&self) -> impl Iterator<Item = &Self> {
        let others = match &*self.0 {
            Signal::Joined(_, others) => Some(others),
            _ => None,
        };
        others.into_iter().flat_map(Fences::iter)
    }

    /// A number that only its clones share, for as long as it lives.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Notes that its handle has given the program the failure of this work.
    pub(crate) fn note_reported(&self) {
        if let Signal::Host(_, is_reported) = &*self.0 {
            is_reported.store(true, Ordering::Relaxed);
        }
        self.joined().for_each(Self::note_reported);
    }

    pub(crate) fn is_reported(&self) -> bool {
        matches!(&*self.0, Signal::Host(_, is_reported) if is_reported.load(Ordering::Relaxed))
    }

    /// A fence for work on the host, which must end with [`open`](Self::open).
    pub(crate) fn on_host() -> Self {
        Self(Arc::new(Signal::Host(OnceLock::new(), false.into())))
    }

    /// A fence for work that has already ended.
    pub(crate) fn passed() -> Self {
        Self(Arc::new(Signal::Host(Ok(()).into(), false.into())))
    }

    /// A fence that passes once this one has and `epilogue` has run, on the first thread to ask.
    pub(crate) fn then(self, epilogue: Epilogue) -> Self {
        let epilogue = Mutex::new(Some(epilogue));
        Self(Arc::new(Signal::Then(self, epilogue, OnceLock::new())))
    }

    /// Passes on what was learnt of the first part of a [`then`](Self::then) fence.
    fn conclude(&self, first_ended: Result<bool>) -> Result<bool> {
        let Signal::Then(first, epilogue, outcome) = &*self.0 else {
            return first_ended;
        };
        if first_ended == Ok(false) {
            return Ok(false);
        }
        let finish = || {
            match lock(epilogue).take() {
                Some(epilogue) if first.has_passed() => epilogue(),
                // It may own memory that the failed work was using.
                unrun => std::mem::forget(unrun),
            }
            first_ended.map(drop)
        };
        outcome.get_or_init(finish).clone().map(|()| true)
    }

    /// Ends the work of a fence made by [`on_host`](Self::on_host).
    pub(crate) fn open(&self, outcome: Result<()>) {
        if let Signal::Host(slot, _) = &*self.0 {
            let _ = slot.set(outcome);
        }
    }

    /// Whether the work is already known to have ended well. No driver call.
    #[inline]
    pub(crate) fn has_passed(&self) -> bool {
        match &*self.0 {
            Signal::Event(event) => event.has_passed(),
            Signal::Host(slot, _) | Signal::Then(.., slot) => matches!(slot.get(), Some(Ok(()))),
            Signal::Joined(first, others) => {
                first.has_passed() && others.iter().all(Self::has_passed)
            }
        }
    }

    /// Whether the work has ended. After an error it has too, well or not.
    pub(crate) fn poll(&self) -> Result<bool> {
        match &*self.0 {
            Signal::Event(event) => event.ask("cuEventQuery", || event.query()),
            Signal::Then(first, ..) => self.conclude(first.poll()),
            // An error is told only once all the work has ended.
            Signal::Joined(first, others) => {
                match (others.iter().chain([first])).any(|fence| fence.poll() == Ok(false)) {
                    true => Ok(false),
                    false => self.wait().map(|()| true),
                }
            }
            Signal::Host(slot, _) => match slot.get() {
                Some(outcome) => outcome.clone().map(|()| true),
                None if driver::usable() => Ok(false),
                None => Err(driver::out_of_reach()),
            },
        }
    }

    /// Waits for the work.
    ///
    /// # Errors
    /// That of the work, if it failed. Even then it is no longer running.
    pub fn wait(&self) -> Result<()> {
        match &*self.0 {
            Signal::Event(event) => {
                // SAFETY: the event's owner keeps it alive.
                let wait = || unsafe { sys::cuEventSynchronize(event.raw()) };
                event.ask("cuEventSynchronize", wait).map(drop)
            }
            Signal::Then(first, ..) => self.conclude(first.wait().map(|()| true)).map(drop),
            Signal::Host(slot, _) => self.poll().and_then(|_| slot.wait().clone()),
            Signal::Joined(first, others) => first.wait().and(others.wait()),
        }
    }

    /// Whether the work has ended. If so, it makes the driver's call that waits for it, which
    /// [`wait`](Self::wait) would skip.
    pub(super) fn synchronize_if_done(&self) -> bool {
        let outcome = self.poll();
        if let (Ok(true), Signal::Event(event)) = (&outcome, &*self.0) {
            let _relaxed = RelaxedCapture::enter();
            // SAFETY: the event's owner keeps it alive.
            let _ = unsafe { sys::cuEventSynchronize(event.raw()) };
        }
        outcome != Ok(false)
    }

    #[inline]
    fn position(&self) -> Option<&(Arc<Timeline>, u64)> {
        match &*self.0 {
            Signal::Event(event) => event.position.as_ref(),
            Signal::Host(..) | Signal::Then(..) | Signal::Joined(..) => None,
        }
    }

    /// An even number that names its stream's timeline for as long as the fence lives.
    #[inline]
    pub(super) fn timeline_id(&self) -> Option<usize> {
        (self.position()).map(|(timeline, _)| Arc::as_ptr(timeline).addr())
    }

    /// Whether it is sure to pass no earlier than `other`, being later on the same stream.
    #[inline]
    pub(super) fn follows(&self, other: &Self) -> bool {
        (self.position().zip(other.position()))
            .is_some_and(|(this, other)| Arc::ptr_eq(&this.0, &other.0) && this.1 >= other.1)
    }

    /// Whether a stream can wait for this fence by itself.
    pub(super) fn is_event(&self) -> bool {
        matches!(*self.0, Signal::Event(_))
    }

    /// Puts later work on `stream`, a live stream of the current context, behind this fence.
    /// A stream cannot wait for the host, so for work on the host it is the caller who waits.
    pub(super) fn hold_back(&self, stream: sys::CUstream) -> Result<()> {
        match &*self.0 {
            Signal::Event(event) if !event.has_passed() => {
                if let EventOwner::Foreign(owner) = &event.owner {
                    owner.check()?;
                }
                wait_for_event(stream, event.raw())
            }
            _ => self.wait(),
        }
    }
}

/// Puts later work on `stream` behind the latest record of `event`. Both must be alive.
#[inline]
pub(super) fn wait_for_event(stream: sys::CUstream, event: sys::CUevent) -> Result<()> {
    // SAFETY: the callers in this layer hold the owners of both handles.
    unsafe { sys::cuStreamWaitEvent(stream, event, 0) }.named("cuStreamWaitEvent")
}

/// Records `event` on `stream` so that it goes on standing for its earlier record too. Both must be
/// alive and of the current context.
pub(super) fn extend_event(stream: sys::CUstream, event: sys::CUevent) -> Result<()> {
    // Two threads that both waited before either recorded would lose one record.
    // Either call can block on a full stream, so other events have other locks.
    static LOCKS: [Mutex<()>; 251] = [const { Mutex::new(()) }; 251];
    let _alone = lock(&LOCKS[event.addr() % LOCKS.len()]);
    wait_for_event(stream, event)?;
    record_event(stream, event)
}

/// Records `event` on `stream`. Both must be alive and of the current context.
pub(super) fn record_event(stream: sys::CUstream, event: sys::CUevent) -> Result<()> {
    // SAFETY: the callers in this layer hold the owners of both handles.
    unsafe { sys::cuEventRecord(event, stream) }.named("cuEventRecord")
}
