//! The streams and threads that all programs of a process share.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};

use cudarc::driver::{CudaContext, CudaStream, result};
use cuheap::Queue;
use cuheap_support::kernels;

use super::program::{On, THREADS};

type Job = Box<dyn FnOnce() + Send>;

pub struct Rig {
    /// In the order of [`On::ALL`].
    streams: [(Arc<CudaStream>, Option<Queue>); 8],
    /// They last, since a GPU has few hardware queues for the per-thread streams of new threads.
    workers: [mpsc::Sender<Job>; THREADS],
    unbound: bool,
}

impl Rig {
    /// If `unbound`, the calling thread loses its current context whenever it asks for a queue.
    pub fn new(unbound: bool) -> &'static Self {
        let opened = Queue::open(0).unwrap();
        let [eventless, tracked] = [(); 2].map(|()| CudaContext::new(0).unwrap());
        kernels::load(&tracked, "spin");
        let streams = On::ALL.map(|on| {
            let queue = match on {
                On::Opened => opened.clone(),
                On::Sibling => opened.sibling().unwrap(),
                On::Default => eventless.default_stream().into(),
                On::PerThread => eventless.per_thread_stream().into(),
                On::Created => tracked.new_stream().unwrap().into(),
                On::TrackedDefault => tracked.default_stream().into(),
                On::TrackedPerThread => tracked.per_thread_stream().into(),
                On::Unwrapped => return (tracked.new_stream().unwrap(), None),
            };
            (queue.stream().clone(), Some(queue))
        });
        let workers = [(); THREADS].map(|()| {
            let (sender, jobs) = mpsc::channel::<Job>();
            std::thread::spawn(move || jobs.into_iter().for_each(|job| job()));
            sender
        });
        Box::leak(Box::new(Self {
            streams,
            workers,
            unbound,
        }))
    }

    pub fn stream(&self, on: On) -> &Arc<CudaStream> {
        &self.streams[on as usize].0
    }

    pub fn queue(&self, on: On) -> Queue {
        self.unbind();
        let (stream, queue) = &self.streams[on as usize];
        queue.clone().unwrap_or_else(|| stream.into())
    }

    pub fn unbind(&self) {
        if self.unbound {
            // SAFETY: null is no context, and cudarc binds its own again at its next call.
            unsafe { result::ctx::set_current(std::ptr::null_mut()) }.unwrap();
        }
    }

    /// Runs `job` on a worker, and gives its result or its panic.
    pub fn on_thread<R: Send + 'static>(
        &self,
        thread: usize,
        job: impl FnOnce() -> R + Send + 'static,
    ) -> R {
        let (sender, outcome) = mpsc::channel();
        let job = move || sender.send(catch_unwind(AssertUnwindSafe(job))).unwrap();
        self.workers[thread].send(Box::new(job)).unwrap();
        let outcome = outcome.recv().unwrap();
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Waits for every stream, and fails on an error that cudarc has parked.
    pub fn settle(&self) {
        for (stream, _) in &self.streams {
            stream.synchronize().unwrap();
        }
    }
}
