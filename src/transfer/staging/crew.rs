//! The helper threads. They only copy, and never call the driver.
//!
//! An owner posts numbered pieces of work on a bench, and opens them as they become possible. Anyone
//! takes the next open piece by one compare-and-swap, the owner too, so that no work depends on a
//! helper being there. A bench's numbers only grow, so a stale view of it can never win a piece.

use std::hint;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Condvar, Mutex, Once};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;

use crate::order::lock;
use crate::{config, driver};

/// More threads than this add nothing to what the link carries.
const MOST_HELPERS: usize = 8;
/// Long enough to span the gaps within a copy, and between those of a loop.
const SPIN: Duration = Duration::from_micros(300);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

struct Job<'a> {
    work: Work<'a>,
    /// The bench's number for piece 0.
    first: usize,
}

/// Between jobs, `finished == next == open`.
#[derive(Default)]
struct Bench {
    next: CachePadded<AtomicUsize>,
    open: CachePadded<AtomicUsize>,
    finished: CachePadded<AtomicUsize>,
    /// Valid while any piece that has been taken is unfinished.
    job: AtomicPtr<Job<'static>>,
    occupied: AtomicBool,
}

static BENCHES: [Bench; 8] = [const { Bench::new() }; 8];
static SLEEPERS: AtomicUsize = AtomicUsize::new(0);
static BED: Mutex<()> = Mutex::new(());
static ALARM: Condvar = Condvar::new();

impl Bench {
    const fn new() -> Self {
        Self {
            next: CachePadded::new(AtomicUsize::new(0)),
            open: CachePadded::new(AtomicUsize::new(0)),
            finished: CachePadded::new(AtomicUsize::new(0)),
            job: AtomicPtr::new(std::ptr::null_mut()),
            occupied: AtomicBool::new(false),
        }
    }

    fn backlog(&self) -> usize {
        (self.open.load(Relaxed)).saturating_sub(self.next.load(Relaxed))
    }

    /// Does one piece, if one is open.
    fn work(&self) -> bool {
        let open = self.open.load(Acquire);
        let take = |next| (next < open).then_some(next + 1);
        let Ok(piece) = self.next.fetch_update(AcqRel, Acquire, take) else {
            return false;
        };
        /// Counts the piece even if it panics, or its owner would wait for ever.
        struct Finish<'a>(&'a AtomicUsize);
        impl Drop for Finish<'_> {
            fn drop(&mut self) {
                self.0.fetch_add(1, Release);
            }
        }
        let _finish = Finish(&self.finished);
        // SAFETY: the job was posted before the piece was opened, and outlives the piece.
        let job = unsafe { &*self.job.load(Relaxed) };
        (job.work)(piece - job.first);
        true
    }
}

/// The owner's handle on a posted job. Dropping it withdraws the pieces that nobody has taken, and
/// waits for the rest.
pub(super) struct Posted<'a> {
    bench: &'a Bench,
    first: usize,
}

impl Posted<'_> {
    /// Lets the first `count` pieces be done.
    pub(super) fn open(&self, count: usize) {
        self.bench.open.fetch_max(self.first + count, Release);
        wake(self.bench);
    }

    /// Does one piece on this thread, if one is open.
    pub(super) fn help(&self) -> bool {
        self.bench.work()
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let open = self.bench.open.load(Relaxed);
        let taken = self.bench.next.swap(open, AcqRel);
        let mut pause = Pause::default();
        while self.bench.finished.load(Acquire) != taken {
            pause.briefly();
        }
        self.bench.finished.store(open, Relaxed);
        self.bench.occupied.store(false, Release);
    }
}

/// Offers `work` to the helpers while `body` runs.
pub(super) fn post<R>(work: Work, body: impl FnOnce(&Posted) -> R) -> R {
    start();
    let unshared = Bench::new();
    let free = BENCHES
        .iter()
        .find(|bench| !bench.occupied.swap(true, Acquire));
    let bench = free.unwrap_or(&unshared);
    let first = bench.open.load(Relaxed);
    let job = Job { work, first };
    bench.job.store((&raw const job).cast_mut().cast(), Relaxed);
    body(&Posted { bench, first })
}

/// Calls `work` on `0..count`, on as many threads as are free.
pub(super) fn for_each(count: usize, work: Work) {
    post(work, |posted| {
        posted.open(count);
        while posted.help() {}
    });
}

/// Starts the helpers, once. One core is left for the caller.
pub(super) fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let cores = config::machine::cpus();
        let count = config::settings().copy_threads();
        for _ in 0..count.unwrap_or(MOST_HELPERS.min(cores - 1)) {
            // Without a helper, the owners do its share.
            let _ = thread::Builder::new()
                .name("cuheap-copy".into())
                .spawn(help);
        }
    });
}

/// Wakes one helper if there is work for it. Each wakes two more, which spares the owner.
fn wake(bench: &Bench) {
    if SLEEPERS.load(SeqCst) > 0 && bench.backlog() > 1 {
        ALARM.notify_one();
    }
}

fn help() {
    let _no_driver = driver::forbid_on_this_thread();
    loop {
        let mut last_work = Instant::now();
        let mut pause = Pause::default();
        while last_work.elapsed() < SPIN {
            // One piece from each bench in turn shares the helpers fairly.
            let occupied = BENCHES.iter().filter(|bench| bench.occupied.load(Relaxed));
            if occupied.filter(|bench| bench.work()).count() > 0 {
                (last_work, pause) = (Instant::now(), Pause::default());
            } else {
                pause.briefly();
            }
        }
        let bed = lock(&BED);
        SLEEPERS.fetch_add(1, SeqCst);
        // A call that slips in before the wait is missed, and costs its owner only some help.
        drop(ALARM.wait(bed));
        SLEEPERS.fetch_sub(1, SeqCst);
        if let Some(bench) = BENCHES.iter().max_by_key(|bench| bench.backlog()) {
            wake(bench);
            wake(bench);
        }
    }
}

/// A wait of microseconds, which gives way when the cores are all taken.
#[derive(Default)]
pub(super) struct Pause(u32);

impl Pause {
    pub(super) fn briefly(&mut self) {
        self.0 += 1;
        if self.0.is_multiple_of(32) {
            thread::yield_now();
        } else {
            (0..8).for_each(|_| hint::spin_loop());
        }
    }
}
