//! The end of a piece of queued work.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUresult};

use super::stream::StreamId;
use super::{Gpu, Stream, lock};
use crate::Result;
use crate::driver::out_of_reach;
use crate::driver::{self, RelaxedCapture};

/// Passes when some work has ended. Cloning and dropping make no driver call.
#[derive(Clone)]
pub(crate) struct Fence(Arc<Signal>);

enum Signal {
    Event(Event),
    /// Set by the host thread that does the work.
    Host(OnceLock<Result<()>>),
    /// Work on the GPU, and a last step on the host that whoever first sees its end takes.
    Then(Fence, Mutex<Option<Epilogue>>, OnceLock<Result<()>>),
}

/// The last step of some work, which needs the CPU.
pub(crate) type Epilogue = Box<dyn FnOnce() + Send>;

struct Event {
    /// Recorded once, and owned until drop.
    handle: usize,
    gpu: &'static Gpu,
    stream: Option<StreamId>,
    /// Drawn after the work was queued, and before the event was recorded.
    serial: u64,
    passed: AtomicBool,
}

impl Event {
    fn raw(&self) -> sys::CUevent {
        self.handle as sys::CUevent
    }

    fn query(&self) -> CUresult {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventQuery(self.raw()) }
    }

    /// Asks the driver by `call` whether the work has ended. After an error, it has.
    fn ask(&self, call: impl FnOnce() -> CUresult) -> Result<bool> {
        if self.passed.load(Ordering::Acquire) {
            return Ok(true);
        }
        if !driver::usable() {
            return Err(out_of_reach());
        }
        let _relaxed = RelaxedCapture::enter();
        let answer = call();
        if answer == CUresult::CUDA_ERROR_NOT_READY {
            return Ok(false);
        }
        if answer != CUresult::CUDA_SUCCESS {
            self.gpu.outlast(|| self.query())?;
        }
        self.passed.store(true, Ordering::Release);
        Ok(answer.result().map(|()| true)?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // In a forked child, the pool's lock may belong to a thread that is not there.
        if driver::usable() {
            self.gpu.return_event(self.raw());
        }
    }
}

impl Fence {
    /// A fence behind the work on `stream`, a live stream of `gpu`, which must be current.
    pub(crate) fn record(
        gpu: &'static Gpu,
        stream: sys::CUstream,
        id: Option<StreamId>,
    ) -> Result<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let event = Event {
            handle: gpu.take_event()? as usize,
            gpu,
            stream: id,
            serial: SERIALS.fetch_add(1, Ordering::AcqRel),
            passed: AtomicBool::new(false),
        };
        // SAFETY: both handles are alive and of one context.
        unsafe { result::event::record(event.raw(), stream) }?;
        Ok(Self(Arc::new(Signal::Event(event))))
    }

    /// A fence for work on the host, which must end with [`open`](Self::open).
    pub(crate) fn on_host() -> Self {
        Self(Arc::new(Signal::Host(OnceLock::new())))
    }

    /// A fence for work that has already ended.
    pub(crate) fn passed() -> Self {
        Self(Arc::new(Signal::Host(OnceLock::from(Ok(())))))
    }

    /// A fence that passes once this one has and `epilogue` has run, on the first thread to ask.
    pub(crate) fn then(self, epilogue: Epilogue) -> Self {
        Self(Arc::new(Signal::Then(
            self,
            Mutex::new(Some(epilogue)),
            OnceLock::new(),
        )))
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
        if let Signal::Host(slot) = &*self.0 {
            let _ = slot.set(outcome);
        }
    }

    /// Whether the work is already known to have ended well. No driver call.
    pub(crate) fn has_passed(&self) -> bool {
        match &*self.0 {
            Signal::Event(event) => event.passed.load(Ordering::Acquire),
            Signal::Host(slot) | Signal::Then(.., slot) => matches!(slot.get(), Some(Ok(()))),
        }
    }

    /// Whether the work has ended. After an error it has too, well or not.
    pub(crate) fn poll(&self) -> Result<bool> {
        match &*self.0 {
            Signal::Event(event) => event.ask(|| event.query()),
            Signal::Then(first, ..) => self.conclude(first.poll()),
            Signal::Host(slot) => match slot.get() {
                Some(outcome) => outcome.clone().map(|()| true),
                None if driver::usable() => Ok(false),
                None => Err(out_of_reach()),
            },
        }
    }

    /// Waits for the work. Even after an error, it is no longer running.
    pub(crate) fn wait(&self) -> Result<()> {
        match &*self.0 {
            Signal::Event(event) => {
                // SAFETY: the event is alive.
                let wait = || unsafe { sys::cuEventSynchronize(event.raw()) };
                event.ask(wait).map(drop)
            }
            Signal::Then(first, ..) => self.conclude(first.wait().map(|()| true)).map(drop),
            Signal::Host(slot) => self.poll().and_then(|_| slot.wait().clone()),
        }
    }

    /// Waits for every one of `fences`, so that an error leaves no work running either, and returns
    /// the first error.
    pub(crate) fn wait_all(fences: &[Self]) -> Result<()> {
        fences.iter().map(Self::wait).fold(Ok(()), Result::and)
    }

    /// Whether the work ran on `stream`, so that later work there comes after it anyway.
    pub(crate) fn is_on(&self, stream: &Stream) -> bool {
        self.stream().is_some() && self.stream() == stream.id()
    }

    /// Whether it is sure to pass no earlier than `other`, being later on the same stream.
    pub(super) fn follows(&self, other: &Self) -> bool {
        matches!((&*self.0, &*other.0), (Signal::Event(this), Signal::Event(other))
            if this.stream.is_some() && this.stream == other.stream && this.serial >= other.serial)
    }

    /// Whether a stream can wait for this fence by itself.
    pub(crate) fn is_event(&self) -> bool {
        matches!(*self.0, Signal::Event(_))
    }

    fn stream(&self) -> Option<StreamId> {
        match &*self.0 {
            Signal::Event(event) => event.stream,
            Signal::Host(_) | Signal::Then(..) => None,
        }
    }

    /// Puts later work on `stream`, a live stream of the current context, behind this fence.
    /// A stream cannot wait for the host, so for work on the host it is the caller who waits.
    pub(crate) fn hold_back(&self, stream: sys::CUstream) -> Result<()> {
        match &*self.0 {
            Signal::Event(event) if !self.has_passed() => {
                let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
                // SAFETY: both handles are alive.
                Ok(unsafe { result::stream::wait_event(stream, event.raw(), flags) }?)
            }
            _ => self.wait(),
        }
    }
}
