//! Whole offloads of large pageable data: implicit copies, updates and a pipeline.

use anyhow::{Result, ensure};
use cuheap::Device;
use cuheap::bytemuck::cast_slice_mut;
use cuheap::clause::{copy_in, present};
use cuheap::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cuheap_support::kernels;
use rayon::prelude::*;
use tempfile::NamedTempFile;

use super::launch::Recording;
use super::{Task, tables};
use crate::gpu::raw::HostAlloc;
use crate::gpu::{Bytes, Gpu, arrived, randomize, system_bytes};
use crate::harness::timing::{Effort, medians, timed};
use crate::harness::{Allocator, Job, KIB, MIB, Report, Row, Runner, Target, Unit, Worker};
use crate::harness::{scaled, size_name};

/// The kernels stride over whatever their grid leaves.
const GRID: LaunchConfig = LaunchConfig {
    grid_dim: (4096, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};

pub fn run(runner: &mut Runner) -> Result<Report> {
    let job = |task| Job::new(Allocator::Heap, task);
    let mut report = tables(
        runner,
        [
            ("Launches, each call", job(Task::Launches)),
            ("Whole offloads", job(Task::Offloads)),
        ],
    );
    let trace = NamedTempFile::new()?;
    let jobs = [
        job(Task::Profile(Recording::Off)),
        job(Task::Profile(Recording::Profile)),
        job(Task::Profile(Recording::Trace)).with("CUHEAP_TRACE", trace.path()),
    ];
    let rows: Vec<Row> = jobs.into_iter().flat_map(|job| runner.run(job)).collect();
    report
        .tables
        .push(Row::table("The cost of the profile", &rows));
    Ok(report)
}

pub fn measure(worker: &Worker, gpu: &Gpu) {
    worker.case("saxpy on 256 MiB by implicit copies", |name| {
        saxpy(gpu, name)
    });
    for chunk in [8 * MIB, 32 * MIB] {
        let name = format!("pipeline of 512 MiB in chunks of {}", size_name(chunk));
        worker.case(&name, |name| pipeline(gpu, name, scaled(chunk)));
    }
    for size in [4 * KIB, 32 * MIB] {
        worker.case(&format!("update {}", size_name(size)), |name| {
            updates(gpu, name, scaled(size))
        });
    }
}

/// The peer uploads both vectors, launches, and downloads into the `y` that it has.
fn saxpy(gpu: &Gpu, name: &str) -> Result<[Row; 1]> {
    const A: f32 = 2.0;
    let (queue, stream, size) = (&gpu.queue, &gpu.stream, scaled(256 * MIB));
    let len = size / size_of::<f32>();
    let (mut our_x, mut our_y) = (vec![0.0f32; len], vec![0.0f32; len]);
    let (mut peer_x, mut peer_y) = (system_bytes(size), system_bytes(size));
    let mut sides = [
        (&mut our_x[..], &mut our_y[..]),
        (cast_slice_mut(&mut peer_x), cast_slice_mut(&mut peer_y)),
    ];
    for (x, _) in &mut sides {
        // Small whole numbers, so that every sum is exact.
        x.par_iter_mut()
            .for_each(|x| *x = f32::from(fastrand::u8(..)));
    }
    let (kernel, count) = (kernels::load(queue.context(), "saxpy"), len as u64);
    let mut runs = [0.0; 2];
    let [ours, peer] = medians(Effort::THOROUGH, |run| {
        let (x, y) = &mut sides[run.entrant];
        let ((), time) = timed(|| -> Result<()> {
            if run.entrant == 0 {
                // SAFETY: the kernel takes these, and stays within `len` elements.
                return Ok(unsafe {
                    queue
                        .launch(&kernel)
                        .arg(count)
                        .arg(A)
                        .read(*x)
                        .read_write(*y)
                        .run(GRID)
                }?);
            }
            let (gpu_x, mut gpu_y) = (stream.clone_htod(*x)?, stream.clone_htod(*y)?);
            // SAFETY: the kernel takes these, and both slices have that many elements.
            unsafe {
                stream
                    .launch_builder(&kernel)
                    .arg(&count)
                    .arg(&A)
                    .arg(&gpu_x)
                    .arg(&mut gpu_y)
                    .launch(GRID)
            }?;
            stream.memcpy_dtoh(&gpu_y, *y)?;
            Ok(stream.synchronize()?)
        })?;
        runs[run.entrant] += 1.0;
        let is_right = |(x, y): (&f32, &f32)| *y == runs[run.entrant] * A * x;
        ensure!(
            !run.checked || x.par_iter().zip(y.par_iter()).all(is_right),
            "WRONG RESULT"
        );
        Ok(time)
    })?;
    Ok([Row::new(
        name,
        Unit::Seconds,
        ours,
        ("plain cudarc", peer),
        Target::Times(4.0),
    )])
}

/// Uploads, kernels and downloads on a queue each, ordered only by their data. The peer is the link
/// itself: one raw pinned copy each way, at the same time.
fn pipeline(gpu: &Gpu, name: &str, chunk: usize) -> Result<[Row; 1]> {
    let size = scaled(512 * MIB);
    let (len, chunk_len) = (size / size_of::<u32>(), chunk / size_of::<u32>());
    let (mut input, mut output) = (vec![0u32; len], vec![0u32; len]);
    randomize(cast_slice_mut(&mut input));
    let (up, compute, down) = (&gpu.queue, gpu.queue.sibling()?, gpu.queue.sibling()?);
    let buffers = (0..4).map(|_| Device::<[u32]>::unwritten(up, chunk_len));
    let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    let kernel = kernels::load(up.context(), "add_u32");
    let mut add = |value: u32, output: &mut [u32]| {
        up.scope(|uploads| {
            down.scope(|downloads| {
                for (index, (from, to)) in input
                    .chunks(chunk_len)
                    .zip(output.chunks_mut(chunk_len))
                    .enumerate()
                {
                    let buffer = &mut buffers[index % 4];
                    uploads.upload(from, buffer)?;
                    // SAFETY: the kernel takes these, and stays within the buffer.
                    unsafe {
                        compute
                            .launch(&kernel)
                            .arg(chunk_len as u64)
                            .arg(value)
                            .read_write(buffer)
                            .run(GRID)
                    }?;
                    downloads.download(buffer, to)?;
                }
                Ok(())
            })
        })
    };

    let context = CudaContext::new(0)?;
    let (raw_up, raw_down) = (context.new_stream()?, context.new_stream()?);
    let (mut sent, mut received) = (HostAlloc::new(size)?, HostAlloc::new(size)?);
    let (mut sink, mut source) = (raw_up.alloc_zeros(size)?, raw_down.alloc_zeros(size)?);
    randomize(&mut sent);
    gpu.randomize(&mut source)?;

    let [ours, link] = medians(Effort::THOROUGH, |run| {
        if run.entrant == 1 {
            let ((), time) = timed(|| {
                raw_up.memcpy_htod(&sent[..], &mut sink)?;
                raw_down.memcpy_dtoh(&source, &mut received[..])?;
                raw_up.synchronize().and(raw_down.synchronize())
            })?;
            if run.checked {
                gpu.check(&sink, &sent[..])
                    .and(gpu.check(&received[..], &source))?;
            }
            return Ok(time);
        }
        let value = fastrand::u32(..);
        let ((), time) = timed(|| add(value, &mut output))?;
        let is_right = |(from, to): (&u32, &u32)| from.wrapping_add(value) == *to;
        ensure!(
            !run.checked || input.par_iter().zip(&output).all(is_right),
            "WRONG RESULT"
        );
        Ok(time)
    })?;
    Ok([Row::new(
        name,
        Unit::Moving(2 * size),
        ours,
        ("raw pinned, both ways", link),
        Target::Times(0.85),
    )])
}

/// `update_device` and `update_host` of one part after another of a large mapping.
fn updates(gpu: &Gpu, name: &str, size: usize) -> Result<[Row; 2]> {
    let mut data = vec![0u8; scaled(256 * MIB)];
    let race = |mapped: &mut [u8]| Ok(updates_of(gpu, name, size, mapped));
    gpu.queue.region(copy_in(&mut data).separate(), race)?
}

fn updates_of(gpu: &Gpu, name: &str, size: usize, mapped: &mut [u8]) -> Result<[Row; 2]> {
    let (queue, stream, total) = (&gpu.queue, &gpu.stream, mapped.len());
    let (mut plain, mut on_gpu) = (system_bytes(total), stream.alloc_zeros(total)?);
    randomize(mapped);
    arrived(queue, queue.update_device(&mapped[..]))?;
    randomize(&mut plain);
    let mut starts = (0..total).step_by(size).cycle();
    let [up, peer_up, down, peer_down] = medians(Effort::NORMAL, |run| {
        let part = starts
            .next()
            .map(|start| start..start + size)
            .expect("it cycles");
        let is_ours = run.entrant % 2 == 0;
        let host = if is_ours {
            &mut mapped[part.clone()]
        } else {
            &mut plain[part.clone()]
        };
        let mut device = on_gpu.slice_mut(part);
        if run.checked {
            randomize(host);
        }
        let ((), time) = timed(|| -> Result<()> {
            match run.entrant {
                0 => arrived(queue, queue.update_device(&*host))?,
                1 => stream
                    .memcpy_htod(&*host, &mut device)
                    .and(stream.synchronize())?,
                2 => queue.update_host(host)?,
                _ => stream
                    .memcpy_dtoh(&device, host)
                    .and(stream.synchronize())?,
            }
            Ok(())
        })?;
        if run.checked {
            if is_ours {
                queue.mirrors(present(&*host), |mirror| {
                    anyhow::Ok(arrived(queue, queue.copy(&mirror, &mut device))?)
                })?;
            }
            gpu.check(Bytes::Device(device.as_view()), &*host)?;
        }
        Ok(time)
    })?;
    let row = |side, ours, peer: (&str, f64)| {
        Row::new(
            format!("{name} of the {side}"),
            Unit::Moving(size),
            ours,
            peer,
            Target::Level,
        )
    };
    Ok([
        row("device", up, ("memcpy_htod", peer_up)),
        row("host", down, ("memcpy_dtoh", peer_down)),
    ])
}
