//! The command line of `cuheap-bench`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use cuheap_support::on_simulator;

use crate::groups::{Group, Task};
use crate::harness::{Allocator, Filter, Job, Runner, Table};

/// Times cuheap beside its peers.
///
/// A ratio above 1 means that cuheap is ahead. The exit status is 1 if a worker failed, hung or got
/// a wrong result; a missed target shows only in the printed table.
#[derive(Parser)]
#[command(name = "cuheap-bench")]
struct Options {
    /// The groups to run [default: all but soak]
    groups: Vec<Group>,
    /// Run only the cases whose names contain this text; a row's name begins with its case's.
    /// Repeat it to add more
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Stop the sweep after 1 MiB
    #[arg(long)]
    small: bool,
    /// Write each group's Markdown tables, without their targets, and the sweep's chart, to this folder.
    /// A group that was narrowed or that failed goes to GROUP.partial.md, and leaves its whole page alone
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Allow the rows that allocate managed memory
    #[arg(long)]
    managed: bool,
    /// How long the soak lasts
    #[arg(long, default_value_t = 10.0)]
    minutes: f64,
}

impl Options {
    fn groups(&self) -> Vec<Group> {
        if !self.groups.is_empty() {
            return self.groups.clone();
        }
        let is_default = |group: &Group| match group {
            Group::Soak => false,
            Group::Managed => self.managed,
            _ => true,
        };
        let all = Group::value_variants().iter().copied();
        all.filter(is_default).collect()
    }

    /// The options that leave out some of `group`'s rows, as they are typed.
    fn narrowing(&self, group: Group) -> String {
        let small = (self.small && group == Group::Sweep).then(|| " --small".into());
        let only = self.only.iter().map(|text| format!(" --only {text:?}"));
        only.chain(small).collect()
    }
}

/// Runs the command.
pub fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

fn run(options: Options) -> Result<ExitCode> {
    let groups = options.groups();
    let needs_gpu = groups.iter().any(|group| group.needs_gpu());
    ensure!(
        options.managed || !groups.contains(&Group::Managed),
        "the managed group allocates managed memory; pass --managed to allow that"
    );
    ensure!(
        options.minutes > 0.0 && options.minutes <= 1e6,
        "--minutes takes a number above 0, up to a million"
    );
    if let Some(out) = &options.out {
        ensure!(
            !(needs_gpu && on_simulator()),
            "the simulator's times are not a GPU's, so --out takes only the allocator and footprint groups here"
        );
        fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    }

    let mut runner = Runner::new(Filter::new(&options.only, options.small), options.managed);
    let gpu: Option<String> = needs_gpu
        .then(|| runner.run(Job::new(Allocator::System, Task::NameGpu)).pop())
        .flatten();
    let cores = format!("{} cores", std::thread::available_parallelism()?);

    let mut any_rows = false;
    for group in groups {
        let machine = match &gpu {
            _ if !group.needs_gpu() => cores.clone(),
            Some(_) if on_simulator() => {
                "the SIMULATOR, with small sizes; no time is a GPU's".into()
            }
            Some(gpu) => format!("{gpu}, {cores}"),
            None => {
                println!("== {group}: skipped, as there is no GPU");
                continue;
            }
        };
        let (start, earlier_failures) = (Instant::now(), runner.failures().len());
        let report = group.run(&mut runner, options.minutes)?;
        if report.tables.iter().all(|table| table.is_empty()) {
            continue;
        }
        any_rows = true;
        println!("== {group}: {machine} ({:.0?})", start.elapsed());
        let has_rows = |table: &&Table| !table.is_empty();
        (report.tables.iter().filter(has_rows)).for_each(|table| println!("{}", table.text()));
        if let Some(out) = &options.out {
            let tables = report.for_docs.as_ref().unwrap_or(&report.tables);
            let markdown = String::from_iter(tables.iter().filter(has_rows).map(Table::markdown));
            let narrowing = options.narrowing(group);
            let page =
                format!("Measured by `cuheap-bench {group}{narrowing}` on {machine}.\n{markdown}");
            let is_whole = narrowing.is_empty() && runner.failures().len() == earlier_failures;
            let extension = if is_whole { "md" } else { "partial.md" };
            fs::write(out.join(format!("{group}.{extension}")), page)?;
            if is_whole && let Some(chart) = report.chart {
                fs::write(out.join("bandwidth.svg"), chart)?;
            }
        }
    }

    for failure in runner.failures() {
        println!("FAILED: {failure}");
    }
    if !runner.failures().is_empty() {
        return Ok(ExitCode::FAILURE);
    }
    ensure!(
        any_rows,
        "no case's name contains any of {:?}",
        options.only
    );
    Ok(ExitCode::SUCCESS)
}
