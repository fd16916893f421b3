//! Medians of interleaved runs, on one thread and on many.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

/// What `work` returned, and how long it took.
pub fn timed<T, E: Into<anyhow::Error>>(
    work: impl FnOnce() -> Result<T, E>,
) -> Result<(T, Duration)> {
    let start = Instant::now();
    let value = work().map_err(Into::into)?;
    Ok((value, start.elapsed()))
}

/// The time that `make` takes, and then dropping its value. `inspect` runs between, off the clock.
pub fn timed_with_drop<T, E: Into<anyhow::Error>>(
    make: impl FnOnce() -> Result<T, E>,
    inspect: impl FnOnce(&T) -> Result<()>,
) -> Result<Duration> {
    let (value, time) = timed(make)?;
    inspect(&value)?;
    let start = Instant::now();
    drop(value);
    Ok(time + start.elapsed())
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The least of `values` that `percent` of them do not exceed.
pub fn percentile(percent: usize, values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent).div_ceil(100) - 1]
}

/// How long a race lasts.
#[derive(Clone, Copy)]
pub struct Effort {
    /// An entrant runs again and again for this long, and then the next has its turn.
    turn: Duration,
    /// An entrant that has used this much time sits out the remaining turns.
    limit: Duration,
}

impl Effort {
    pub const QUICK: Self = Self::from_millis(1, 300);
    pub const NORMAL: Self = Self::from_millis(4, 400);
    pub const THOROUGH: Self = Self::from_millis(15, 600);

    const fn from_millis(turn: u64, limit: u64) -> Self {
        Self {
            turn: Duration::from_millis(turn),
            limit: Duration::from_millis(limit),
        }
    }
}

/// A turn's first run pays for what the entrant before left behind, such as freed device memory.
/// It does not count unless it is longer than this.
const LEAD_IN: Duration = Duration::from_millis(10);

/// One run in a race.
#[derive(Clone, Copy)]
pub struct Run {
    pub entrant: usize,
    /// Whether to check the result. Such a run is not counted, since checking disturbs the caches.
    pub checked: bool,
}

/// What one run of an entrant takes, in seconds.
#[derive(Clone, Copy)]
pub struct Timing {
    pub median: f64,
    /// The mean CPU time, over all threads.
    pub cpu: f64,
}

/// Times `entrants` ways of doing one thing. They take turns, so that drift falls on all alike.
/// `run` returns the time of the part that counts. An entrant's first run warms it up and is
/// checked, as is one more at the end unless it is out of time.
pub fn race(
    effort: Effort,
    entrants: usize,
    mut run: impl FnMut(Run) -> Result<Duration>,
) -> Result<Vec<Timing>> {
    #[derive(Clone, Default)]
    struct Record {
        times: Vec<f64>,
        used: Duration,
        cpu: Duration,
    }

    let turns = if cuheap_support::on_simulator() { 1 } else { 5 };
    let mut records = vec![Record::default(); entrants];
    for entrant in 0..entrants {
        run(Run {
            entrant,
            checked: true,
        })?;
    }
    for _ in 0..turns {
        for (entrant, record) in records.iter_mut().enumerate() {
            if record.used > effort.limit {
                continue;
            }
            let mut once = || {
                run(Run {
                    entrant,
                    checked: false,
                })
            };
            let (start, mut cpu_at_start) = (Instant::now(), cpu_time());
            let earlier = record.times.len();
            match once()? {
                first if first < LEAD_IN => cpu_at_start = cpu_time(),
                first => record.times.push(first.as_secs_f64()),
            }
            while record.times.len() == earlier || start.elapsed() < effort.turn {
                record.times.push(once()?.as_secs_f64());
            }
            record.used += start.elapsed();
            record.cpu += cpu_time() - cpu_at_start;
        }
    }
    for entrant in (0..entrants).filter(|&entrant| records[entrant].used <= effort.limit) {
        run(Run {
            entrant,
            checked: true,
        })?;
    }
    let timing = |record: Record| Timing {
        cpu: record.cpu.as_secs_f64() / record.times.len() as f64,
        median: median(record.times),
    };
    Ok(records.into_iter().map(timing).collect())
}

/// The medians of a [`race`] between a fixed number of entrants.
pub fn medians<const N: usize>(
    effort: Effort,
    run: impl FnMut(Run) -> Result<Duration>,
) -> Result<[f64; N]> {
    let timings = race(effort, N, run)?;
    Ok(std::array::from_fn(|entrant| timings[entrant].median))
}

/// The CPU time that all of this process's threads have used.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` can be written.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// What one round on several threads takes, in seconds.
pub struct Round {
    /// From the first thread's start to the last one's end.
    pub all: f64,
    /// For the median thread.
    pub each: f64,
}

/// The median of five rounds after a warm-up. Each thread gets its work from `prepare`, which is
/// given its number, and all start each round together. Thread 0 is the caller's.
pub fn on_threads<W: FnMut() -> Result<()>>(
    threads: usize,
    prepare: impl Fn(usize) -> W + Sync,
) -> Result<Round> {
    const ROUNDS: usize = 5;
    let barrier = Barrier::new(threads);
    let play = |thread| -> Result<Vec<_>> {
        let mut work = prepare(thread);
        let round = |_| {
            barrier.wait();
            let start = Instant::now();
            work().map(|()| start..Instant::now())
        };
        // A thread that has failed still goes to every barrier.
        let rounds: Vec<_> = (0..=ROUNDS).map(round).collect();
        barrier.wait();
        rounds.into_iter().collect()
    };
    let spans = thread::scope(|scope| {
        let others: Vec<_> = (1..threads)
            .map(|thread| scope.spawn(move || play(thread)))
            .collect();
        let own = play(0);
        let others = others
            .into_iter()
            .map(|other| other.join().expect("a panic aborts"));
        others.chain([own]).collect::<Result<Vec<_>>>()
    })?;

    let spans_in = |round: usize| spans.iter().map(move |thread| thread[round].clone());
    let all = |round| spans_in(round).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    let seconds = |span: std::ops::Range<Instant>| (span.end - span.start).as_secs_f64();
    Ok(Round {
        all: median((1..=ROUNDS).filter_map(all).map(seconds)),
        each: median((1..=ROUNDS).flat_map(spans_in).map(seconds)),
    })
}

/// The seconds that one short call takes while `threads` threads all make it. `prepare` gives each
/// thread its call, which is repeated for some milliseconds in each round.
pub fn per_call<C: FnMut() -> Result<()>>(
    threads: usize,
    prepare: impl Fn(usize) -> C + Sync,
) -> Result<f64> {
    let repeated = |calls: usize| {
        let round = on_threads(threads, |thread| {
            let mut call = prepare(thread);
            move || (0..calls).try_for_each(|_| call())
        })?;
        anyhow::Ok(round.each / calls as f64)
    };
    // Threads overlap only once a round outlasts their waking, so the count grows in steps.
    let mut calls = 4;
    loop {
        let seconds = repeated(calls)?;
        if seconds * calls as f64 > 3e-3 {
            return Ok(seconds);
        }
        calls = ((5e-3 / seconds) as usize).min(calls * 30);
    }
}

/// The seconds that `allocate` and dropping its value take, while `threads` threads all do so.
pub fn per_pair<T>(threads: usize, allocate: impl Fn() -> Result<T> + Sync) -> Result<f64> {
    per_call(threads, |_| || allocate().map(|it| drop(black_box(it))))
}
