//! Calls beside other work, which must not wait for it, hold it up or burn a core behind it.

mod busy;
mod outstanding;
mod waiting;

use std::fmt;

use anyhow::Result;
use cuheap::Queue;
use serde::{Deserialize, Serialize};

use super::{Task, tables};
use crate::gpu::{By, Gpu, Place};
use crate::harness::{Allocator, Job, Report, Runner, Worker};

/// Each changes settings of the driver that would disturb the others, so each has its own process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Part {
    Busy,
    Outstanding,
    Waiting,
}

pub fn run(runner: &mut Runner) -> Report {
    let job = |part| Job::new(Allocator::System, Task::Beside(part));
    // These let the driver hold as much unfinished work as it can.
    let deep_queues = job(Part::Outstanding)
        .with(
            "CUDA_DEVICE_MAX_CONNECTIONS",
            outstanding::QUEUES.to_string(),
        )
        .with("CUDA_SCALE_LAUNCH_QUEUES", "4x");
    tables(
        runner,
        [
            ("Beside running kernels", job(Part::Busy)),
            ("A view's copy_async, each call", deep_queues),
            (
                "CPU time of a download behind a 200 ms kernel",
                job(Part::Waiting),
            ),
        ],
    )
}

pub fn measure(worker: &Worker, gpu: &Gpu, part: Part) -> Result<()> {
    match part {
        Part::Busy => busy::measure(worker, gpu)?,
        Part::Outstanding => outstanding::measure(worker, gpu),
        Part::Waiting => waiting::measure(worker, gpu),
    }
    Ok(())
}

/// A kind of queue, and a kind of device memory.
#[derive(Clone, Copy)]
struct Way {
    by: By,
    place: Place,
}

const WAYS: [Way; 4] = [
    Way::new(By::Opened, Place::Device),
    Way::new(By::Opened, Place::DeviceBox),
    Way::new(By::Adopted, Place::Device),
    Way::new(By::Adopted, Place::DeviceBox),
];

impl Way {
    const fn new(by: By, place: Place) -> Self {
        Self { by, place }
    }

    fn queue(self, gpu: &Gpu) -> Queue {
        match self.by {
            By::Opened => gpu.queue.clone(),
            _ => Queue::from(&gpu.stream),
        }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue = if self.by == By::Opened {
            "open"
        } else {
            "from"
        };
        let memory = if self.place == Place::Device {
            "slice"
        } else {
            "box"
        };
        write!(f, "Queue::{queue}, {memory}")
    }
}
