//! Adds samples up, and fetches their times once their work has ended.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, Write};
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, Once};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{mem, process};

use super::report::{Activity, Cause, Entry, Repeat, Report};
use super::trace::{Trace, Track};
use crate::base::{lock, wait_until};
use crate::config::settings;
use crate::{Path, driver};

/// A kernel may never end, and the process must.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// Fewer uploads of one range are not worth a hint.
const FEWEST_REPEATS: u64 = 4;
/// The ranges that one call site is watched for.
const MOST_SOURCES: usize = 4096;

/// One launch, copy or prefetch.
pub(crate) struct Sample {
    pub(crate) site: &'static Location<'static>,
    pub(crate) activity: Activity,
    pub(crate) cause: Cause,
    pub(crate) bytes: usize,
    /// For a copy.
    pub(crate) path: Option<Path>,
    /// For a contiguous upload from memory, the host address.
    pub(crate) source: Option<u64>,
    pub(crate) gpu: usize,
    /// The stream's handle, or `None` for work that runs on a host thread.
    pub(crate) stream: Option<usize>,
}

/// Tells when some work ran, once it has ended; `None` if that cannot be known.
pub(crate) type Timer = Box<dyn FnMut() -> Poll<Option<Range<Instant>>> + Send>;

type EntryKey = (&'static Location<'static>, Activity, Cause, &'static str);

/// An entry that samples are still added to.
struct OpenEntry {
    entry: Entry,
    /// How often each range of host memory, by address and size, went up.
    sources: HashMap<(u64, usize), u64>,
}

impl OpenEntry {
    fn add(&mut self, sample: &Sample) {
        self.entry.count += 1;
        self.entry.bytes += sample.bytes as u64;
        // The other causes move only what has changed, or has been evicted.
        let may_be_needless = matches!(
            sample.cause,
            Cause::Explicit | Cause::Implicit | Cause::Mapping
        );
        if let Some(address) = sample.source.filter(|_| may_be_needless) {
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
    /// How many samples came before it.
    serial: u64,
    key: EntryKey,
    bytes: usize,
    track: Track,
    timer: Timer,
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: BTreeMap<EntryKey, OpenEntry>,
    /// Samples whose times are not known yet, oldest first.
    pending: VecDeque<Pending>,
    /// How many samples there have been.
    recorded: u64,
    trace: Option<Trace>,
}

fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(Mutex::default);
    lock(&LEDGER)
}

/// Counts `sample` now, and its time when `timer` has it.
pub(crate) fn record(sample: &Sample, timer: Timer) {
    static BEGUN: Once = Once::new();
    BEGUN.call_once(begin);
    let reason = sample.path.map_or("", Path::reason);
    let key = (sample.site, sample.activity, sample.cause, reason);
    let mut ledger = ledger();
    let open = ledger.entries.entry(key).or_insert_with(|| OpenEntry {
        entry: Entry {
            site: sample.site,
            activity: sample.activity,
            cause: sample.cause,
            count: 0,
            bytes: 0,
            time: Duration::ZERO,
            route: sample.path.map(Path::route),
            path: sample
                .path
                .map_or_else(String::new, |path| path.to_string()),
            repeat: None,
        },
        sources: HashMap::new(),
    });
    open.add(sample);
    let serial = ledger.recorded;
    ledger.recorded += 1;
    ledger.pending.push_back(Pending {
        serial,
        key,
        bytes: sample.bytes,
        track: (sample.gpu, sample.stream),
        timer,
    });
    ledger.fetch_oldest_times();
    // Looking past a long kernel only when the list is about to grow keeps the cost constant.
    if ledger.pending.len() == ledger.pending.capacity() {
        ledger.fetch_all_times();
    }
}

/// Reads the ledger once it has the times of the work so far. A forked child's is empty: the
/// samples and the trace are its parent's, and so may the lock be.
pub(super) fn read(report: fn(&mut Ledger) -> Report) -> Report {
    match RECORDER.load(Relaxed) == process::id() {
        true => report(&mut settled(None)),
        false => Report::default(),
    }
}

/// The ledger, once it has the times of the work recorded so far or `patience` has run out.
fn settled(patience: Option<Duration>) -> MutexGuard<'static, Ledger> {
    let recorded = ledger().recorded;
    let has_all_times = wait_until(patience, || {
        let mut ledger = ledger();
        ledger.fetch_oldest_times();
        (ledger.pending.front()).is_none_or(|oldest| oldest.serial >= recorded)
    });
    let mut ledger = ledger();
    if !has_all_times {
        ledger.fetch_all_times();
    }
    ledger
}

impl Ledger {
    /// Stops at the first work that has not ended.
    fn fetch_oldest_times(&mut self) {
        while let Some(mut oldest) = self.pending.pop_front() {
            if !self.fetch_time(&mut oldest) {
                return self.pending.push_front(oldest);
            }
        }
    }

    fn fetch_all_times(&mut self) {
        let mut pending = mem::take(&mut self.pending);
        pending.retain_mut(|sample| !self.fetch_time(sample));
        pending.reserve(pending.len());
        self.pending = pending;
    }

    /// Tells whether the work of `sample` has ended, and if so enters its time.
    fn fetch_time(&mut self, sample: &mut Pending) -> bool {
        let Poll::Ready(span) = (sample.timer)() else {
            return false;
        };
        if let (Some(span), Some(open)) = (span, self.entries.get_mut(&sample.key)) {
            open.entry.time += span.end - span.start;
            if let Some(trace) = &mut self.trace {
                trace.add(&open.entry, sample.bytes, sample.track, span);
            }
        }
        true
    }

    pub(super) fn report(&self) -> Report {
        let entries = self.entries.values().map(|open| &open.entry);
        Report {
            entries: entries.filter(|entry| entry.count > 0).cloned().collect(),
        }
    }

    /// The entries stay, for the trace of work that other threads have queued since the wait.
    pub(super) fn take(&mut self) -> Report {
        let report = self.report();
        for OpenEntry { entry, sources } in self.entries.values_mut() {
            (entry.count, entry.bytes, entry.time, entry.repeat) = (0, 0, Duration::ZERO, None);
            sources.clear();
        }
        report
    }
}

/// The process that records, or 0 before the first sample.
static RECORDER: AtomicU32 = AtomicU32::new(0);

fn begin() {
    ledger().trace = settings().trace().and_then(Trace::create);
    RECORDER.store(process::id(), Relaxed);
    driver::at_exit(finish);
}

/// Prints the table and ends the trace, as far as the settings ask. It is called at exit, while the
/// driver is still open. Only the first call acts.
fn finish() {
    static FINISHED: AtomicBool = AtomicBool::new(false);
    let is_due = RECORDER.load(Relaxed) == process::id() && !FINISHED.swap(true, Relaxed);
    if is_due && (settings().profile() || settings().trace().is_some()) {
        let mut ledger = settled(Some(EXIT_PATIENCE));
        if let Some(trace) = ledger.trace.take() {
            trace.finish();
        }
        if settings().profile() {
            let _ = io::stderr().write_all(format!("{}\n", ledger.report()).as_bytes());
        }
    }
}
