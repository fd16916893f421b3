//! The worker threads. They only copy, and never call the driver.
//!
//! An owner posts numbered pieces of work in a slot, and opens them as they become possible. Anyone
//! takes the next open piece, the owner too, so that no work depends on a worker being there.

use std::cell::Cell;
use std::hint;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicUsize};
use std::sync::{Once, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam::atomic::AtomicCell;

use super::scheduling::{Schedule, current_core};
use super::tally::Tally;
use crate::config::{self, Key};
use crate::heap::Scope;
use crate::{base, driver};

/// More threads than this add nothing to what the link carries.
const MOST_WORKERS: usize = 12;
/// Long enough to span the gaps within a copy, and between those of a loop.
const SPIN: Duration = Duration::from_micros(300);

/// A woken worker that has no core after this long is probably waiting for a busy one.
const LONGEST_WAKING: Duration = Duration::from_micros(150);

/// A job of this size outlasts the waking of the workers.
const WORTH_WAKING: usize = 2 << 20;
/// A job that begins this soon after another has ended is taken for one of a series.
const SERIES_GAP: Duration = Duration::from_millis(1);

/// Does the piece of a given number.
type PieceFn<'a> = &'a (dyn Fn(usize) + Sync);

struct Job<'a> {
    work: PieceFn<'a>,
    /// The slot's number for piece 0.
    first: usize,
}

struct JobSlot {
    tally: Tally,
    /// Valid while any piece that has been taken is unfinished.
    job: AtomicPtr<Job<'static>>,
    occupied: AtomicBool,
    /// How many workers the job has a use for. The others leave it alone, and can sleep.
    wanted: AtomicUsize,
    /// The core that the owner was on when it posted the job.
    core: AtomicI32,
}

static JOB_SLOTS: [JobSlot; 8] = [const { JobSlot::new() }; 8];
/// Whether a worker has been woken, and has yet to wake others.
static WAKING: AtomicBool = AtomicBool::new(false);
/// When the latest job ended.
static LAST_END: AtomicCell<Option<Instant>> = AtomicCell::new(None);
static WORKERS: OnceLock<Vec<Worker>> = OnceLock::new();

#[derive(Default)]
struct Worker {
    /// Set by the worker when it starts, which it does only once it is needed.
    thread: OnceLock<Thread>,
    asleep: AtomicBool,
}

impl JobSlot {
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
            core: AtomicI32::new(-1),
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
    slot: &'a JobSlot,
    first: usize,
    /// Since when the owner has been leaving the waking to a worker.
    waking_since: Cell<Option<Instant>>,
}

impl Posted<'_> {
    /// Lets the first `count` pieces be done.
    pub(super) fn open(&self, count: usize) {
        self.slot.tally.open_up_to(self.first + count);
        // Waking costs microseconds, so the owner lets one worker get up before it wakes another.
        if WAKING.load(Relaxed) {
            let since = self.waking_since.get().unwrap_or_else(Instant::now);
            if since.elapsed() < LONGEST_WAKING {
                return self.waking_since.set(Some(since));
            }
        }
        self.waking_since.set(None);
        wake(self.slot);
    }

    /// Does one piece on this thread, if one is open.
    pub(super) fn help(&self) -> bool {
        self.slot.work()
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let mut pause = Pause::default();
        self.slot.tally.close(|| pause.briefly());
        self.slot.occupied.store(false, Release);
        note_end();
    }
}

/// Notes that a job has ended, so that one which follows at once is known for one of a series.
pub(super) fn note_end() {
    LAST_END.store(Some(Instant::now()));
}

/// A sleeping core takes longer to wake than a small job takes, so such a job goes alone, unless it looks
/// like one of a series.
pub(super) fn is_worth_waking(size: usize) -> bool {
    let is_in_series = || (LAST_END.load()).is_some_and(|last| last.elapsed() < SERIES_GAP);
    let is_awake = |worker: &Worker| !worker.asleep.load(Relaxed) && worker.thread.get().is_some();
    let has_help = || WORKERS.get().is_some_and(|all| all.iter().any(is_awake));
    size >= WORTH_WAKING || has_help() || is_in_series()
}

/// How many of `wanted` workers to ask for on a job of `size` bytes.
pub(super) fn worth_waking(size: usize, wanted: usize) -> usize {
    if is_worth_waking(size) { wanted } else { 0 }
}

/// Offers `work` to as many as `wanted` workers while `body` runs.
pub(super) fn post<R>(work: PieceFn, wanted: usize, body: impl FnOnce(&Posted) -> R) -> R {
    if wanted > 0 {
        start();
    }
    let unshared = JobSlot::new();
    let free = JOB_SLOTS
        .iter()
        .find(|slot| !slot.occupied.swap(true, Acquire));
    let slot = free.unwrap_or(&unshared);
    let first = slot.tally.end();
    let job = Job { work, first };
    slot.job.store((&raw const job).cast_mut().cast(), Relaxed);
    slot.wanted.store(wanted, Relaxed);
    slot.core.store(current_core(), Relaxed);
    body(&Posted {
        slot,
        first,
        waking_since: Cell::new(None),
    })
}

/// Calls `work` on `0..pieces`, on as many threads as are free.
pub(super) fn for_each(pieces: usize, wanted: usize, work: PieceFn) {
    post(work, wanted, |posted| {
        posted.open(pieces);
        while posted.help() {
            posted.open(pieces);
        }
    });
}

/// All the workers that there may be. A quarter of the cores, and at least the caller's, are left to the
/// program.
fn all() -> &'static [Worker] {
    WORKERS.get_or_init(|| {
        let spare_cores = config::machine::cpus() * 3 / 4;
        let count = config::settings().fix(Key::CopyThreads).copy_threads();
        let ranks = 0..count.unwrap_or(spare_cores.min(MOST_WORKERS));
        ranks.map(|_| Worker::default()).collect()
    })
}

pub(super) fn count() -> usize {
    all().len()
}

/// Starts the first worker, if it is not there yet. Each starts two more when there is work for them, so
/// an owner pays for one thread at most.
pub(super) fn start() {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| spawn(0));
}

/// Without a worker, the owners do its share.
fn spawn(rank: usize) {
    if rank < count() {
        base::thread::spawn(c"cuheap-copy", move || help(rank));
    }
}

/// Wakes one worker if there is work for it. Each wakes two more, which spares the owner.
fn wake(slot: &JobSlot) {
    let mut wanted = all().iter().take(slot.wanted.load(Relaxed));
    let rouse = |worker: &&Worker| {
        worker.asleep.load(Relaxed)
            && slot.tally.backlog() > 1
            && worker.asleep.swap(false, Relaxed)
    };
    if let Some(worker) = wanted.find(rouse) {
        WAKING.store(true, Relaxed);
        worker.thread.wait().unpark();
    }
}

fn help(rank: usize) {
    let _own = Scope::for_own_state();
    let _no_driver = driver::forbid_on_this_thread();
    let Worker { thread, asleep } = &all()[rank];
    thread.get_or_init(thread::current);
    let mut schedule = Schedule::of_this_thread();
    let slots_for = |rank| {
        let wants_help =
            move |slot: &&JobSlot| slot.occupied.load(Relaxed) && rank < slot.wanted.load(Relaxed);
        JOB_SLOTS.iter().filter(wants_help)
    };
    let slots = || slots_for(rank);
    let mut unstarted = (2 * rank + 1..=2 * rank + 2).peekable();
    let mut start_others = || {
        let is_needed = |&other: &usize| slots_for(other).any(|slot| slot.tally.backlog() > 1);
        while let Some(other) = unstarted.next_if(is_needed) {
            spawn(other);
        }
    };
    loop {
        schedule.resume(count());
        start_others();
        let mut last_work = Instant::now();
        // Every piece passes through its owner, so a worker must not keep an owner from its core.
        let displaces_owner = || slots().any(|slot| slot.core.load(Relaxed) == current_core());
        while let now = Instant::now()
            && now - last_work < SPIN
            && !displaces_owner()
        {
            schedule.yield_if_due(now);
            // One piece from each slot in turn shares the workers fairly.
            if slots().filter(|slot| slot.work()).count() > 0 {
                start_others();
                last_work = Instant::now();
            } else {
                spin();
            }
        }
        // Work that is opened just before this is missed, which costs its owner only some help.
        asleep.store(true, Relaxed);
        thread::park();
        asleep.store(false, Relaxed);
        WAKING.store(false, Relaxed);
        if let Some(slot) = slots().max_by_key(|slot| slot.tally.backlog()) {
            wake(slot);
            wake(slot);
        }
    }
}

/// It does not yield: where every core is busy, that would give the core away for milliseconds. Nor does
/// it back off, which would add microseconds to the start of each piece.
fn spin() {
    (0..8).for_each(|_| hint::spin_loop());
}

/// An owner's wait for its workers or its DMAs, which usually takes microseconds.
#[derive(Default)]
pub(super) struct Pause(Option<Instant>);

impl Pause {
    pub(super) fn briefly(&mut self) {
        match self.0.get_or_insert_with(Instant::now).elapsed() < SPIN {
            true => spin(),
            // A worker may have lost its core in mid-piece, and can have this one.
            false => thread::sleep(Duration::from_micros(20)),
        }
    }
}
