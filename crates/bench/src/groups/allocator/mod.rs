//! `Heap` beside other global allocators. Each figure comes from a process of its own.

pub mod workloads;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, ensure};
use cuheap::{Kind, Policy, Queue};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::Task;
use crate::harness::timing::on_threads;
use crate::harness::{Allocator, Job, MIB, Report, Row, Runner, Table, Target, Unit, Worker};
use crate::harness::{digits, memory, threads_name};
use workloads::WORKLOADS;

const ENTRANTS: [(&str, Allocator); 6] = [
    ("cuheap", Allocator::Heap),
    ("pinned", Allocator::Heap),
    ("glibc", Allocator::System),
    ("mimalloc", Allocator::Mimalloc),
    ("jemalloc", Allocator::Jemalloc),
    ("snmalloc", Allocator::Snmalloc),
];
const PLAIN: usize = 0;
const PINNED: usize = 1;
const GLIBC: usize = 2;
const MIMALLOC: usize = 3;
const PEERS: std::ops::Range<usize> = GLIBC..ENTRANTS.len();

/// The other allocators with their names, glibc first.
pub fn peers() -> impl Iterator<Item = (&'static str, Allocator)> {
    PEERS.map(|peer| ENTRANTS[peer])
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Usage {
    seconds: f64,
    bytes: f64,
    checksum: u64,
}

/// One workload on one number of threads, with a `Usage` for each entrant.
struct Line {
    name: String,
    usage: Vec<Usage>,
}

pub fn measure(worker: &Worker, workload: usize, threads: usize) -> Result<()> {
    let is_pinned =
        worker.allocator == Allocator::Heap && cuheap::settings().policy() == Policy::Pinned;
    // Until a program uses a GPU, its twins get their pages only as they are touched.
    let before = memory::held()?;
    let _queue = is_pinned.then(|| Queue::open(0)).transpose()?;
    let for_driver = memory::held()?.saturating_sub(before);
    let work = &(WORKLOADS[workload].prepare)(threads);
    let checksum = &AtomicU64::new(0);
    let round = on_threads(threads, |thread| {
        let mut rng = Rng::with_seed(thread as u64);
        move || {
            checksum.fetch_add(work(thread, &mut rng), Relaxed);
            Ok(())
        }
    })?;
    let bytes = if is_pinned {
        let pinned = cuheap::stats().kind(Kind::Pinned);
        ensure!(
            pinned.peak > 0 && pinned.fallbacks == 0,
            "the heap was not all pinned:\n{}",
            cuheap::stats()
        );
        // The resident peak could count a twin's pages twice. The segments that have been returned
        // are added back whole, which is the most that they can have held.
        (memory::held()? + (pinned.peak_reserved - pinned.reserved)).saturating_sub(for_driver)
    } else {
        memory::peak_resident()?
    };
    worker.send(&Usage {
        seconds: round.all,
        bytes: bytes as f64,
        checksum: checksum.load(Relaxed),
    });
    Ok(())
}

pub fn run(runner: &mut Runner) -> Report {
    let mut lines = Vec::new();
    for (workload, about) in WORKLOADS.iter().enumerate() {
        for threads in [1, 2, 16] {
            let name = format!("{}, {}", about.name, threads_name(threads));
            if runner.filter.admits(&name) {
                lines.extend(run_line(runner, name, Task::Workload { workload, threads }));
            }
        }
    }
    if lines.is_empty() {
        return Report::default();
    }
    Report::from_iter([
        grid(
            "Time of a round, ms",
            &lines,
            |usage| usage.seconds * 1e3,
            ("Best peer / cuheap", best_peer),
        ),
        grid(
            "Peak memory, MiB",
            &lines,
            |usage| usage.bytes / MIB as f64,
            ("mimalloc / cuheap", |_| MIMALLOC),
        ),
        Row::table("Summary", &summary(&lines)),
    ])
}

fn run_line(runner: &mut Runner, name: String, task: Task) -> Option<Line> {
    let mut usage: Vec<Usage> = Vec::new();
    for (entrant, (_, allocator)) in ENTRANTS.into_iter().enumerate() {
        let job = Job::new(allocator, task);
        let job = if entrant == PINNED {
            job.pinned().with("CUHEAP_MIN_SIZE", "0")
        } else {
            // A driver that is loaded and never used would only add to everyone's memory.
            job.without_driver()
        };
        usage.extend(runner.run::<_, Usage>(job));
    }
    if usage.iter().any(|each| each.checksum != usage[0].checksum) {
        runner.fail(format!("{name}: the allocators' results differ"));
        return None;
    }
    (usage.len() == ENTRANTS.len()).then_some(Line { name, usage })
}

fn peer_with_least(cost: impl Fn(usize) -> f64) -> usize {
    PEERS
        .min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
        .expect("there are peers")
}

fn best_peer(line: &Line) -> usize {
    peer_with_least(|peer| line.usage[peer].seconds)
}

fn geometric_mean(lines: &[Line], entrant: usize, figure: fn(&Usage) -> f64) -> f64 {
    let logs = lines.iter().map(|line| figure(&line.usage[entrant]).ln());
    (logs.sum::<f64>() / lines.len() as f64).exp()
}

fn grid(
    title: &str,
    lines: &[Line],
    figure: fn(&Usage) -> f64,
    (ratio_name, rival): (&str, fn(&Line) -> usize),
) -> Table {
    let names = ENTRANTS.map(|(name, _)| name);
    let mut table = Table::new(title, [&["Work"][..], &names, &[ratio_name]].concat());
    for line in lines {
        let ratio = figure(&line.usage[rival(line)]) / figure(&line.usage[PLAIN]);
        let figures = line.usage.iter().map(figure).chain([ratio]).map(digits);
        table.push([line.name.clone()].into_iter().chain(figures));
    }
    table
}

fn summary(lines: &[Line]) -> Vec<Row> {
    type Figure = (Unit, fn(&Usage) -> f64);
    let time: Figure = (Unit::Seconds, |usage| usage.seconds);
    let memory: Figure = (Unit::Bytes, |usage| usage.bytes);
    let peer_name = |peer: usize| {
        if peer == PLAIN {
            "plain"
        } else {
            ENTRANTS[peer].0
        }
    };

    let mean = |what: &str, (unit, figure): Figure, ours: usize, peer: usize, target: Target| {
        let mean_of = |entrant| geometric_mean(lines, entrant, figure);
        let name = format!("{what}, geometric mean");
        Row::new(
            name,
            unit,
            mean_of(ours),
            (peer_name(peer), mean_of(peer)),
            target,
        )
    };
    let worst = |what: &str,
                 (unit, figure): Figure,
                 ours: usize,
                 peer: fn(&Line) -> usize,
                 target: Target| {
        let rows = lines.iter().map(|line| {
            let (name, peer) = (format!("{what}, worst: {}", line.name), peer(line));
            let against = (peer_name(peer), figure(&line.usage[peer]));
            Row::new(name, unit, figure(&line.usage[ours]), against, target)
        });
        Row::worst_first(rows).swap_remove(0)
    };

    let lead = |peer| match peer {
        GLIBC => Target::Times(2.0),
        MIMALLOC => Target::Times(1.5),
        _ => Target::Times(1.0),
    };
    let leanest = peer_with_least(|peer| geometric_mean(lines, peer, memory.1));
    let mut rows: Vec<_> = PEERS
        .map(|peer| mean("time", time, PLAIN, peer, lead(peer)))
        .collect();
    rows.extend([
        worst("time", time, PLAIN, best_peer, Target::Within(1.10)),
        mean("memory", memory, PLAIN, leanest, Target::Within(1.10)),
        worst("memory", memory, PLAIN, |_| MIMALLOC, Target::Within(1.15)),
        mean("pinned heap", time, PINNED, PLAIN, Target::Within(1.15)),
        worst("pinned heap", time, PINNED, |_| PLAIN, Target::Within(1.15)),
    ]);
    rows
}
