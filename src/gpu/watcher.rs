//! The thread that acts when queued work ends, so that no caller has to wait for it.
//!
//! It polls, because the driver skips stream callbacks after an error. None of its driver calls can
//! wait for a kernel or harm a capture.

use std::any::Any;
use std::cell::Cell;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::fence::Fence;
use super::fences::Fences;
use super::uses::Outstanding;
use crate::base::reclaim::{self, Depth, Request};
use crate::base::{lock, thread};
use crate::heap::{self, Scope};
use crate::{ErrorKind, Kind, driver};

/// The pause between polls is this part of the time that the work has taken so far. So a long wait
/// costs few wake-ups, and its end is seen at most that much late.
const LATENESS: u32 = 16;
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
/// Nobody waits for a release, and a shortage polls for itself.
const SHORTEST_PAUSE_FOR_RELEASES: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// Caches that go unused for this long are handed back.
const IDLE_PERIOD: Duration = Duration::from_secs(10);

/// Dropped memory that queued work may still use. If that work fails, it is leaked.
pub(crate) struct Retired {
    pub(crate) owner: Box<dyn Any + Send>,
    pub(crate) kind: Kind,
    /// For device memory, the GPU.
    pub(crate) gpu: Option<usize>,
    pub(crate) bytes: usize,
}

impl Retired {
    pub(crate) fn host(owner: impl Any + Send, kind: Kind, bytes: usize) -> Self {
        Self {
            owner: Box::new(owner),
            kind,
            gpu: None,
            bytes,
        }
    }
}

enum Action {
    Run(Box<dyn FnOnce() + Send>),
    Release(Retired),
}

struct Deferred {
    work: Outstanding,
    since: Instant,
    failed: bool,
    action: Action,
}

impl Deferred {
    /// Forgets the work that has ended, and tells whether all has.
    fn advance(&mut self) -> bool {
        self.work.fences.retain(|fence| {
            let ended = fence.poll();
            // Work on the host has let go of its memory however it ended.
            self.failed |= ended.is_err() && fence.is_event() && !fence.has_passed();
            ended == Ok(false)
        });
        self.work.is_empty()
    }

    /// A capture only puts that off. A GPU that has failed will never give a fence.
    fn fence_the_rest(&mut self) {
        while let Err(error) = self.work.fence_the_rest()
            && matches!(error.kind(), ErrorKind::Driver(code) if driver::is_fatal(code))
        {
            self.work.unfenced.pop();
            self.failed = true;
        }
    }

    /// Gives the bytes that this frees.
    fn finish(self) -> usize {
        let (action, bytes): (Box<dyn FnOnce()>, _) = match self.action {
            Action::Run(action) => (action, 0),
            Action::Release(memory) if self.failed => (Box::new(|| leak(memory)), 0),
            Action::Release(Retired { owner, bytes, .. }) => (Box::new(|| drop(owner)), bytes),
        };
        // Wakers and allocators are the program's, and their panics must not end the watcher.
        let _ = panic::catch_unwind(AssertUnwindSafe(action));
        bytes
    }

    fn serves(&self, request: &Request) -> bool {
        matches!(&self.action, Action::Release(memory) if request.wants(memory.kind, memory.gpu))
    }

    /// How soon it is worth polling again. None while it has only unfenced work.
    fn pause(&self, now: Instant) -> Option<Duration> {
        let shortest = match self.action {
            Action::Run(_) => SHORTEST_PAUSE,
            Action::Release(_) => SHORTEST_PAUSE_FOR_RELEASES,
        };
        let pause = ((now - self.since) / LATENESS).clamp(shortest, LONGEST_PAUSE);
        (!self.work.fences.is_empty()).then_some(pause)
    }
}

struct Inbox {
    entries: Vec<Deferred>,
    /// How long the watcher is sleeping for, if it is.
    asleep_for: Duration,
    /// The longest that its next sleep may be, for what has arrived since the last one began. Another
    /// thread may have taken those entries out of the inbox meanwhile.
    next_sleep: Duration,
}

/// New entries. Never locked around a driver call, because stream callbacks drop boxes.
static INBOX: Mutex<Inbox> = Mutex::new(Inbox {
    entries: Vec::new(),
    asleep_for: Duration::ZERO,
    next_sleep: Duration::MAX,
});
static ARRIVED: Condvar = Condvar::new();
/// Entries being polled. Locked until the memory of those that have ended is back, so that a
/// shortage finds each either here or freed.
static WATCHED: Mutex<Vec<Deferred>> = Mutex::new(Vec::new());
static HAS_UNFENCED: AtomicBool = AtomicBool::new(false);
static CACHE_USED: AtomicBool = AtomicBool::new(false);
static NOW_AND_THEN: OnceLock<fn()> = OnceLock::new();

thread_local! {
    static IS_WATCHER: Cell<bool> = const { Cell::new(false) };
    /// Dropping a program's buffer may run any code, which may run short of memory in turn.
    static HOLDS_WATCHED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `action` on the watcher's thread once `fence` has ended, well or not.
pub(crate) fn after(fence: &Fence, action: impl FnOnce() + Send + 'static) {
    watch(fence.into(), Action::Run(Box::new(action)));
}

/// Drops `memory` once `work` has ended. It neither blocks nor calls the driver.
pub(crate) fn release_after(work: impl Into<Outstanding>, memory: Retired) {
    match driver::usable() {
        true => watch(work.into(), Action::Release(memory)),
        false => mem::forget((work, memory)),
    }
}

/// Gives up memory that failed work may still be using.
pub(crate) fn leak<T>(memory: T) {
    mem::forget(memory);
    heap::note_lost_memory();
}

/// Runs `job`, which may block, on a thread of its own, or here if none can be had.
pub(crate) fn in_background(job: impl FnOnce() + Send + 'static) {
    let (send, receive) = crossbeam::channel::bounded::<Box<dyn FnOnce() + Send>>(1);
    thread::spawn(c"cuheap-job", move || _ = receive.recv().map(|job| job()));
    if let Err(unsent) = send.send(Box::new(job)) {
        (unsent.0)();
    }
}

/// Has `empty` called on `trim()`, when memory runs short, and when the caches lie unused.
pub(crate) fn add_cache(empty: fn(&Request) -> usize) {
    reclaim::register(Depth::Caches, empty);
    start();
}

/// Has `duty` called once in every idle period, also while the caches are in use. There is only one.
pub(super) fn call_now_and_then(duty: fn()) {
    NOW_AND_THEN.get_or_init(|| duty);
    start();
}

/// Puts off emptying the caches.
#[inline]
pub(crate) fn note_cache_use() {
    if !CACHE_USED.load(Relaxed) {
        CACHE_USED.store(true, Relaxed);
    }
}

pub(super) fn is_this_thread() -> bool {
    IS_WATCHER.get()
}

/// Runs `visit` on all the entries, unless this thread is doing so already.
fn with_entries<R>(visit: impl FnOnce(&mut Vec<Deferred>) -> R) -> Option<R> {
    if !driver::usable() || HOLDS_WATCHED.replace(true) {
        return None;
    }
    let mut watched = lock(&WATCHED);
    watched.append(&mut lock(&INBOX).entries);
    let value = visit(&mut watched);
    HOLDS_WATCHED.set(false);
    Some(value)
}

/// Gives fences to the eventless work on dropped boxes, which the watcher itself may not do.
pub(super) fn fence_dropped_memory() {
    if HAS_UNFENCED.load(Relaxed) && !is_this_thread() && HAS_UNFENCED.swap(false, Relaxed) {
        let fence_all = |entries: &mut Vec<Deferred>| {
            entries.iter_mut().for_each(Deferred::fence_the_rest);
            entries.iter().all(|entry| entry.work.unfenced.is_empty())
        };
        if with_entries(fence_all) != Some(true) {
            HAS_UNFENCED.store(true, Relaxed);
        }
        wake(&mut lock(&INBOX), LONGEST_PAUSE);
    }
}

/// Frees the dropped memory of `request` whose work has ended.
fn release_finished(request: &Request) -> usize {
    fence_dropped_memory();
    let release = |entries: &mut Vec<Deferred>| {
        let ended = entries.extract_if(.., |entry| entry.serves(request) && entry.advance());
        ended.map(Deferred::finish).sum()
    };
    with_entries(release).unwrap_or(0)
}

/// Hands over some dropped memory of `request`, with the work on the GPU that still uses it.
pub(super) fn take_unfinished(request: &Request) -> Option<(Fences, Retired)> {
    let take = |entries: &mut Vec<Deferred>| {
        let index = entries.iter().position(|entry| {
            let is_on_gpu = entry.work.fences.iter().all(Fence::is_event);
            entry.serves(request) && !entry.failed && entry.work.unfenced.is_empty() && is_on_gpu
        })?;
        let Deferred { work, action, .. } = entries.remove(index);
        match action {
            Action::Release(memory) => Some((work.fences, memory)),
            Action::Run(_) => unreachable!("only releases serve a request"),
        }
    };
    with_entries(take).flatten()
}

fn watch(work: Outstanding, action: Action) {
    let since = Instant::now();
    let mut entry = Deferred {
        work,
        since,
        failed: false,
        action,
    };
    if !start() {
        entry.failed = (entry.work.fence_the_rest().and(entry.work.fences.wait())).is_err();
        entry.finish();
        return;
    }
    let (pause, is_unfenced) = (entry.pause(since), !entry.work.unfenced.is_empty());
    let mut inbox = lock(&INBOX);
    inbox.entries.push(entry);
    if is_unfenced {
        HAS_UNFENCED.store(true, Relaxed);
    }
    wake(&mut inbox, pause.unwrap_or(Duration::ZERO));
}

/// Waking a thread costs the caller microseconds, so one that is due within `soon` is left asleep.
fn wake(inbox: &mut Inbox, soon: Duration) {
    inbox.next_sleep = inbox.next_sleep.min(soon);
    if inbox.asleep_for > soon {
        inbox.asleep_for = Duration::ZERO;
        ARRIVED.notify_one();
    }
}

/// Whether the thread runs.
fn start() -> bool {
    static STARTED: OnceLock<bool> = OnceLock::new();
    *STARTED.get_or_init(|| {
        reclaim::register(Depth::Finished, release_finished);
        thread::spawn(c"cuheap-watcher", run)
    })
}

fn run() {
    let _own = Scope::for_own_state();
    IS_WATCHER.set(true);
    let mut next_check = Instant::now() + IDLE_PERIOD;
    let mut caches_filled = false;
    while let Some(permit) = driver::permit() {
        let began = Instant::now();
        let round = with_entries(|entries| {
            let ended = entries.extract_if(.., Deferred::advance);
            let is_release = |entry: &Deferred| matches!(entry.action, Action::Release(_));
            let (releases, others): (Vec<_>, Vec<_>) = ended.partition(is_release);
            // A long list is polled less often, which leaves the driver's locks to others.
            let least = 8 * began.elapsed().min(Duration::from_millis(1));
            // After one release, another is likely, and its caller need not wake this thread.
            let linger = (!releases.is_empty()).then_some(SHORTEST_PAUSE_FOR_RELEASES);
            releases.into_iter().for_each(|entry| _ = entry.finish());
            let pauses = entries.iter().filter_map(|entry| entry.pause(began));
            (
                others,
                pauses
                    .chain(linger)
                    .fold(IDLE_PERIOD, Duration::min)
                    .max(least),
            )
        });
        let Some((actions, pause)) = round else {
            return;
        };
        actions.into_iter().for_each(|entry| _ = entry.finish());

        if began >= next_check {
            NOW_AND_THEN.get().inspect(|duty| duty());
            let used = CACHE_USED.swap(false, Relaxed);
            if caches_filled && !used {
                reclaim::run(Request {
                    kind: None,
                    gpu: None,
                    bytes: usize::MAX,
                    depth: Depth::Pools,
                });
            }
            (caches_filled, next_check) = (used, began + IDLE_PERIOD);
        }
        drop(permit);
        // Only the program's threads may fence work, and a task that waits for a pool does so.
        let is_awaited = HAS_UNFENCED.load(Relaxed)
            && panic::catch_unwind(heap::wake_pool_waiters).unwrap_or(true);
        let pause = if is_awaited {
            pause.min(LONGEST_PAUSE)
        } else {
            pause
        };
        let mut inbox = lock(&INBOX);
        let pause = pause.min(mem::replace(&mut inbox.next_sleep, Duration::MAX));
        inbox.asleep_for = pause;
        let woken = ARRIVED.wait_timeout(inbox, pause);
        woken.unwrap_or_else(PoisonError::into_inner).0.asleep_for = Duration::ZERO;
    }
}
