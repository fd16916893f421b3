//! A line of jobs that a thread of its own runs in order, and late.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar};
use std::time::{Duration, Instant};

use crate::sync::{Mutex, MutexGuard, locked};

/// How long a job is held back if nobody asks after it. Code that forgets to wait loses the race,
/// and code that waits pays nothing.
const LATENESS: Duration = Duration::from_micros(500);
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(200);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Backlog {
    /// Each with the time at which it is due.
    jobs: VecDeque<(Instant, Job)>,
    pushed: u64,
    /// Somebody has asked after this many jobs.
    wanted: u64,
    has_thread: bool,
}

#[derive(Default)]
pub struct Line {
    backlog: Mutex<Backlog>,
    /// Written under the lock.
    finished: AtomicU64,
    to_worker: Condvar,
    to_waiters: Condvar,
}

impl Line {
    /// Returns the end of the job.
    pub fn push(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) -> Mark {
        let mut backlog = self.backlog.lock();
        backlog
            .jobs
            .push_back((Instant::now() + LATENESS, Box::new(job)));
        backlog.pushed += 1;
        if !std::mem::replace(&mut backlog.has_thread, true) {
            let line = self.clone();
            let thread = std::thread::Builder::new().name("sim-stream".into());
            thread
                .spawn(move || line.work())
                .expect("a thread for a simulated stream");
        } else if backlog.jobs.len() == 1 {
            self.to_worker.notify_one();
        }
        Mark {
            line: self.clone(),
            jobs: backlog.pushed,
        }
    }

    pub fn tail(self: &Arc<Self>) -> Mark {
        Mark {
            line: self.clone(),
            jobs: self.backlog.lock().pushed,
        }
    }

    fn work(&self) {
        let mut backlog = self.backlog.lock();
        loop {
            let wanted = backlog.wanted > self.finished.load(SeqCst);
            let Some(&(due, _)) = backlog.jobs.front() else {
                let is_idle = |backlog: &mut Backlog| backlog.jobs.is_empty();
                let woken = (self.to_worker).wait_timeout_while(backlog, IDLE_THREAD_LIFE, is_idle);
                backlog = locked(woken).0;
                if backlog.jobs.is_empty() {
                    backlog.has_thread = false;
                    return;
                }
                continue;
            };
            let early = due.saturating_duration_since(Instant::now());
            if !wanted && !early.is_zero() {
                backlog = locked(self.to_worker.wait_timeout(backlog, early)).0;
            } else if let Some((_, job)) = backlog.jobs.pop_front() {
                drop(backlog);
                job();
                backlog = self.backlog.lock();
                self.finished.fetch_add(1, SeqCst);
                self.to_waiters.notify_all();
            }
        }
    }
}

/// A point in a line: the end of its first `jobs` jobs.
#[derive(Clone)]
pub struct Mark {
    line: Arc<Line>,
    jobs: u64,
}

impl Mark {
    pub fn is_done(&self) -> bool {
        self.line.finished.load(SeqCst) >= self.jobs
    }

    pub fn shares_line(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.line, &other.line)
    }

    fn hurry(&self) -> MutexGuard<'_, Backlog> {
        let mut backlog = self.line.backlog.lock();
        if backlog.wanted < self.jobs {
            backlog.wanted = self.jobs;
            self.line.to_worker.notify_one();
        }
        backlog
    }

    /// Whether it is done. If not, the work is no longer held back.
    pub fn poll(&self) -> bool {
        let done = self.is_done();
        if !done {
            drop(self.hurry());
        }
        done
    }

    pub fn wait(&self) {
        if !self.is_done() {
            let waiters = &self.line.to_waiters;
            drop(waiters.wait_while(self.hurry(), |_| !self.is_done()));
        }
    }
}
