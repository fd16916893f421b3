//! The thread that acts when queued work ends, so that no caller has to wait for it.
//!
//! It polls, because the driver skips stream callbacks after an error.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::{Fence, Gpu, Work, lock};
use crate::base::reclaim::{self as reclaimers, Depth};
use crate::driver;

const POLL_PERIOD: Duration = Duration::from_micros(50);
/// Caches that go unused for this long are handed back.
const IDLE_PERIOD: Duration = Duration::from_secs(10);

struct Entry {
    /// What has yet to end. Never `Work::Anywhere`.
    work: Vec<Work>,
    /// Whether `action` only gives memory back. If the work fails, the memory is leaked instead.
    releases: bool,
    failed: bool,
    action: Box<dyn FnOnce() + Send>,
}

impl Entry {
    /// Forgets the work that has ended, and tells whether all has.
    fn advance(&mut self, wait: bool) -> bool {
        while let Some(work) = self.work.last_mut() {
            let ended = match (work.pin_down(), &*work) {
                (Ok(()), Work::Fenced(fence)) => {
                    let ended = if wait {
                        fence.wait().map(|()| true)
                    } else {
                        fence.poll()
                    };
                    // Host work has let go of its memory however it ended.
                    self.failed |= ended.is_err() && fence.is_event() && !fence.has_passed();
                    ended != Ok(false)
                }
                _ => false,
            };
            if !ended {
                return false;
            }
            self.work.pop();
        }
        true
    }

    fn finish(self) {
        if self.releases && self.failed {
            std::mem::forget(self.action);
        } else {
            // Wakers and allocators are the program's, and their panics must not end the watcher.
            let _ = panic::catch_unwind(AssertUnwindSafe(self.action));
        }
    }
}

/// New entries. Never locked around a driver call, because stream callbacks drop boxes.
static INBOX: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
static ARRIVED: Condvar = Condvar::new();
/// Entries being polled. Locked until the memory of those that have ended is back.
static WATCHED: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
static CACHES: Mutex<Vec<fn()>> = Mutex::new(Vec::new());
static CACHE_USED: AtomicBool = AtomicBool::new(false);

/// Runs `action` on the watcher's thread once `fence` has ended, well or not.
pub(crate) fn after(fence: Fence, action: impl FnOnce() + Send + 'static) {
    submit(vec![Work::Fenced(fence)], false, Box::new(action));
}

/// Drops `memory` once `work` has ended. It neither blocks nor calls the driver.
pub(crate) fn release_after(mut work: Vec<Work>, memory: impl Send + 'static) {
    if !driver::usable() {
        return std::mem::forget((work, memory));
    }
    // Work on the host may itself need `reclaim`, which must therefore not find it to wait for.
    let on_host = |work: &mut Work| matches!(work, Work::Fenced(fence) if !fence.is_event());
    let on_host: Vec<_> = work.extract_if(.., on_host).collect();
    if !on_host.is_empty() {
        return submit(
            on_host,
            false,
            Box::new(move || release_after(work, memory)),
        );
    }
    let (unseen, mut work): (Vec<_>, Vec<_>) =
        (work.into_iter()).partition(|work| matches!(work, Work::Anywhere));
    if !unseen.is_empty() {
        let fence = Fence::on_host();
        work.push(Work::Fenced(fence.clone()));
        errand(move || {
            let _permit = driver::permit();
            // One more try tells a passing failure from a dead context, where nothing runs.
            fence.open(Gpu::synchronize_all().or_else(|_| Gpu::synchronize_all()));
        });
    }
    submit(work, true, Box::new(move || drop(memory)));
}

/// Runs `job`, which may block, on a thread of its own, or here if none can be had.
pub(crate) fn errand(job: impl FnOnce() + Send + 'static) {
    let (send, receive) = std::sync::mpsc::channel::<Box<dyn FnOnce() + Send>>();
    let builder = thread::Builder::new().name("cuheap-errand".into());
    let _ = builder.spawn(move || receive.recv().map(|job| job()));
    if let Err(unsent) = send.send(Box::new(job)) {
        (unsent.0)();
    }
}

/// Has `empty` called on `trim()`, when memory runs short, and when the caches lie unused.
pub(crate) fn add_cache(empty: fn()) {
    lock(&CACHES).push(empty);
    start();
}

/// Puts off emptying the caches.
#[inline]
pub(crate) fn note_cache_use() {
    if !CACHE_USED.load(Ordering::Relaxed) {
        CACHE_USED.store(true, Ordering::Relaxed);
    }
}

/// Gives back the memory that this layer and those built on it hold.
pub(crate) fn reclaim(waits: bool) {
    if !driver::usable() {
        return;
    }
    // A second caller must not give up while the first is still waiting for memory.
    static RECLAIMING: Mutex<()> = Mutex::new(());
    let _alone = lock(&RECLAIMING);
    let releases: Vec<_> = {
        let mut watched = lock(&WATCHED);
        let mut inbox = lock(&INBOX);
        let watched = watched.extract_if(.., |entry| entry.releases);
        (watched.chain(inbox.extract_if(.., |entry| entry.releases))).collect()
    };
    for mut entry in releases {
        if entry.advance(waits) {
            entry.finish();
        } else {
            post(entry);
        }
    }
    if waits {
        empty_caches();
    }
}

fn post(entry: Entry) {
    let mut inbox = lock(&INBOX);
    inbox.push(entry);
    if inbox.len() == 1 {
        ARRIVED.notify_one();
    }
}

fn empty_caches() {
    let caches = lock(&CACHES).clone();
    caches.iter().for_each(|empty| empty());
}

fn submit(work: Vec<Work>, releases: bool, action: Box<dyn FnOnce() + Send>) {
    let mut entry = Entry {
        work,
        releases,
        failed: false,
        action,
    };
    if start() {
        post(entry);
    } else {
        entry.failed |= !entry.advance(true);
        entry.finish();
    }
}

/// Whether the thread runs.
fn start() -> bool {
    static STARTED: OnceLock<bool> = OnceLock::new();
    *STARTED.get_or_init(|| {
        reclaimers::register(Depth::Finished, |_| {
            reclaim(false);
            0
        });
        reclaimers::register(Depth::Caches, |_| {
            empty_caches();
            0
        });
        let builder = thread::Builder::new().name("cuheap-watcher".into());
        builder.spawn(watch).is_ok()
    })
}

fn watch() {
    let mut next_check = Instant::now() + IDLE_PERIOD;
    let mut caches_filled = false;
    while let Some(permit) = driver::permit() {
        let began = Instant::now();
        let mut watched = lock(&WATCHED);
        watched.append(&mut lock(&INBOX));
        let ended = watched.extract_if(.., |entry| entry.advance(false));
        let (releases, others): (Vec<_>, Vec<_>) = ended.partition(|entry| entry.releases);
        let polling = began.elapsed();
        releases.into_iter().for_each(Entry::finish);
        let is_idle = watched.is_empty();
        drop(watched);
        others.into_iter().for_each(Entry::finish);

        if began >= next_check {
            let used = CACHE_USED.swap(false, Ordering::Relaxed);
            if caches_filled && !used {
                empty_caches();
            }
            (caches_filled, next_check) = (used, began + IDLE_PERIOD);
        }
        drop(permit);
        if is_idle {
            drop(ARRIVED.wait_timeout_while(lock(&INBOX), IDLE_PERIOD, |inbox| inbox.is_empty()));
        } else {
            // A long list is polled less often, which leaves the driver's locks to others.
            thread::sleep(POLL_PERIOD + 8 * polling.min(Duration::from_millis(1)));
        }
    }
}
