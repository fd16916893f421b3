//! Copies that run beside other work: handles, and a download beside kernels.

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::time::{Duration, Instant};

use anyhow::Result;
use cuheap::{Destination, Device, Owned};
use cuheap_support::kernels;

use crate::gpu::{Gpu, HostBuffer, randomize, system_bytes};
use crate::harness::timing::{Effort, median, medians, timed};
use crate::harness::{GIB, KIB, MIB, Row, Target, Unit, Worker, scaled, size_name};

pub fn measure(worker: &Worker, gpu: &Gpu) {
    for size in [4 * KIB, MIB, 32 * MIB] {
        let name = |what| format!("{what} {}", size_name(size));
        let size = scaled(size);
        worker.case(&name("handle, Vec"), |name| {
            handles(gpu, name, size, || Ok(vec![0; size]))
        });
        worker.case(&name("handle, Pinned"), |name| {
            handles(gpu, name, size, || gpu.pinned(size))
        });
        worker.case(&name("between boxes, up"), |name| {
            between_boxes(gpu, name, size)
        });
    }
    worker.case("1 GiB down beside kernels", |name| {
        beside_kernels(gpu, name)
    });
}

/// Buffers of `size` random bytes: enough to outgrow the caches, or else a great many.
fn ring<B: DerefMut<Target = [u8]>>(
    size: usize,
    new: impl Fn() -> Result<B>,
) -> Result<VecDeque<B>> {
    let count = (scaled(256 * MIB) / size).clamp(2, 4096);
    let filled = |_| {
        new().map(|mut buffer| {
            randomize(&mut buffer);
            buffer
        })
    };
    (0..count).map(filled).collect()
}

/// `upload_async` and `download_async`, each waited for at once, beside cudarc on the same buffers.
fn handles<B>(gpu: &Gpu, name: &str, size: usize, new: impl Fn() -> Result<B>) -> Result<[Row; 2]>
where
    B: Owned + Destination<Elem = u8> + HostBuffer,
{
    let (queue, stream) = (&gpu.queue, &gpu.stream);
    let mut ring = ring(size, new)?;
    let (mut ours, mut theirs) = (queue.zeros(size)?, stream.alloc_zeros(size)?);
    let [up, peer_up, down, peer_down] = medians(Effort::NORMAL, |run| {
        let mut buffer = ring.pop_front().expect("each buffer is put back");
        if run.checked {
            randomize(&mut buffer);
        }
        let is_ours = run.entrant % 2 == 0;
        let (buffer, time) = timed(|| -> Result<B> {
            match run.entrant {
                0 => {
                    return Ok(queue
                        .upload_async(buffer, &mut ours)
                        .and_then(|copy| copy.wait())
                        .map_err(|failed| failed.error)?);
                }
                2 => {
                    return Ok(queue
                        .download_async(&ours, buffer)
                        .and_then(|copy| copy.wait())
                        .map_err(|failed| failed.error)?);
                }
                1 => stream.memcpy_htod(buffer.for_driver(), &mut theirs)?,
                _ => stream.memcpy_dtoh(&theirs, buffer.for_driver_mut())?,
            }
            stream.synchronize()?;
            Ok(buffer)
        })?;
        if run.checked {
            gpu.check(if is_ours { &ours } else { &theirs }, &buffer[..])?;
        }
        ring.push_back(buffer);
        Ok(time)
    })?;
    let row = |direction, ours, peer: (&str, f64)| {
        Row::new(
            format!("{name} {direction}"),
            Unit::Moving(size),
            ours,
            peer,
            Target::Level,
        )
    };
    Ok([
        row("up", up, ("memcpy_htod", peer_up)),
        row("down", down, ("memcpy_dtoh", peer_down)),
    ])
}

/// `copy_async` and `enqueue_copy` from a `Pinned` box to a `Device` box, each waited for at once.
fn between_boxes(gpu: &Gpu, name: &str, size: usize) -> Result<[Row; 2]> {
    let (queue, stream) = (&gpu.queue, &gpu.stream);
    let mut ring = ring(size, || gpu.pinned(size))?;
    let (mut ours, mut theirs) = (
        Device::<[u8]>::unwritten(queue, size)?,
        stream.alloc_zeros(size)?,
    );
    let [tracked, bare, peer] = medians(Effort::NORMAL, |run| {
        ring.rotate_left(1);
        let (src, peer_src) = (&ring[0], ring[0].for_driver());
        let ((), time) = timed(|| -> Result<()> {
            match run.entrant {
                0 => Ok(queue
                    .copy_async(src, &mut ours)?
                    .wait()
                    .map_err(|failed| failed.error)?),
                // SAFETY: both ends are borrowed until the wait.
                1 => Ok(unsafe { queue.enqueue_copy(src, &mut ours) }.and(queue.synchronize())?),
                _ => Ok(stream
                    .memcpy_htod(peer_src, &mut theirs)
                    .and(stream.synchronize())?),
            }
        })?;
        if run.checked {
            if run.entrant < 2 {
                stream.memcpy_dtod(&ours, &mut theirs)?;
            }
            gpu.check(&theirs, &src[..])?;
        }
        Ok(time)
    })?;
    let row = |call, ours| {
        Row::new(
            format!("{name}, {call}"),
            Unit::Moving(size),
            ours,
            ("memcpy_htod", peer),
            Target::Level,
        )
    };
    Ok([row("copy_async", tracked), row("enqueue_copy", bare)])
}

/// A pageable download on one queue, while another runs kernels that take as long.
fn beside_kernels(gpu: &Gpu, name: &str) -> Result<[Row; 2]> {
    const KERNELS: u32 = 10;
    let (queue, other, size) = (&gpu.queue, gpu.queue.sibling()?, scaled(GIB));
    let mut on_gpu = queue.zeros(size)?;
    gpu.randomize(&mut on_gpu)?;
    let (mut host, mut peer_host) = (vec![0; size], system_bytes(size));
    randomize(&mut peer_host);
    let [blocking] = medians(Effort::NORMAL, |_| {
        Ok(timed(|| queue.copy(&on_gpu, &mut host))?.1)
    })?;
    let (_, peer_call) = timed(|| queue.stream().memcpy_dtoh(&on_gpu, &mut peer_host[..]))?;

    let kernel = Duration::from_secs_f64(blocking) / KERNELS;
    let launch = || (0..KERNELS).for_each(|_| kernels::stall(other.stream(), kernel));
    let mut calls = Vec::new();
    let [both, kernels_alone, copy_alone] = medians(Effort::THOROUGH, |run| {
        if run.checked {
            randomize(&mut host);
        }
        let start = Instant::now();
        match run.entrant {
            0 => {
                let (copy, call) = timed(|| {
                    queue
                        .download_async(&on_gpu, std::mem::take(&mut host))
                        .map_err(|failed| failed.error)
                })?;
                launch();
                host = copy.wait().map_err(|failed| failed.error)?;
                calls.extend((!run.checked).then_some(call.as_secs_f64()));
            }
            1 => launch(),
            _ => queue.copy(&on_gpu, &mut host)?,
        }
        other.synchronize()?;
        let time = start.elapsed();
        if run.checked && run.entrant != 1 {
            gpu.check(&host[..], &on_gpu)?;
        }
        Ok(time)
    })?;
    let longer = ("the longer alone", kernels_alone.max(copy_alone));
    let blocked = ("memcpy_dtoh", peer_call.as_secs_f64());
    Ok([
        Row::new(
            format!("{name}, the call"),
            Unit::Seconds,
            median(calls),
            blocked,
            Target::Under(100e-6),
        ),
        Row::new(
            format!("{name}, both end"),
            Unit::Seconds,
            both,
            longer,
            Target::Within(1.15),
        ),
    ])
}
