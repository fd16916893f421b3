//! Adds samples up, and fetches their times once their work has ended.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Display;
use std::io::{self, Write};
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, Once, PoisonError};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{process, thread};

use super::report::{Activity, Cause, Entry, Repeat, Report};
use super::trace::{Trace, Track};
use crate::config::settings;
use crate::counters::Route;

/// A kernel may never end, and the process must.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// Fewer uploads of one range are not worth a hint.
const FEWEST_REPEATS: u64 = 4;
/// The ranges that one call site is watched for.
const MOST_SOURCES: usize = 4096;

/// One launch, copy or prefetch.
pub(crate) struct Sample<'a> {
    pub(crate) site: &'static Location<'static>,
    pub(crate) activity: Activity,
    pub(crate) cause: Cause,
    pub(crate) bytes: usize,
    /// For a copy: the route, the reason for it, and both in words.
    pub(crate) path: Option<(Route, &'static str, &'a dyn Display)>,
    /// For a contiguous upload from memory, the host address.
    pub(crate) source: Option<u64>,
    pub(crate) gpu: usize,
    /// The stream's handle, or `None` for work that runs on a host thread.
    pub(crate) stream: Option<usize>,
}

/// Tells when some work ran, once it has ended; `None` if that cannot be known.
pub(crate) type Timer = Box<dyn FnMut() -> Poll<Option<Range<Instant>>> + Send>;

type Key = (&'static Location<'static>, Activity, Cause, &'static str);

struct Tally {
    entry: Entry,
    /// How often each range of host memory, by address and size, went up.
    sources: HashMap<(u64, usize), u64>,
}

impl Tally {
    fn add(&mut self, sample: &Sample) {
        self.entry.count += 1;
        self.entry.bytes += sample.bytes as u64;
        // An update is the way to move data that has changed.
        if let Some(address) = sample.source.filter(|_| sample.cause != Cause::Update) {
            if self.sources.len() == MOST_SOURCES {
                self.sources.clear();
            }
            let times = self.sources.entry((address, sample.bytes)).or_default();
            *times += 1;
            let most = self
                .entry
                .repeat
                .map_or(FEWEST_REPEATS - 1, |repeat| repeat.times);
            if *times > most {
                let (address, size, times) = (address as usize, sample.bytes, *times);
                self.entry.repeat = Some(Repeat {
                    address,
                    size,
                    times,
                });
            }
        }
    }
}

struct Pending {
    key: Key,
    bytes: usize,
    track: Track,
    timer: Timer,
}

#[derive(Default)]
pub(super) struct Ledger {
    tallies: BTreeMap<Key, Tally>,
    /// Samples whose times are not known yet, oldest first.
    pending: VecDeque<Pending>,
    /// How many samples have left `pending`.
    timed: u64,
    trace: Option<Trace>,
}

fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(Mutex::default);
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts `sample` now, and its time when `timer` has it.
pub(crate) fn record(sample: &Sample, timer: Timer) {
    static BEGUN: Once = Once::new();
    BEGUN.call_once(begin);
    let reason = sample.path.map_or("", |(_, reason, _)| reason);
    let key = (sample.site, sample.activity, sample.cause, reason);
    let mut ledger = ledger();
    let tally = ledger.tallies.entry(key).or_insert_with(|| Tally {
        entry: Entry {
            site: sample.site,
            activity: sample.activity,
            cause: sample.cause,
            count: 0,
            bytes: 0,
            time: Duration::ZERO,
            route: sample.path.map(|(route, ..)| route),
            path: sample
                .path
                .map_or_else(String::new, |(.., words)| words.to_string()),
            repeat: None,
        },
        sources: HashMap::new(),
    });
    tally.add(sample);
    let (bytes, track) = (sample.bytes, (sample.gpu, sample.stream));
    ledger.pending.push_back(Pending {
        key,
        bytes,
        track,
        timer,
    });
    ledger.fetch_times();
}

/// The ledger, once it has the times of the work recorded so far or `deadline` has passed.
pub(super) fn settled(deadline: Option<Instant>) -> MutexGuard<'static, Ledger> {
    let mut recorded = None;
    loop {
        let mut ledger = ledger();
        let recorded = *recorded.get_or_insert(ledger.timed + ledger.pending.len() as u64);
        ledger.fetch_times();
        if ledger.timed >= recorded || deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return ledger;
        }
        drop(ledger);
        thread::sleep(Duration::from_micros(100));
    }
}

impl Ledger {
    fn fetch_times(&mut self) {
        while let Some(oldest) = self.pending.front_mut()
            && let Poll::Ready(span) = (oldest.timer)()
        {
            if let (Some(span), Some(tally)) = (span, self.tallies.get_mut(&oldest.key)) {
                tally.entry.time += span.end - span.start;
                if let Some(trace) = &mut self.trace {
                    trace.add(&tally.entry, oldest.bytes, oldest.track, span);
                }
            }
            self.pending.pop_front();
            self.timed += 1;
        }
    }

    pub(super) fn report(&self) -> Report {
        let entries = self.tallies.values().map(|tally| &tally.entry);
        Report {
            entries: entries.filter(|entry| entry.count > 0).cloned().collect(),
        }
    }

    /// The tallies stay, for the trace of work that other threads have queued since the wait.
    pub(super) fn take(&mut self) -> Report {
        let report = self.report();
        for Tally { entry, sources } in self.tallies.values_mut() {
            (entry.count, entry.bytes, entry.time, entry.repeat) = (0, 0, Duration::ZERO, None);
            sources.clear();
        }
        report
    }
}

/// The process that records, until it has finished. A forked child has its parent's samples.
static RECORDER: AtomicU32 = AtomicU32::new(0);

fn begin() {
    ledger().trace = settings().trace().and_then(Trace::create);
    RECORDER.store(process::id(), Relaxed);
}

/// Prints the table and ends the trace, as far as the settings ask. It is called at exit, while the
/// driver is still open. Only the first call acts.
pub(crate) fn finish() {
    let is_recorder = RECORDER.swap(0, Relaxed) == process::id();
    if is_recorder && (settings().profile() || settings().trace().is_some()) {
        let mut ledger = settled(Some(Instant::now() + EXIT_PATIENCE));
        if let Some(trace) = ledger.trace.take() {
            trace.finish();
        }
        if settings().profile() {
            let _ = io::stderr().write_all(format!("{}\n", ledger.report()).as_bytes());
        }
    }
}
