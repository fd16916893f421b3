//! Every size, pair of kinds, form and kind of queue, beside cudarc.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Task, chart};
use crate::gpu::Place::{Device, DeviceBox, Heap, Pinned};
use crate::gpu::{By, Form, Gpu, Place, Rig, Trip};
use crate::harness::timing::{Effort, Timing};
use crate::harness::{
    Allocator, GIB, Job, KIB, MIB, Report, Row, Runner, Table, Target, Unit, Worker,
};
use crate::harness::{digits, scaled, size_name};

const SIZES: [usize; 15] = [
    1,
    100,
    4 * KIB,
    20_000,
    64 * KIB,
    250_000,
    256 * KIB,
    600_000,
    MIB,
    4 * MIB,
    10_000_000,
    16 * MIB,
    64 * MIB,
    256 * MIB,
    4 * GIB,
];

/// The largest size that `--small` runs, and that has rows for `Device` boxes. Above it, what a
/// box saves or costs is lost in the copy's own time.
const SMALL: usize = MIB;

/// One call at one size.
#[derive(Serialize, Deserialize)]
struct Point {
    ends: String,
    call: String,
    size: usize,
    row: Row,
}

impl Point {
    /// In GB/s, had the copy taken `seconds`.
    fn speed(&self, seconds: f64) -> f64 {
        scaled(self.size) as f64 / seconds / 1e9
    }
}

/// `copy` on an opened queue, which the chart shows.
const CHIEF_CALL: &str = "copy";

pub fn measure(worker: &Worker, gpu: &Gpu) {
    let pairs: &[(Place, Place)] = match worker.allocator {
        Allocator::System => &[
            (Heap, Device),
            (Device, Heap),
            (Pinned, Device),
            (Device, Pinned),
            (Device, Device),
            (Heap, Heap),
            (Heap, Pinned),
            (Pinned, Heap),
            (Heap, DeviceBox),
            (DeviceBox, Heap),
            (Pinned, DeviceBox),
            (DeviceBox, Pinned),
            (DeviceBox, DeviceBox),
        ],
        _ => &[
            (Heap, Device),
            (Device, Heap),
            (Heap, DeviceBox),
            (DeviceBox, Heap),
        ],
    };
    let mut rig = Rig::new(gpu, worker.allocator);
    // Sizes are outermost, so that the stores grow only once.
    for size in SIZES {
        for &(from, to) in pairs {
            if size > SMALL && (worker.filter.small || from == DeviceBox || to == DeviceBox) {
                continue;
            }
            let ends = format!("{from} to {to}");
            worker.case(&format!("{ends}, {}", size_name(size)), |name| {
                let ours = trips(from, to, size);
                let mut peers: Vec<_> = ours.iter().map(|&trip| peer(trip)).collect();
                peers.dedup();
                let times = rig.race(Effort::QUICK, scaled(size), &[&ours[..], &peers].concat())?;
                let (our_times, peer_times) = times.split_at(ours.len());
                let point = |(&trip, time): (&Trip, &Timing)| {
                    let index = peers.iter().position(|&other| other == peer(trip));
                    let peer_time = index.map(|index| peer_times[index].median);
                    let peer = if uses_gpu(from, to) {
                        "cudarc"
                    } else {
                        "memcpy"
                    };
                    let (call, unit) = (call_name(trip), Unit::Moving(scaled(size)));
                    let row = Row::new(
                        format!("{name}, {call}"),
                        unit,
                        time.median,
                        (peer, peer_time),
                        target(trip, size),
                    );
                    Point {
                        ends: ends.clone(),
                        call,
                        size,
                        row,
                    }
                };
                Ok(ours.iter().zip(our_times).map(point).collect::<Vec<_>>())
            });
        }
    }
}

fn uses_gpu(from: Place, to: Place) -> bool {
    from.is_on_gpu() || to.is_on_gpu()
}

fn target(trip: Trip, size: usize) -> Target {
    let is_blocking_pageable_download =
        trip.from.is_on_gpu() && trip.to.is_pageable() && trip.form != Form::Scoped;
    if is_blocking_pageable_download && (4 * KIB..=256 * KIB).contains(&size) {
        Target::Times(1.2)
    } else if uses_gpu(trip.from, trip.to) && size < MIB {
        Target::Plus(0.5e-6)
    } else {
        Target::Level
    }
}

/// Trips that share a peer are adjacent.
fn trips(from: Place, to: Place, size: usize) -> Vec<Trip> {
    let trip = |form, by| Trip { by, form, from, to };
    let uses_gpu = uses_gpu(from, to);
    let forms: &[Form] = match () {
        _ if size > GIB => return vec![trip(Form::Existing, By::Opened)],
        _ if uses_gpu => &[Form::Existing, Form::Scoped, Form::New],
        _ => &[Form::Existing, Form::Scoped],
    };
    let queues: &[By] = if uses_gpu {
        &[By::Opened, By::Adopted]
    } else {
        &[By::Opened]
    };
    forms
        .iter()
        .flat_map(|&form| queues.iter().map(move |&by| trip(form, by)))
        .collect()
}

/// cudarc cannot download to new pinned memory, so there it is spared the allocation.
fn peer(trip: Trip) -> Trip {
    let form = if trip.to == Pinned {
        Form::Existing
    } else {
        trip.form
    };
    Trip { form, ..trip }.peer()
}

fn call_name(trip: Trip) -> String {
    let call = match trip.form {
        Form::Existing => CHIEF_CALL,
        Form::Scoped => "scope",
        Form::New if trip.to == Device => "upload",
        Form::New if trip.to == DeviceBox => "from_slice",
        Form::New => "download",
    };
    format!("{call}{}", if trip.by == By::Adopted { "*" } else { "" })
}

pub fn run(runner: &mut Runner) -> Result<Report> {
    const WORST_ROWS: usize = 12;
    let mut points: Vec<Point> = runner.run(Job::new(Allocator::System, Task::Sweep));
    points.extend(runner.run(Job::new(Allocator::Heap, Task::Sweep).pinned()));

    let mut rows = Row::worst_first(points.iter().map(|point| point.row.clone()));
    let misses = rows.iter().filter(|row| row.misses()).count();
    let worst = format!("The worst rows; {misses} of {} miss the target", rows.len());
    let mut tables = matrices(&points, true);
    tables.push(Row::table(&worst, rows.iter().take(WORST_ROWS)));

    let lead = |row: &Row| row.ratio().unwrap_or(f64::INFINITY);
    rows.sort_by(|a, b| lead(a).total_cmp(&lead(b)));
    let mut for_docs = matrices(&points, false);
    for_docs.push(Row::table(
        "The lowest ratios",
        rows.iter().take(WORST_ROWS),
    ));

    let chief = || points.iter().filter(|point| point.call == CHIEF_CALL);
    let curve = |name, ends: &str, seconds: fn(&Row) -> Option<f64>| {
        let place = |point: &Point| Some((point.size as f64, point.speed(seconds(&point.row)?)));
        (
            name,
            chief()
                .filter(|point| point.ends == ends)
                .filter_map(place)
                .collect(),
        )
    };
    let curves = |ends: fn(&str) -> String| {
        [
            curve("cudarc, pageable", &ends("pageable"), |row| row.peer_cost),
            curve("cudarc, pinned", &ends("Pinned"), |row| row.peer_cost),
            curve("cuheap, pageable", &ends("pageable"), |row| Some(row.cost)),
            curve("cuheap, pinned heap", &ends("twin"), |row| Some(row.cost)),
        ]
    };
    let chart = chart::bandwidth([
        ("Upload", curves(|host| format!("{host} to device"))),
        ("Download", curves(|host| format!("device to {host}"))),
    ])?;
    Ok(Report {
        tables,
        for_docs: Some(for_docs),
        chart: Some(chart),
    })
}

/// The rates, the ratios and the gaps.
fn matrices(points: &[Point], marks_misses: bool) -> Vec<Table> {
    let legend = if marks_misses {
        ", ! misses the target"
    } else {
        ""
    };
    let ratios = format!("Speed over the peer's (* is on Queue::from{legend})");
    let mark = |point: &Point| {
        if marks_misses && point.row.misses() {
            "!"
        } else {
            ""
        }
    };
    let ratio = |point: &Point| {
        let ratio = point.row.ratio().unwrap_or(f64::NAN);
        let decimals = usize::from(ratio < 2.0) + usize::from(ratio < 10.0);
        format!("{}{ratio:.decimals$}", mark(point))
    };
    let gaps = "µs more than the peer, under 1 MiB";
    let gap = |point: &Point| {
        let seconds = point.row.cost - point.row.peer_cost.unwrap_or(f64::NAN);
        format!("{}{:.2}", mark(point), seconds * 1e6)
    };
    let has_rate = |point: &&Point| point.call == CHIEF_CALL && point.size >= 64 * KIB;
    let rate = |point: &Point| digits(point.speed(point.row.cost));
    vec![
        matrix("GB/s of copy", points.iter().filter(has_rate), rate),
        matrix(&ratios, points.iter(), ratio),
        matrix(gaps, points.iter().filter(|point| point.size < MIB), gap),
    ]
}

/// A line for each pair of ends and call, and a column for each size.
fn matrix<'a>(
    title: &str,
    points: impl Iterator<Item = &'a Point>,
    cell: impl Fn(&Point) -> String,
) -> Table {
    let points: Vec<_> = points.collect();
    let sizes = SIZES
        .into_iter()
        .filter(|&size| points.iter().any(|point| point.size == size));
    let heading = |size| size_name(size).replace(' ', "").replace("iB", "i");
    let mut table = Table::new(
        title,
        ["Copy".into()]
            .into_iter()
            .chain(sizes.clone().map(heading)),
    );
    let mut lines = Vec::new();
    for point in &points {
        if !lines.contains(&(&point.ends, &point.call)) {
            lines.push((&point.ends, &point.call));
        }
    }
    for (ends, call) in lines {
        let at = |size| {
            points
                .iter()
                .find(|it| (&it.ends, &it.call, it.size) == (ends, call, size))
        };
        let cells = sizes
            .clone()
            .map(|size| at(size).map(|point| cell(point)).unwrap_or_default());
        table.push([format!("{ends}, {call}")].into_iter().chain(cells));
    }
    table
}
