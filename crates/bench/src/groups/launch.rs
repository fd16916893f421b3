//! What the data environment and the profile add to short calls, beside a bare cudarc launch.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use cuheap::clause::{copy_in, delete, present};
use cuheap::cudarc::driver::{CudaFunction, CudaSlice, DevicePtr, LaunchConfig, PushKernelArg};
use cuheap::{Device, Queue, Route};
use cuheap_support::{kernels, on_simulator};
use serde::{Deserialize, Serialize};

use super::copies::{Against, Sheet};
use crate::gpu::{Form, Gpu, Place, Trip};
use crate::harness::timing::{Effort, medians, per_call};
use crate::harness::{KIB, Row, Target, Unit, Worker};

pub const LEN: usize = 64;
/// Launches between two waits: few enough that the driver's queue never fills.
const BURST: u32 = 100;
pub const WITHIN_A_MICROSECOND: Option<Target> = Some(Target::Plus(1e-6));

pub fn measure(worker: &Worker, gpu: &Gpu) {
    let queue = &gpu.queue;
    for count in [10, 100_000] {
        worker.case(&format!("launch among {count} mappings"), |name| {
            let count = if on_simulator() {
                count.min(1000)
            } else {
                count
            };
            among_mappings(queue, name, count, WITHIN_A_MICROSECOND)
        });
    }
    worker.case("launch on Device boxes", |name| {
        let ones = || Device::<[f32]>::from_slice(queue, &[1.0; LEN]);
        let (mut a, b, c) = (ones()?, ones()?, ones()?);
        let race = Race::run(queue, |kernel, grid| {
            let mut launch = queue.launch(kernel);
            // SAFETY: the kernel takes these, and stays within `LEN` elements.
            unsafe {
                launch
                    .arg(LEN as u64)
                    .read(&b)
                    .read(&c)
                    .read_write(&mut a)
                    .run(grid)
            }
        })?;
        race.rows(name, &queue.download(&a)?, None)
    });
    worker.case("present data: enter and exit, region, is_present", |_| {
        already_present(queue)
    });
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Recording {
    Off,
    Profile,
    /// `CUHEAP_TRACE` is set.
    Trace,
}

pub fn measure_profile(worker: &Worker, gpu: &Gpu, recording: Recording) {
    if recording == Recording::Profile {
        cuheap::profile::start();
    }
    let (label, launch_target, copy_target) = match recording {
        Recording::Off => ("profile off", WITHIN_A_MICROSECOND, Some(Target::Level)),
        Recording::Profile => ("profile on", None, None),
        Recording::Trace => ("trace on", None, None),
    };
    worker.case(&format!("{label}: launch"), |name| {
        let rows = among_mappings(&gpu.queue, name, 10, launch_target)?;
        let is_recording = cuheap::profile::report().transfers() > 0;
        ensure!(
            is_recording == (recording != Recording::Off),
            "the profile is in the wrong state"
        );
        Ok(rows)
    });
    let up = (
        "Pinned up",
        Trip::new(Form::Existing, Place::Pinned, Place::Device),
    );
    Sheet::new(worker, gpu, label).race(up, 4 * KIB, &[Against::Cudarc(copy_target)]);
}

fn among_mappings(
    queue: &Queue,
    name: &str,
    count: usize,
    target: Option<Target>,
) -> Result<[Row; 2]> {
    let mut mapped = vec![vec![1.0f32; LEN]; count];
    (mapped.iter()).try_for_each(|ones| queue.enter(copy_in(ones)))?;
    let [a, b, c] = mapped.get_disjoint_mut([count / 4, count / 2, count * 3 / 4])?;
    // Bare slices, as a function that knows nothing of the mappings would have them.
    let (a, b, c) = (&mut a[..], &b[..], &c[..]);
    let race = Race::run(queue, |kernel, grid| {
        let mut launch = queue.launch(kernel);
        launch.arg(LEN as u64).read(b).present().read(c).present();
        // SAFETY: the kernel takes these, and stays within `LEN` elements.
        unsafe { launch.read_write(a).present().run(grid) }
    })?;
    queue.update_host(a)?;
    let rows = race.rows(name, a, target);
    (mapped.iter()).try_for_each(|ones| queue.exit(delete(ones)))?;
    rows
}

/// Seconds for each launch of `a += b * c`, on arrays of ones: cuheap's, then cudarc's.
pub struct Race {
    until_queued: [f64; 2],
    until_done: [f64; 2],
    /// How many cuheap made.
    launches: u32,
}

impl Race {
    /// The peer launches on the same stream, with addresses that need no events.
    pub fn run(
        queue: &Queue,
        mut launch: impl FnMut(&CudaFunction, LaunchConfig) -> cuheap::Result<()>,
    ) -> Result<Self> {
        let (stream, kernel) = (
            queue.stream(),
            kernels::load(queue.context(), "multiply_add_f32"),
        );
        let grid = LaunchConfig {
            grid_dim: (1, 1, 1),
            block_dim: (LEN as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        let ones = || stream.clone_htod(&[1.0f32; LEN]);
        let slices: [CudaSlice<f32>; 3] = [ones()?, ones()?, ones()?];
        let ([a, b, c], len) = (
            slices.each_ref().map(|slice| slice.device_ptr(stream).0),
            LEN as u64,
        );
        let mut launches = 0;
        let [ours, bare, ours_done, bare_done] = medians(Effort::NORMAL, |run| {
            let (is_ours, start) = (run.entrant % 2 == 0, Instant::now());
            for _ in 0..BURST {
                if is_ours {
                    launch(&kernel, grid)?;
                } else {
                    // SAFETY: the kernel takes these, and stays within `LEN` elements.
                    unsafe {
                        stream
                            .launch_builder(&kernel)
                            .arg(&len)
                            .arg(&b)
                            .arg(&c)
                            .arg(&a)
                            .launch(grid)
                    }?;
                }
            }
            let queued = start.elapsed();
            stream.synchronize()?;
            launches += if is_ours { BURST } else { 0 };
            Ok(if run.entrant < 2 {
                queued
            } else {
                start.elapsed()
            } / BURST)
        })?;
        Ok(Self {
            until_queued: [ours, bare],
            until_done: [ours_done, bare_done],
            launches,
        })
    }

    /// `a` is what cuheap's launches left.
    pub fn rows(&self, name: &str, a: &[f32], target: Option<Target>) -> Result<[Row; 2]> {
        ensure!(a == [1.0 + self.launches as f32; LEN], "WRONG RESULT");
        let row = |until, [ours, bare]: [f64; 2]| {
            Row::new(
                format!("{name}, {until}"),
                Unit::Seconds,
                ours,
                ("bare launch", bare),
                target,
            )
        };
        Ok([
            row("queued", self.until_queued),
            row("done", self.until_done),
        ])
    }
}

fn already_present(queue: &Queue) -> Result<[Row; 3]> {
    let [_, bare] = Race::run(queue, |_, _| Ok(()))?.until_queued;
    let data = vec![1.0f32; LEN];
    queue.enter(copy_in(&data))?;
    let copies = || cuheap::stats().transfers(Route::Driver).calls;
    let before = copies();
    let pair = per_call(1, |_| {
        || {
            Ok(queue
                .enter(copy_in(&data))
                .and_then(|()| queue.exit(delete(&data)))?)
        }
    })?;
    let region = per_call(1, |_| || Ok(queue.region(present(&data), |_| Ok(()))?))?;
    let asking = per_call(1, |_| {
        || {
            ensure!(queue.is_present(black_box(&data)), "the data has left");
            Ok(())
        }
    })?;
    ensure!(copies() == before, "present data was copied again");
    queue.exit(delete(&data))?;
    let row = |call, ours, target: Option<Target>| {
        Row::new(
            format!("present data: {call}"),
            Unit::Seconds,
            ours,
            ("bare launch", bare),
            target,
        )
    };
    let tenth = Some(Target::Times(10.0));
    Ok([
        row("enter and exit", pair, tenth),
        row("region", region, tenth),
        row("is_present", asking, None),
    ])
}
