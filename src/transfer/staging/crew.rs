//! The helper threads. They only copy, and never call the driver.
//!
//! An owner posts numbered pieces of work on a bench, and opens them as they become possible. Anyone
//! takes the next open piece, the owner too, so that no work depends on a helper being there.

use std::hint;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam::atomic::AtomicCell;

use super::tally::Tally;
use crate::{config, driver};

/// More threads than this add nothing to what the link carries.
const MOST_HELPERS: usize = 12;
/// Long enough to span the gaps within a copy, and between those of a loop.
const SPIN: Duration = Duration::from_micros(300);

/// A job of this size outlasts the waking of the helpers.
const WORTH_WAKING: usize = 2 << 20;
/// A job that begins this soon after another is taken for one of a series.
const SERIES_GAP: Duration = Duration::from_millis(1);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

struct Job<'a> {
    work: Work<'a>,
    /// The bench's number for piece 0.
    first: usize,
}

struct Bench {
    tally: Tally,
    /// Valid while any piece that has been taken is unfinished.
    job: AtomicPtr<Job<'static>>,
    occupied: AtomicBool,
    /// How many helpers the job has a use for. The others leave it alone, and can sleep.
    wanted: AtomicUsize,
}

static BENCHES: [Bench; 8] = [const { Bench::new() }; 8];
/// Whether a helper has been called, and has yet to call others.
static RISING: AtomicBool = AtomicBool::new(false);
static HELPERS: OnceLock<Vec<Helper>> = OnceLock::new();

struct Helper {
    thread: Thread,
    asleep: AtomicBool,
}

impl Bench {
    const fn new() -> Self {
        Self {
            tally: Tally::new(
                AtomicUsize::new(0),
                AtomicUsize::new(0),
                AtomicUsize::new(0),
            ),
            job: AtomicPtr::new(std::ptr::null_mut()),
            occupied: AtomicBool::new(false),
            wanted: AtomicUsize::new(0),
        }
    }

    /// Does one piece, if one is open.
    fn work(&self) -> bool {
        let Some(claim) = self.tally.take() else {
            return false;
        };
        // SAFETY: the job was posted before the piece was opened, and outlives the piece.
        let job = unsafe { &*self.job.load(Relaxed) };
        (job.work)(claim.piece - job.first);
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
        self.bench.tally.open_up_to(self.first + count);
        // Each call costs microseconds, so the owner lets one helper get up before it calls another.
        if !RISING.load(Relaxed) {
            wake(self.bench);
        }
    }

    /// Does one piece on this thread, if one is open.
    pub(super) fn help(&self) -> bool {
        self.bench.work()
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let mut pause = Pause::default();
        self.bench.tally.close(|| pause.briefly());
        self.bench.occupied.store(false, Release);
    }
}

/// How many of `wanted` helpers to ask for on a job of `size` bytes. A sleeping core takes longer to
/// wake than a small job takes, so such a job goes alone, unless it looks like one of a series.
pub(super) fn worth_waking(size: usize, wanted: usize) -> usize {
    static LAST_JOB: AtomicCell<Option<Instant>> = AtomicCell::new(None);
    let now = Instant::now();
    let is_in_series = LAST_JOB
        .swap(Some(now))
        .is_some_and(|last| now - last < SERIES_GAP);
    let is_awake = |helper: &Helper| !helper.asleep.load(Relaxed);
    let has_help = HELPERS
        .get()
        .and_then(|all| all.first())
        .is_some_and(is_awake);
    if size >= WORTH_WAKING || is_in_series || has_help {
        wanted
    } else {
        0
    }
}

/// Offers `work` to as many as `wanted` helpers while `body` runs.
pub(super) fn post<R>(work: Work, wanted: usize, body: impl FnOnce(&Posted) -> R) -> R {
    size();
    let unshared = Bench::new();
    let free = BENCHES
        .iter()
        .find(|bench| !bench.occupied.swap(true, Acquire));
    let bench = free.unwrap_or(&unshared);
    let first = bench.tally.end();
    let job = Job { work, first };
    bench.job.store((&raw const job).cast_mut().cast(), Relaxed);
    bench.wanted.store(wanted, Relaxed);
    body(&Posted { bench, first })
}

/// Calls `work` on `0..count`, on as many threads as are free.
pub(super) fn for_each(count: usize, wanted: usize, work: Work) {
    post(work, wanted, |posted| {
        posted.open(count);
        while posted.help() {}
    });
}

/// The number of helpers, which the first call starts. A quarter of the cores, and at least the
/// caller's, are left to the program.
pub(super) fn size() -> usize {
    let start = || {
        let spare_cores = config::machine::cpus() * 3 / 4;
        let count = config::settings()
            .fix(crate::config::Key::CopyThreads)
            .copy_threads();
        let spawn = |rank| {
            let builder = thread::Builder::new().name("cuheap-copy".into());
            let thread = builder.spawn(move || help(rank)).ok()?.thread().clone();
            let asleep = AtomicBool::new(false);
            Some(Helper { thread, asleep })
        };
        // Without a helper, the owners do its share.
        (0..count.unwrap_or(spare_cores.min(MOST_HELPERS)))
            .map_while(spawn)
            .collect()
    };
    HELPERS.get_or_init(start).len()
}

/// Wakes one helper if there is work for it. Each wakes two more, which spares the owner.
fn wake(bench: &Bench) {
    let mut wanted = HELPERS.wait().iter().take(bench.wanted.load(Relaxed));
    let rouse = |helper: &&Helper| {
        helper.asleep.load(Relaxed)
            && bench.tally.backlog() > 1
            && helper.asleep.swap(false, Relaxed)
    };
    if let Some(helper) = wanted.find(rouse) {
        RISING.store(true, Relaxed);
        helper.thread.unpark();
    }
}

fn help(rank: usize) {
    let _no_driver = driver::forbid_on_this_thread();
    let asleep = &HELPERS.wait()[rank].asleep;
    let benches = || {
        let wants_help =
            move |bench: &&Bench| bench.occupied.load(Relaxed) && rank < bench.wanted.load(Relaxed);
        BENCHES.iter().filter(wants_help)
    };
    loop {
        let mut last_work = Instant::now();
        let mut pause = Pause::default();
        while last_work.elapsed() < SPIN {
            // One piece from each bench in turn shares the helpers fairly.
            if benches().filter(|bench| bench.work()).count() > 0 {
                (last_work, pause) = (Instant::now(), Pause::default());
            } else {
                pause.briefly();
            }
        }
        // Work that is opened just before this is missed, which costs its owner only some help.
        asleep.store(true, Relaxed);
        thread::park();
        asleep.store(false, Relaxed);
        RISING.store(false, Relaxed);
        if let Some(bench) = benches().max_by_key(|bench| bench.tally.backlog()) {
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
