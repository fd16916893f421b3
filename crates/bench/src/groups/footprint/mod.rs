//! The memory that ordinary programs hold under `Heap` and under other global allocators. Each
//! figure comes from a process of its own.

pub mod programs;

use std::hint::black_box;

use anyhow::{Result, ensure};
use cuheap::{Kind, Queue};
use serde::{Deserialize, Serialize};

use super::{Task, allocator};
use crate::harness::{Allocator, Job, MIB, Report, Row, Runner, Table, Target, Unit, Worker};
use crate::harness::{digits, memory};
use Mode::{NoDriver, Pinned, PinnedAlloc, Plain};

/// Against glibc.
const TARGET: Target = Target::WithinPlus(1.25, 16 * MIB);

/// How a program uses cuheap. The peers run as `Plain`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Mode {
    /// The `nomanaged` policy, with no driver.
    Plain,
    /// The `pinned` policy, in a program that has opened a queue.
    Pinned,
    /// `PinnedAlloc` under the `nomanaged` policy, in a program that has opened a queue.
    PinnedAlloc,
    /// The `pinned` policy, with no driver.
    NoDriver,
}

impl Mode {
    fn suffix(self) -> &'static str {
        match self {
            Plain => "",
            Pinned => ", pinned",
            PinnedAlloc => ", PinnedAlloc",
            NoDriver => ", pinned with no driver",
        }
    }

    fn uses_gpu(self) -> bool {
        matches!(self, Pinned | PinnedAlloc)
    }

    fn is_pinned_policy(self) -> bool {
        matches!(self, Pinned | NoDriver)
    }
}

type Program = fn(&Gauge) -> Result<usize>;

struct Case {
    name: &'static str,
    program: Program,
    modes: &'static [Mode],
    cores: Option<usize>,
    /// Its processes then run at once, to save time.
    mostly_sleeps: bool,
}

const fn case(name: &'static str, program: Program, modes: &'static [Mode]) -> Case {
    Case {
        name,
        program,
        modes,
        cores: None,
        mostly_sleeps: false,
    }
}

const CASES: [Case; 15] = {
    use programs::*;
    [
        case("sparse writes to 1 GiB", sparse_writes, &[Plain]),
        case("1,000 roomy buffers", roomy_buffers, &[Plain, Pinned]),
        case("roomy buffers after full ones", roomy_after_full, &[Plain]),
        case("200 grown vectors", grown_vectors, &[Plain]),
        case("200 threads hold 8 MiB", holding_threads, &[Plain]),
        case("200 threads asleep, trimmed", trimmed_sleepers, &[Plain]),
        Case {
            mostly_sleeps: true,
            ..case("200 threads asleep for 3 s", idle_sleepers, &[Plain])
        },
        Case {
            cores: Some(2),
            ..case("one thread frees, peak", one_thread_frees, &[Plain])
        },
        case(
            "Vec of 1,100 MiB, peak",
            growing_vector,
            &[Plain, Pinned, PinnedAlloc],
        ),
        case(
            "30 shrunk vectors",
            shrunk_vectors,
            &[Plain, Pinned, PinnedAlloc],
        ),
        case(
            "30 shrunk from 1 to 256 MiB",
            shrunk_from_many_sizes,
            &[Plain, Pinned, PinnedAlloc],
        ),
        case("185 forks", forks, &[Plain, Pinned]),
        case("untouched 1 GiB", untouched_zeros, &[Plain, NoDriver]),
        case("core dump, 64 MiB live", core_dump, &[Plain]),
        case("mlockall", lock_all, &[Plain]),
    ]
};

/// Tells how much memory use has grown since a program began.
pub struct Gauge<'a> {
    worker: &'a Worker,
    mode: Mode,
    at_start: usize,
}

impl Gauge<'_> {
    /// The growth now, with `live` not yet dropped.
    fn holding<T>(&self, mut live: T) -> Result<usize> {
        black_box(&mut live);
        Ok(memory::held()?.saturating_sub(self.at_start))
    }

    /// The growth at its highest during `work`.
    fn peak(&self, work: impl FnOnce() -> Result<()>) -> Result<usize> {
        // The kernel's own peak misses no moment, but miscounts shared memory.
        let peak = match self.mode {
            Plain => work().and_then(|()| memory::peak_resident())?,
            _ => memory::sampled_peak(work)?,
        };
        Ok(peak.saturating_sub(self.at_start))
    }
}

pub fn measure(worker: &Worker, case: usize, mode: Mode) -> Result<()> {
    let _queue = mode.uses_gpu().then(|| Queue::open(0)).transpose()?;
    let at_start = memory::held()?;
    let bytes = (CASES[case].program)(&Gauge {
        worker,
        mode,
        at_start,
    })?;
    ensure!(
        !mode.uses_gpu() || cuheap::stats().kind(Kind::Pinned).peak_reserved > 0,
        "nothing was pinned:\n{}",
        cuheap::stats()
    );
    worker.send(&bytes);
    Ok(())
}

pub fn run(runner: &mut Runner) -> Report {
    let title = format!(
        "Memory held, MiB (pinned memory on {}; shared pages by {})",
        cuheap_support::platform(),
        match memory::counts_shared_exactly() {
            true => "their files' sizes",
            false => "mincore",
        }
    );
    let limit = format!("glibc {TARGET}");
    let peer_names = allocator::peers().map(|(name, _)| name);
    let header = ["Work", "cuheap"].into_iter().chain(peer_names);
    let mut table = Table::new(&title, header.chain([&limit, "Met"]));
    let mebibytes = |bytes: f64| digits(bytes / MIB as f64);
    let cell = |bytes: Option<f64>| bytes.map_or("failed".into(), mebibytes);

    for (index, case) in CASES.iter().enumerate() {
        let named = |&mode: &Mode| (format!("{}{}", case.name, mode.suffix()), mode);
        let mut modes = Vec::from_iter(case.modes.iter().map(named));
        modes.retain(|(name, _)| runner.filter.admits(name));
        if modes.is_empty() {
            continue;
        }
        let entrants = allocator::peers().map(|(_, peer)| (peer, Plain));
        let entrants = entrants.chain(modes.iter().map(|&(_, mode)| (Allocator::Heap, mode)));
        let jobs = entrants.map(|(allocator, mode)| job(allocator, index, mode));
        let sent: Vec<Vec<f64>> = match case.mostly_sleeps {
            true => runner.run_together(jobs),
            false => jobs.map(|job| runner.run(job)).collect(),
        };
        let mut figures = sent.into_iter().map(|mut sent| sent.pop());
        let peers = Vec::from_iter(figures.by_ref().take(allocator::peers().count()));
        for ((name, _), ours) in modes.into_iter().zip(figures) {
            let glibc = ("glibc", peers[0]);
            let row = ours.map(|ours| Row::new(&name, Unit::Bytes, ours, glibc, TARGET));
            let allowed = peers[0].map(|glibc| TARGET.allowance(glibc));
            let figures = [&[ours][..], &peers, &[allowed]].concat();
            let verdict = row.map_or("", |row| row.verdict()).into();
            let cells = figures.into_iter().map(cell);
            table.push([name].into_iter().chain(cells).chain([verdict]));
        }
    }
    Report::from_iter([table])
}

fn job(allocator: Allocator, case: usize, mode: Mode) -> Job<Task> {
    let mut job = Job::new(allocator, Task::Footprint { case, mode });
    if !mode.uses_gpu() {
        job = job.without_driver();
    }
    if mode.is_pinned_policy() {
        job = job.pinned();
    }
    match CASES[case].cores {
        Some(count) => job.on_cores(count),
        None => job,
    }
}
