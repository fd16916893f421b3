//! One launch on a vector of vectors.

use anyhow::{Result, ensure};
use cuheap::cudarc::driver::{CudaSlice, DevicePtr, LaunchConfig, PushKernelArg};
use cuheap_support::kernels;
use rayon::prelude::*;

use crate::gpu::Gpu;
use crate::harness::timing::{Effort, medians, timed};
use crate::harness::{Row, Target, Unit, Worker, scaled};

const ROWS: usize = 20_000;
const ROW_LEN: usize = 1000;

pub fn measure(worker: &Worker, gpu: &Gpu) {
    worker.case("a deep launch on 20,000 rows of 4 kB", |name| {
        sum_rows(gpu, name)
    });
}

/// Both sides bring the rows to the GPU, sum each with the same kernel, and wait for it. The peer's
/// rows are freed off the clock.
fn sum_rows(gpu: &Gpu, name: &str) -> Result<[Row; 1]> {
    let (queue, stream) = (&gpu.queue, &gpu.stream);
    let row_size = ROW_LEN * size_of::<f32>();
    let count = scaled(ROWS * row_size) / row_size;
    let mut rows = vec![vec![0.0f32; ROW_LEN]; count];
    randomize(&mut rows);
    let (mut our_sums, mut peer_sums) = (queue.zeros(count)?, stream.alloc_zeros(count)?);
    let kernel = kernels::load(queue.context(), "sum_nested_f32");
    // A thread takes a row, so small blocks spread the rows over the whole GPU.
    let grid = LaunchConfig {
        grid_dim: (count.div_ceil(64) as u32, 1, 1),
        block_dim: (64, 1, 1),
        shared_mem_bytes: 0,
    };

    let ours = |rows: &[Vec<f32>], sums: &mut CudaSlice<f32>| -> Result<()> {
        // SAFETY: the kernel takes these, and writes a sum for each row.
        unsafe { queue.launch(&kernel).read_deep(rows).write(sums).run(grid) }?;
        Ok(queue.synchronize()?)
    };
    let peer = |rows: &[Vec<f32>], sums: &mut CudaSlice<f32>| -> Result<_> {
        let on_gpu = rows.iter().map(|row| stream.clone_htod(row));
        let on_gpu = on_gpu.collect::<Result<Vec<_>, _>>()?;
        let slice = |row: &CudaSlice<f32>| [row.device_ptr(stream).0, row.len() as u64];
        let table = stream.clone_htod(&on_gpu.iter().flat_map(slice).collect::<Vec<_>>())?;
        let root = stream.clone_htod(&[table.device_ptr(stream).0, rows.len() as u64])?;
        let mut launch = stream.launch_builder(&kernel);
        // SAFETY: the kernel takes these, and the rows and the table outlive the wait for it.
        unsafe { launch.arg(&root).arg(sums).launch(grid) }?;
        stream.synchronize()?;
        Ok(on_gpu)
    };

    let [ours, peer] = medians(Effort::THOROUGH, |run| {
        if run.checked {
            randomize(&mut rows);
        }
        let (sums, time) = match run.entrant {
            0 => {
                let ((), time) = timed(|| ours(&rows, &mut our_sums))?;
                (&our_sums, time)
            }
            _ => {
                let (on_gpu, time) = timed(|| peer(&rows, &mut peer_sums))?;
                drop(on_gpu);
                stream.synchronize()?;
                (&peer_sums, time)
            }
        };
        if run.checked {
            let sums = stream.clone_dtoh(sums)?;
            stream.synchronize()?;
            let is_right = |(row, sum): (&Vec<f32>, f32)| row.iter().sum::<f32>() == sum;
            ensure!(rows.par_iter().zip(sums).all(is_right), "WRONG RESULT");
        }
        Ok(time)
    })?;
    Ok([Row::new(
        name,
        Unit::Moving(count * row_size),
        ours,
        ("clone_htod for each row, and a table", peer),
        Target::Times(10.0),
    )])
}

/// Small whole numbers, so that every sum is exact.
fn randomize(rows: &mut [Vec<f32>]) {
    (rows.par_iter_mut()).for_each(|row| row.fill_with(|| fastrand::u8(..).into()));
}
