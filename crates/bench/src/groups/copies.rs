//! The chief uploads and downloads, beside cudarc and beside the link's own speed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Task, crowded, first_copy, tables};
use crate::gpu::{By, Form, Gpu, Place, Rig, Trip};
use crate::harness::Target::{self, Level, Times};
use crate::harness::timing::Effort;
use crate::harness::{Allocator, GIB, Job, KIB, MIB, Report, Row, Runner, Unit, Worker};
use crate::harness::{scaled, size_name};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Part {
    Pageable,
    SystemAllocator,
    OneLine,
    Twin,
    Visible,
    TwoCores,
    Crowded,
}

pub fn run(runner: &mut Runner) -> Report {
    let job = |allocator, part| Job::new(allocator, Task::Copies(part));
    let mut report = tables(
        runner,
        [
            (
                "Heap::new(), nomanaged",
                job(Allocator::Heap, Part::Pageable),
            ),
            (
                "The system allocator",
                job(Allocator::System, Part::SystemAllocator),
            ),
            (
                "cudarc with only the allocator line added",
                job(Allocator::Heap, Part::OneLine),
            ),
            (
                "Heap::new(), pinned",
                job(Allocator::Heap, Part::Twin).pinned(),
            ),
            (
                "Heap::driver_visible(), pinned",
                job(Allocator::Visible, Part::Visible).pinned(),
            ),
            (
                "Heap::new(), nomanaged, on 2 cores",
                job(Allocator::Heap, Part::TwoCores).on_cores(2),
            ),
            (
                "Heap::new(), nomanaged, with every core busy",
                job(Allocator::Heap, Part::Crowded),
            ),
        ],
    );
    report.tables.push(first_copy::run(runner));
    report
}

type Call = (&'static str, Trip);

const UPLOAD: Call = ("upload", Trip::new(Form::New, Place::Heap, Place::Device));
const DOWNLOAD: Call = ("download", Trip::new(Form::New, Place::Device, Place::Heap));
pub const COPY_UP: Call = (
    "copy up",
    Trip::new(Form::Existing, Place::Heap, Place::Device),
);
pub const COPY_DOWN: Call = (
    "copy down",
    Trip::new(Form::Existing, Place::Device, Place::Heap),
);

const ASYNC_UP: Call = (
    "async up",
    Trip::new(Form::Scoped, Place::Heap, Place::Device),
);
const ASYNC_DOWN: Call = (
    "async down",
    Trip::new(Form::Scoped, Place::Device, Place::Heap),
);

/// The same trip, made by cudarc on the worker's own heap.
fn by_cudarc(name: &'static str, (_, trip): Call) -> Call {
    let by = By::Cudarc;
    (name, Trip { by, ..trip })
}

/// One row of a race.
#[derive(Clone, Copy)]
pub enum Against {
    Cudarc(Option<Target>),
    /// A raw pinned copy, with the share of its speed to reach.
    Link(f64),
    /// cudarc, by CPU time.
    CudarcCpu,
}
use Against::{Cudarc, CudarcCpu, Link};

/// Races calls, and sends their rows.
pub struct Sheet<'a> {
    worker: &'a Worker,
    rig: Rig<'a>,
    label: &'static str,
}

impl<'a> Sheet<'a> {
    pub fn new(worker: &'a Worker, gpu: &'a Gpu, label: &'static str) -> Self {
        Self {
            worker,
            rig: Rig::new(gpu, worker.allocator),
            label,
        }
    }

    pub fn race(&mut self, (call, trip): Call, size: usize, rows: &[Against]) {
        let name = format!("{}: {call} {}", self.label, size_name(size));
        self.worker.case(&name, |name| {
            let size = scaled(size);
            let mut trips = vec![trip, trip.peer()];
            trips.extend(
                rows.iter()
                    .any(|row| matches!(row, Link(_)))
                    .then(|| trip.raw()),
            );
            let times = self.rig.race(Effort::THOROUGH, size, &trips)?;
            let cudarc = cudarc_call(trip);
            let speed =
                |peer, target| Row::new(name, Unit::Moving(size), times[0].median, peer, target);
            let row = |against: &Against| match *against {
                Cudarc(target) => speed((cudarc, times[1].median), target),
                Link(share) => speed(("raw pinned", times[2].median), Some(Times(share))),
                CudarcCpu => Row::new(
                    format!("{name}, CPU"),
                    Unit::Seconds,
                    times[0].cpu,
                    (cudarc, times[1].cpu),
                    None,
                ),
            };
            Ok(rows.iter().map(row).collect::<Vec<_>>())
        });
    }
}

pub fn cudarc_call(trip: Trip) -> &'static str {
    match (trip.form, trip.to) {
        (Form::New, Place::Device) => "clone_htod",
        (Form::New, _) => "clone_dtoh",
        (_, Place::Device) => "memcpy_htod",
        _ => "memcpy_dtoh",
    }
}

fn times(factor: f64) -> Against {
    Cudarc(Some(Times(factor)))
}

pub fn measure(worker: &Worker, gpu: &Gpu, part: Part) {
    let sheet = |label| Sheet::new(worker, gpu, label);
    match part {
        Part::Pageable => {
            let sheet = &mut sheet("heap");
            staged(
                sheet,
                &[4 * MIB, 16 * MIB, 32 * MIB, 64 * MIB, 256 * MIB, GIB],
            );
            sheet.race(DOWNLOAD, 256 * MIB, &[times(25.0)]);
            for size in [16 * MIB, 32 * MIB, 64 * MIB] {
                for call in [ASYNC_UP, ASYNC_DOWN] {
                    sheet.race(call, size, &[Link(0.85)]);
                }
            }
            pinned_elsewhere(sheet);
            // Long enough for the helpers to fall asleep.
            (sheet.label, sheet.rig.pause) = ("after 10 ms idle", Duration::from_millis(10));
            level(sheet, &[256 * KIB, 600_000, MIB, 4 * MIB, 32 * MIB]);
        }
        Part::SystemAllocator => {
            let sheet = &mut sheet("system");
            staged(sheet, &[4 * MIB, 16 * MIB, 256 * MIB]);
            sheet.race(DOWNLOAD, 256 * MIB, &[Cudarc(None)]);
        }
        Part::OneLine => {
            let call = by_cudarc("clone_dtoh", DOWNLOAD);
            sheet("one line").race(call, 256 * MIB, &[times(8.0)]);
        }
        Part::Twin => {
            let sheet = &mut sheet("twin");
            for call in [UPLOAD, COPY_UP, COPY_DOWN] {
                sheet.race(call, 256 * MIB, &[Cudarc(None), Link(0.95)]);
            }
            sheet.race(DOWNLOAD, 256 * MIB, &[times(25.0)]);
        }
        Part::Visible => {
            let sheet = &mut sheet("visible");
            for (name, call) in [("cudarc up", COPY_UP), ("cudarc down", COPY_DOWN)] {
                sheet.race(by_cudarc(name, call), 256 * MIB, &[Cudarc(None)]);
            }
        }
        Part::TwoCores => level(&mut sheet("2 cores"), &[256 * KIB, MIB, 4 * MIB, 64 * MIB]),
        Part::Crowded => crowded::measure(worker, gpu),
    }
}

fn staged(sheet: &mut Sheet, sizes: &[usize]) {
    for &size in sizes {
        let (up, down) = match size / MIB {
            ..16 => (vec![times(4.0)], vec![times(2.5)]),
            16..256 => (vec![times(5.5), Link(0.85)], vec![times(4.0), Link(0.85)]),
            _ => (
                vec![times(6.5), Link(0.88), CudarcCpu],
                vec![Cudarc(None), Link(0.95), CudarcCpu],
            ),
        };
        sheet.race(COPY_UP, size, &up);
        sheet.race(COPY_DOWN, size, &down);
    }
    sheet.race(UPLOAD, 256 * MIB, &[times(5.0), Link(0.88)]);
}

fn pinned_elsewhere(sheet: &mut Sheet) {
    let trip = Trip::new(Form::Existing, Place::HostAlloc, Place::Device);
    for size in [64 * KIB, 64 * MIB] {
        sheet.race(("others' pinned, up", trip), size, &[Cudarc(Some(Level))]);
    }
}

fn level(sheet: &mut Sheet, sizes: &[usize]) {
    for &size in sizes {
        for call in [COPY_UP, COPY_DOWN] {
            sheet.race(call, size, &[Cudarc(Some(Level))]);
        }
    }
}
