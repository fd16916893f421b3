//! `Unified` buffers: programs with no copies in them, the host's accesses, and data past the limit.

mod host;
mod paging;
mod streamed;

use anyhow::{Result, ensure};
use cuheap::Unified;
use cuheap::clause::{copy, copy_in};
use cuheap::cudarc::driver::LaunchConfig;
use cuheap_support::kernels;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::launch::{self, Race};
use super::{Task, tables};
use crate::gpu::Gpu;
use crate::harness::timing::{Effort, medians, timed};
use crate::harness::{Allocator, Job, Report, Row, Runner, Target, Unit, Worker, scaled};

/// Enough threads to fill an H100. The kernels stride over whatever their grid leaves.
const GRID: LaunchConfig = LaunchConfig {
    grid_dim: (1056, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Part {
    Fitting,
    Paging,
}

pub fn run(runner: &mut Runner) -> Report {
    let job = |part| Job::new(Allocator::Heap, Task::Unified(part));
    tables(
        runner,
        [
            ("Unified buffers that fit", job(Part::Fitting)),
            (
                "Sweeps with a device limit of 8 GiB, each pass from the third on",
                job(Part::Paging).with("CUHEAP_DEVICE_LIMIT", paging::limit().to_string()),
            ),
        ],
    )
}

pub fn measure(worker: &Worker, gpu: &Gpu, part: Part) -> Result<()> {
    match part {
        Part::Fitting => {
            worker.case("100 launches on two 40 MB buffers", |name| {
                naive_loop(gpu, name)
            });
            worker.case("launch on resident buffers", |name| resident(gpu, name));
            host::measure(worker, gpu);
            super::deep::measure(worker, gpu);
            Ok(())
        }
        Part::Paging => paging::measure(worker, gpu),
    }
}

/// Both sides begin and end with two `Vec`s, and allocate their device memory on the clock.
fn naive_loop(gpu: &Gpu, name: &str) -> Result<[Row; 2]> {
    const LAUNCHES: u32 = 100;
    const HOISTED: &str = "hoisted by hand";
    let (queue, len) = (&gpu.queue, scaled(40_000_000) / size_of::<u32>());
    let kernel = kernels::load(queue.context(), "accumulate_u32");
    let mut x: Vec<u32> = (0..len as u32).collect();
    let mut y = vec![0u32; len];
    let transfers = || {
        let stats = cuheap::stats().unified();
        stats.uploaded.calls + stats.downloaded.calls
    };
    let (mut launched, mut most_transfers) = (0u32, 0);
    let [ours, hoisted] = medians(Effort::THOROUGH, |run| {
        let before = transfers();
        let ((), time) = timed(|| -> cuheap::Result<()> {
            if run.entrant == 1 {
                return queue.region((copy_in(&x), copy(&mut y)), |(x, y)| {
                    (0..LAUNCHES).try_for_each(|_| {
                        let mut launch = queue.launch(&kernel);
                        // SAFETY: the kernel takes these, and both vectors have `len` elements.
                        unsafe { launch.arg(len).read(x).read_write(y).run(GRID) }
                    })
                });
            }
            let unified_x = Unified::from(std::mem::take(&mut x));
            let mut unified_y = Unified::from(std::mem::take(&mut y));
            for _ in 0..LAUNCHES {
                let mut launch = queue.launch(&kernel);
                launch.arg(len).read(&unified_x).read_write(&mut unified_y);
                // SAFETY: the kernel takes these, and both buffers have `len` elements.
                unsafe { launch.run(GRID) }?;
            }
            (y, x) = (unified_y.into_vec(), unified_x.into_vec());
            Ok(())
        })?;
        launched += LAUNCHES;
        most_transfers = most_transfers.max(transfers() - before);
        let is_right = |(index, &y): (usize, &u32)| y == launched.wrapping_mul(index as u32);
        ensure!(
            !run.checked || y.par_iter().enumerate().all(is_right),
            "WRONG RESULT"
        );
        Ok(time)
    })?;
    Ok([
        Row::new(
            name,
            Unit::Seconds,
            ours,
            (HOISTED, hoisted),
            Target::Within(1.1),
        ),
        Row::new(
            format!("{name}, transfers"),
            Unit::Count,
            most_transfers as f64,
            (HOISTED, 3.0),
            Target::Times(1.0),
        ),
    ])
}

fn resident(gpu: &Gpu, name: &str) -> Result<[Row; 2]> {
    let ones = || Unified::from_slice(&[1.0f32; launch::LEN]);
    let (mut a, b, c) = (ones(), ones(), ones());
    let race = Race::run(&gpu.queue, |kernel, grid| {
        let mut launch = gpu.queue.launch(kernel);
        launch.arg(launch::LEN).read(&b).read(&c).read_write(&mut a);
        // SAFETY: the kernel takes these, and stays within `LEN` elements.
        unsafe { launch.run(grid) }
    })?;
    race.rows(name, &a, launch::WITHIN_A_MICROSECOND)
}
