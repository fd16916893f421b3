//! Downloads, uploads and launches while kernels run.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cuheap::cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};
use cuheap::{Device, PinnedInPlace, Queue};
use cuheap_support::kernels;

use super::{WAYS, Way};
use crate::gpu::{By, Form, Gpu, Place, Rig, Store, Trip, raw};
use crate::harness::timing::{Effort, Timing, race, timed};
use crate::harness::{Allocator, GIB, KIB, MIB, Row, Target, Unit, Worker, scaled, size_name};

pub fn measure(worker: &Worker, gpu: &Gpu) -> Result<()> {
    raw::keep_freed_memory(gpu.stream.context())?;
    worker.case("download 1 KiB, another stream busy", |name| {
        download(gpu, name)
    });
    for size in [KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 2 * MIB] {
        let name = format!("upload {} returns, stream busy", size_name(size));
        worker.case(&name, |name| {
            until_return(gpu, name, size, Contents::Uploaded)
        });
    }
    for size in [KIB, 2 * MIB] {
        let name = format!("zeros {} returns, stream busy", size_name(size));
        worker.case(&name, |name| until_return(gpu, name, size, Contents::Zeros));
    }
    worker.case("longest launch while dropped pinned memory ages", |name| {
        ageing(gpu, name)
    });
    Ok(())
}

/// A stream that has nothing to do with what is measured, and runs one kernel after another.
struct Unrelated {
    stream: Arc<CudaStream>,
    kernel: Duration,
    /// The kernels launched so far cannot end before this.
    busy_until: Instant,
}

impl Unrelated {
    fn new(kernel: Duration) -> Result<Self> {
        Ok(Self {
            // Its own context, so that the peer's default stream still records no events.
            stream: CudaContext::new(0)?.new_stream()?,
            kernel,
            busy_until: Instant::now(),
        })
    }

    /// Sees to it that the stream has at least half a kernel still to run.
    fn keep_busy(&mut self) {
        let now = Instant::now();
        if self.busy_until < now + self.kernel / 2 {
            kernels::stall(&self.stream, self.kernel);
            self.busy_until = self.busy_until.max(now) + self.kernel;
        }
    }
}

/// A row for each of [`WAYS`]. `times` has theirs, and then the peer's.
fn rows(name: &str, times: &[Timing], peer: &str, target: Target) -> Vec<Row> {
    let peer = (peer, times[WAYS.len()].median);
    let row = |(way, time): (&Way, &Timing)| {
        Row::new(
            format!("{name}, {way}"),
            Unit::Seconds,
            time.median,
            peer,
            target,
        )
    };
    WAYS.iter().zip(times).map(row).collect()
}

/// A slice is dropped before each download. cudarc may free it without an event, and a queue must
/// not take that for a reason to wait for the whole GPU.
fn download(gpu: &Gpu, name: &str) -> Result<Vec<Row>> {
    let mut other = Unrelated::new(Duration::from_millis(20))?;
    let trip = |way: Way| Trip {
        by: way.by,
        ..Trip::new(Form::New, way.place, Place::Heap)
    };
    let mut trips = WAYS.map(trip).to_vec();
    trips.push(trips[0].peer());
    let mut rig = Rig::new(gpu, Allocator::System);
    let times = rig.race_after(Effort::NORMAL, KIB, &trips, |by, queue| {
        other.keep_busy();
        drop(match by {
            // SAFETY: the memory is never read.
            By::Cudarc => unsafe { gpu.stream.alloc::<u8>(KIB) }?,
            _ => queue.unwritten(KIB)?,
        });
        Ok(())
    })?;
    other.stream.synchronize()?;
    Ok(rows(name, &times, "clone_dtoh", Target::Level))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Contents {
    Uploaded,
    Zeros,
}

/// New device memory with `contents` as long as `src`.
fn create(way: Way, queue: &Queue, contents: Contents, src: &[u8]) -> Result<Store> {
    use Contents::{Uploaded, Zeros};
    Ok(match (way.by, way.place, contents) {
        (By::Cudarc, _, Uploaded) => Store::Device(queue.stream().clone_htod(src)?),
        (By::Cudarc, _, Zeros) => Store::Device(queue.stream().alloc_zeros(src.len())?),
        (_, Place::Device, Uploaded) => Store::Device(queue.upload(src)?),
        (_, Place::Device, Zeros) => Store::Device(queue.zeros(src.len())?),
        (_, _, Uploaded) => Store::DeviceBox(Device::from_slice(queue, src)?),
        (_, _, Zeros) => Store::DeviceBox(Device::zeroed(queue, src.len())?),
    })
}

/// The time until the call returns, behind a kernel on its own stream.
fn until_return(gpu: &Gpu, name: &str, size: usize, contents: Contents) -> Result<Vec<Row>> {
    /// Several times as long as the largest upload takes to return.
    const KERNEL: Duration = Duration::from_millis(2);
    let ways = WAYS
        .into_iter()
        .chain([Way::new(By::Cudarc, Place::Device)]);
    let entrants: Vec<_> = ways.map(|way| (way, way.queue(gpu))).collect();
    let sources = Store::new(gpu, &gpu.queue, Place::Heap, scaled(GIB))?;
    let times = race(Effort::THOROUGH, entrants.len(), |run| {
        let (way, queue) = &entrants[run.entrant];
        let start = fastrand::usize(..(sources.len() - size) / (4 * KIB)) * 4 * KIB;
        let src = &sources.host()[start..][..size];
        let behind_kernel = |src: &[u8]| {
            kernels::stall(queue.stream(), KERNEL);
            timed(|| create(*way, queue, contents, src))
        };
        if !run.checked {
            let (_created, time) = behind_kernel(src)?;
            queue.synchronize()?;
            return Ok(time);
        }
        // The pool's next block must not hold the right bytes already.
        drop(create(*way, queue, Contents::Uploaded, &vec![0xff; size])?);
        queue.synchronize()?;
        let mut lent = src.to_vec();
        let (created, time) = behind_kernel(&lent)?;
        // The call has returned, so its source must be free.
        lent.fill(0);
        queue.synchronize()?;
        let expected = if contents == Contents::Zeros {
            &lent
        } else {
            src
        };
        gpu.check(created.bytes(0..size), expected)?;
        Ok(time)
    })?;
    let peer = match contents {
        Contents::Uploaded => "clone_htod",
        Contents::Zeros => "alloc_zeros",
    };
    Ok(rows(name, &times, peer, Target::Times(1.0)))
}

/// Unpinning waits for running kernels, and every thread's launches wait for it. So it would show
/// in whichever launch came next, and all the ways share one spell of ageing, and one row.
fn ageing(gpu: &Gpu, name: &str) -> Result<[Row; 1]> {
    /// Longer than the heap keeps idle memory that it is free to give back.
    const AGEING: Duration = Duration::from_secs(8);
    const ONE: LaunchConfig = LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (1, 1, 1),
        shared_mem_bytes: 0,
    };
    let mut counters = Vec::new();
    for way in WAYS {
        let queue = way.queue(gpu);
        let counter = create(way, &queue, Contents::Zeros, &0u32.to_ne_bytes())?;
        counters.push((kernels::load(queue.context(), "add_u32"), queue, counter));
    }
    let mut other = Unrelated::new(Duration::from_millis(300))?;
    let mut rounds = 0u32;
    // It makes no driver call off the clock, where a hold-up could pass unseen.
    let mut longest_launch = |spell: Duration| {
        let (start, mut longest) = (Instant::now(), Duration::ZERO);
        while start.elapsed() < spell {
            for (add, queue, counter) in &mut counters {
                let ((), time) = timed(|| {
                    other.keep_busy();
                    match counter {
                        // SAFETY: the kernel takes these, and the counter is its one `u32`.
                        Store::DeviceBox(counter) => unsafe {
                            queue
                                .launch(add)
                                .arg(1u64)
                                .arg(1u32)
                                .read_write(counter)
                                .run(ONE)?;
                        },
                        // SAFETY: the kernel takes these, and the counter is its one `u32`.
                        Store::Device(counter) => unsafe {
                            queue
                                .stream()
                                .launch_builder(add)
                                .arg(&1u64)
                                .arg(&1u32)
                                .arg(counter)
                                .launch(ONE)?;
                        },
                        _ => unreachable!("`create` gives device memory"),
                    }
                    anyhow::Ok(())
                })?;
                longest = longest.max(time);
                thread::sleep(Duration::from_millis(1));
            }
            rounds += 1;
        }
        anyhow::Ok(longest.as_secs_f64())
    };

    let size = scaled(256 * MIB);
    let in_place = PinnedInPlace::new(vec![1u8; size]).map_err(cuheap::Error::from)?;
    let pinned = (gpu.pinned(size)?, gpu.pinned(size)?, in_place);
    // The first launches warm up.
    longest_launch(Duration::from_millis(20))?;
    let before = ("before the drop", longest_launch(AGEING / 16)?);
    drop(pinned);
    let after = longest_launch(AGEING)?;
    other.stream.synchronize()?;
    for (_, queue, counter) in &counters {
        queue.synchronize()?;
        gpu.check(counter.bytes(0..counter.len()), &rounds.to_ne_bytes()[..])?;
    }
    Ok([Row::new(
        name,
        Unit::Seconds,
        after,
        before,
        Target::Under(5e-3),
    )])
}
