//! The groups. Each has a `run` for the command, and functions that its workers perform.

mod allocator;
mod beside;
mod callers;
mod chart;
mod copies;
mod crowded;
mod deep;
mod files;
mod first_copy;
mod footprint;
mod launch;
mod lookup;
mod managed;
mod offload;
mod pieces;
mod pinning;
mod shapes;
mod soak;
mod streaming;
mod sweep;
mod unified;

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::gpu::Gpu;
use crate::harness::{Allocator, Job, Report, Row, Runner, Worker};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Group {
    /// The chief uploads and downloads, under each allocator and policy
    Copies,
    /// Every size from 1 B to 4 GiB, between every two kinds, in every form
    Sweep,
    /// Batches of pieces, and 2-D blocks
    Shapes,
    /// Scattered pieces beside matrix products, and by length in each way that they can go
    Pieces,
    /// Asynchronous copies, concurrent callers, and files
    Streaming,
    /// Calls beside busy streams, and the CPU time of queuing and waiting
    Beside,
    /// Heap as the global allocator; it needs no GPU
    Allocator,
    /// The memory that ordinary programs hold; it needs no GPU
    Footprint,
    /// Pinned and device boxes, warm and cold
    Pinning,
    /// Finding what a pointer is
    Lookup,
    /// Launches, the data environment and the profile
    Offload,
    /// Unified buffers, within the device limit and past it
    Unified,
    /// Managed memory; it needs --managed
    Managed,
    /// Minutes of mixed load, judged on whether memory use stays flat
    Soak,
}

impl Group {
    pub fn needs_gpu(self) -> bool {
        !matches!(self, Self::Allocator | Self::Footprint)
    }

    pub fn run(self, runner: &mut Runner, soak_minutes: f64) -> Result<Report> {
        let on_heap = |task| Job::new(Allocator::Heap, task);
        Ok(match self {
            Self::Copies => copies::run(runner),
            Self::Sweep => sweep::run(runner)?,
            Self::Shapes => tables(runner, [("Batches and blocks", on_heap(Task::Shapes))]),
            Self::Pieces => pieces::run(runner),
            Self::Streaming => tables(
                runner,
                [(
                    "Copies beside other work",
                    on_heap(Task::Streaming).lasting(files::DISK_TIME),
                )],
            ),
            Self::Beside => beside::run(runner),
            Self::Allocator => allocator::run(runner),
            Self::Footprint => footprint::run(runner),
            Self::Pinning => pinning::run(runner),
            Self::Lookup => tables(
                runner,
                [("Pointer lookup, each call", on_heap(Task::Lookup))],
            ),
            Self::Offload => offload::run(runner)?,
            Self::Unified => unified::run(runner),
            Self::Managed => tables(runner, [("Managed memory", on_heap(Task::Managed))]),
            Self::Soak => soak::run(runner, Duration::from_secs_f64(soak_minutes * 60.0)),
        })
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What one worker process does.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Task {
    NameGpu,
    Copies(copies::Part),
    FirstCopy(first_copy::Entrant),
    Sweep,
    Shapes,
    Pieces(pieces::Part),
    Streaming,
    Beside(beside::Part),
    Workload { workload: usize, threads: usize },
    Footprint { case: usize, mode: footprint::Mode },
    Boxes,
    ColdHeap,
    Lookup,
    Launches,
    Offloads,
    Profile(launch::Recording),
    Unified(unified::Part),
    Managed,
    Soak(Duration),
}

impl Task {
    pub fn perform(self, worker: &Worker) -> Result<()> {
        match self {
            Self::Workload { workload, threads } => {
                return allocator::measure(worker, workload, threads);
            }
            Self::Footprint { case, mode } => return footprint::measure(worker, case, mode),
            Self::FirstCopy(entrant) => return first_copy::measure(worker, entrant),
            _ => {}
        }
        let gpu = &Gpu::open()?;
        match self {
            Self::NameGpu => worker.send(&gpu.stream.context().name()?),
            Self::Copies(part) => copies::measure(worker, gpu, part),
            Self::Sweep => sweep::measure(worker, gpu),
            Self::Shapes => shapes::measure(worker, gpu),
            Self::Pieces(part) => pieces::measure(worker, gpu, part)?,
            Self::Streaming => {
                streaming::measure(worker, gpu);
                files::measure(worker, gpu);
                callers::measure(worker, gpu);
            }
            Self::Beside(part) => beside::measure(worker, gpu, part)?,
            Self::Boxes => pinning::measure_boxes(worker, gpu)?,
            Self::ColdHeap => pinning::measure_cold_heap(worker),
            Self::Lookup => lookup::measure(worker, gpu)?,
            Self::Launches => launch::measure(worker, gpu),
            Self::Offloads => offload::measure(worker, gpu),
            Self::Profile(recording) => launch::measure_profile(worker, gpu, recording),
            Self::Unified(part) => unified::measure(worker, gpu, part)?,
            Self::Managed => managed::measure(worker, gpu)?,
            Self::Soak(time) => soak::measure(worker, gpu, time)?,
            Self::Workload { .. } | Self::Footprint { .. } | Self::FirstCopy(_) => {
                unreachable!("it was performed above")
            }
        }
        Ok(())
    }
}

/// One table of rows for each job.
fn tables<'a>(runner: &mut Runner, jobs: impl IntoIterator<Item = (&'a str, Job<Task>)>) -> Report {
    let table = |(title, job)| Row::table(title, &runner.run(job));
    jobs.into_iter().map(table).collect()
}
