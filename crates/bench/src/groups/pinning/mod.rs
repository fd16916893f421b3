//! Getting pinned and device memory, warm and cold, and how much of it is held.

mod device;

use std::hint::black_box;
use std::sync::{Barrier, Mutex};
use std::thread;

use anyhow::{Result, ensure};
use cuheap::cudarc::driver::CudaContext;
use cuheap::{Kind, Pinned, PinnedAlloc, PinnedInPlace, Pool};

use super::{Task, tables};
use crate::gpu::raw::{self, HostAlloc, HostPool};
use crate::gpu::{Gpu, randomize};
use crate::harness::timing::{Effort, medians, per_call, per_pair, timed};
use crate::harness::{Allocator, GIB, Job, KIB, MIB, Report, Row, Runner, Target, Unit, Worker};
use crate::harness::{memory, scaled, size_name, threads_name};

pub fn run(runner: &mut Runner) -> Report {
    tables(
        runner,
        [
            ("Boxes", Job::new(Allocator::Heap, Task::Boxes)),
            (
                "Heap::new(), pinned",
                Job::new(Allocator::Heap, Task::ColdHeap).pinned(),
            ),
            (
                "Heap::driver_visible(), pinned",
                Job::new(Allocator::Visible, Task::ColdHeap).pinned(),
            ),
        ],
    )
}

pub fn measure_boxes(worker: &Worker, gpu: &Gpu) -> Result<()> {
    let new = |size| Ok(Pinned::<[u8]>::try_uninit(size)?);
    worker.case("cold Pinned 1 GiB", |name| {
        cold(
            name,
            Some(6.0),
            |size| new(size).map(|it| (it.as_ptr().addr(), it)),
            drop,
        )
    });
    worker.case("cold PinnedInPlace 1 GiB", |name| {
        let pin = |size| {
            let bytes = vec![0u8; size];
            let address = bytes.as_ptr().addr();
            Ok((
                address,
                PinnedInPlace::new(bytes).map_err(cuheap::Error::from)?,
            ))
        };
        // A drop would leave it pinned for now.
        cold(name, None, pin, |pinned| drop(pinned.into_inner()))
    });
    held(worker, "Pinned", new);
    worker.case("held after 16 threads take turns with 64 MiB", hoard);
    warm(worker, gpu)?;
    device::measure(worker, gpu);
    worker.case("CPU sums a Pinned 256 MiB", sum);
    Ok(())
}

pub fn measure_cold_heap(worker: &Worker) {
    let (what, factor) = if worker.allocator == Allocator::Heap {
        ("twin", 5.0)
    } else {
        ("visible", 6.0)
    };
    let new = |size| {
        let bytes = Vec::<u8>::with_capacity(size);
        // This registers a twin.
        ensure!(
            cuheap::kind_of(bytes.as_ptr()) == Kind::Pinned,
            "the Vec is not pinned"
        );
        Ok(bytes)
    };
    worker.case(&format!("cold {what} Vec 1 GiB"), |name| {
        cold(
            name,
            Some(factor),
            |size| new(size).map(|it| (it.as_ptr().addr(), it)),
            drop,
        )
    });
    held(worker, &format!("{what} Vec"), new);
}

/// `pin` gives new pinned memory, and its address. `release` takes it back, off the clock.
fn cold<B>(
    name: &str,
    factor: Option<f64>,
    pin: impl Fn(usize) -> Result<(usize, B)>,
    release: impl Fn(B),
) -> Result<[Row; 1]> {
    let size = scaled(GIB);
    let [ours, driver] = medians(Effort::THOROUGH, |run| {
        if run.entrant == 1 {
            return Ok(timed(|| HostAlloc::new(size))?.1);
        }
        let added = newly_pinned();
        let ((address, buffer), time) = timed(|| pin(size))?;
        ensure!(added() >= size, "the memory was not cold");
        // The driver knows a twin only by its other address.
        let block = cuheap::lookup(address as *const u8);
        let known_as = block
            .and_then(|block| block.device_address())
            .map_or(address, |it| it as usize);
        ensure!(
            raw::pointer_attributes(known_as)?.1 >= size,
            "the driver has not pinned it all"
        );
        release(buffer);
        Ok(time)
    })?;
    Ok([Row::new(
        name,
        Unit::Seconds,
        ours,
        ("cuMemHostAlloc", driver),
        factor.map(Target::Times),
    )])
}

/// Trims the heap, and gives a gauge of the bytes that are pinned from then on.
fn newly_pinned() -> impl Fn() -> usize {
    cuheap::trim();
    let before = memory::pinned();
    move || memory::pinned().saturating_sub(before)
}

fn held<B>(worker: &Worker, what: &str, new: impl Fn(usize) -> Result<B>) {
    for (count, size) in [(20, 130 * MIB), (1, 1100 * MIB)] {
        worker.case(
            &format!("held for {count} {what} of {}", size_name(size)),
            |name| {
                let (size, added) = (scaled(size), newly_pinned());
                let _buffers = (0..count).map(|_| new(size)).collect::<Result<Vec<_>>>()?;
                Ok([Row::new(
                    name,
                    Unit::Bytes,
                    added() as f64,
                    ("the request", (count * size) as f64),
                    Target::Within(1.03),
                )])
            },
        );
    }
}

/// Threads that stay alive each use one large box in turn. Any that kept it would force a new pin.
fn hoard(name: &str) -> Result<[Row; 1]> {
    const THREADS: usize = 16;
    let (size, turn, end) = (scaled(64 * MIB), Mutex::new(()), Barrier::new(THREADS));
    let added = newly_pinned();
    let take_turn = || {
        let held = turn.lock().map(|_turn| {
            drop(black_box(Pinned::<[u8]>::uninit(size)));
            added()
        });
        end.wait();
        held.expect("a panic aborts")
    };
    let held = thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(take_turn));
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a panic aborts"))
            .fold(0, usize::max)
    });
    Ok([Row::new(
        name,
        Unit::Bytes,
        held as f64,
        ("one buffer", size as f64),
        Target::Within(1.03),
    )])
}

fn warm(worker: &Worker, gpu: &Gpu) -> Result<()> {
    // Its own context, so that the peer's default stream still records no events.
    let (context, host_pool) = (CudaContext::new(0)?, HostPool::new()?);
    let row = |name: &str, threads: usize, size: usize, ours: f64, factor: Option<f64>| {
        let streams = (0..threads)
            .map(|_| context.new_stream())
            .collect::<Result<Vec<_>, _>>()?;
        let driver = host_pool.as_ref().map(|pool| {
            per_call(threads, |thread| {
                let stream = &streams[thread];
                context.bind_to_thread().expect("the context is alive");
                move || pool.allocate_and_free(size, stream)
            })
        });
        context.synchronize()?;
        Ok([Row::new(
            name,
            Unit::Seconds,
            ours,
            ("host pool", driver.transpose()?),
            factor.map(Target::Times),
        )])
    };
    for size in [256, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 32 * MIB] {
        for threads in [1, 16] {
            worker.case(
                &format!("warm Pinned {}, {}", size_name(size), threads_name(threads)),
                |name| {
                    let (factor, size) = (if size <= MIB { 25.0 } else { 2.0 }, scaled(size));
                    let ours = per_pair(threads, || Ok(Pinned::<[u8]>::try_uninit(size)?))?;
                    row(name, threads, size, ours, Some(factor))
                },
            );
        }
    }
    worker.case("warm Pinned 1 MiB in a Pool", |name| {
        let pool = Pool::new(Kind::Pinned, GIB)?;
        row(
            name,
            1,
            MIB,
            per_pair(1, || Ok(Pinned::<[u8]>::try_uninit_in(MIB, &pool)?))?,
            None,
        )
    });
    worker.case("warm PinnedAlloc vector 1 MiB", |name| {
        let new = || {
            Ok(allocator_api2::vec::Vec::<u8, _>::with_capacity_in(
                MIB,
                PinnedAlloc,
            ))
        };
        row(name, 1, MIB, per_pair(1, new)?, None)
    });
    worker.case("warm Vec 1 MiB in pinned_scope", |name| {
        let new = || Ok(cuheap::pinned_scope(|| Vec::<u8>::with_capacity(MIB)));
        row(name, 1, MIB, per_pair(1, new)?, None)
    });
    worker.case("warm Pinned 1 MiB", |name| {
        let (ours, context) = (
            per_pair(1, || Ok(Pinned::<[u8]>::try_uninit(MIB)?))?,
            gpu.stream.context(),
        );
        // SAFETY: the memory is never read.
        let cudarc = per_pair(1, || Ok(unsafe { context.alloc_pinned::<u8>(MIB) }?))?;
        Ok([Row::new(
            name,
            Unit::Seconds,
            ours,
            ("alloc_pinned", cudarc),
            None,
        )])
    });
    Ok(())
}

/// Write-combined memory would be many times slower to read.
fn sum(name: &str) -> Result<[Row; 1]> {
    let size = scaled(256 * MIB);
    let mut plain = vec![0u64; size / 8];
    randomize(cuheap::bytemuck::cast_slice_mut(&mut plain));
    let pinned = Pinned::<[u64]>::try_from_slice(&plain)?;
    let sum = |words: &[u64]| {
        black_box(words)
            .iter()
            .fold(0u64, |sum, &word| sum.wrapping_add(word))
    };
    let expected = sum(&plain);
    let [ours, vec] = medians(Effort::THOROUGH, |run| {
        let (total, time) =
            timed(|| anyhow::Ok(sum(if run.entrant == 0 { &pinned } else { &plain })))?;
        ensure!(total == expected, "WRONG RESULT");
        Ok(time)
    })?;
    Ok([Row::new(
        name,
        Unit::Moving(size),
        ours,
        ("Vec", vec),
        Target::Level,
    )])
}
