//! Minutes of mixed load on a pinned heap: vectors, boxes, copies, threads and forks. A leak or
//! growing fragmentation shows as memory use that is higher at the end than it was once warm.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use allocator_api2::alloc::Global;
use anyhow::{Result, ensure};
use cuheap::{Device, Pinned, Queue};
use cuheap_support::random;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::Task;
use super::allocator::workloads::spread;
use super::footprint::programs::{burst, fork, shrunk};
use crate::gpu::Gpu;
use crate::harness::timing::median;
use crate::harness::{
    Allocator, Job, KIB, MIB, Report, Row, Runner, Table, Target, Unit, Worker, memory,
};

const THREADS: usize = 16;
const SLEEPERS: usize = 32;
const LONGEST_SLEEP: Duration = Duration::from_secs(10);
/// A fork makes the live blocks plain, so more of them would leave little pinned memory to test.
const BETWEEN_FORKS: Duration = Duration::from_secs(1);
const SAMPLES: usize = 100;
const PERIODS: usize = 10;

#[derive(Serialize, Deserialize)]
struct Sample {
    held: usize,
    pinned: usize,
}

pub fn measure(worker: &Worker, gpu: &Gpu, time: Duration) -> Result<()> {
    // Any thread replaces any entry, so most are freed by another thread than made them.
    let shared: Vec<_> = (0..256).map(|_| Mutex::new(Box::new(()) as Held)).collect();
    let (shared, start) = (&shared[..], Instant::now());
    let rest =
        move |pause: Duration| thread::sleep(pause.min(time.saturating_sub(start.elapsed())));
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for seed in 0..THREADS as u64 {
            let queue = gpu.queue.sibling()?;
            threads.push(scope.spawn(move || {
                let (mut rng, mut small) = (Rng::with_seed(seed), vec![Vec::new(); 5000]);
                while start.elapsed() < time {
                    for _ in 0..500 {
                        small[rng.usize(..5000)] = vec![1u8; spread(&mut rng, 8, 4 * KIB)];
                    }
                    let held = step(&queue, &mut rng)?;
                    *shared[rng.usize(..shared.len())].lock().unwrap() = held;
                }
                anyhow::Ok(())
            }));
        }
        for seed in THREADS..THREADS + SLEEPERS {
            scope.spawn(move || {
                let mut rng = Rng::with_seed(seed as u64);
                while start.elapsed() < time {
                    burst(&mut rng);
                    rest(LONGEST_SLEEP.mul_f64(rng.f64()));
                }
            });
        }
        threads.push(scope.spawn(move || {
            while start.elapsed() < time {
                fork()?;
                rest(BETWEEN_FORKS);
            }
            Ok(())
        }));
        for sample in 0..SAMPLES {
            let due = time.mul_f64((sample as f64 + 0.5) / SAMPLES as f64);
            thread::sleep(due.saturating_sub(start.elapsed()));
            worker.send(&Sample {
                held: memory::held()?,
                pinned: memory::pinned(),
            });
        }
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a panic aborts"))
    })
}

type Figure = fn(&Sample) -> usize;

type Held = Box<dyn Send>;

/// Takes random bytes on one of several round trips, and gives back the buffer they ended in.
fn step(queue: &Queue, rng: &mut Rng) -> Result<Held> {
    fn checked(back: impl AsRef<[u8]> + Send + 'static, sent: &[u8]) -> Result<Held> {
        ensure!(back.as_ref() == sent, "WRONG RESULT");
        Ok(Box::new(back))
    }

    let sent = random::bytes(rng.u64(..), spread(rng, 64, 16 * MIB));
    match rng.u32(..6) {
        0 => checked(queue.download(&queue.upload(&sent)?)?, &sent),
        1 => {
            let mut on_gpu = Device::<[u8]>::unwritten(queue, sent.len())?;
            drop(queue.copy_async(&Pinned::<[u8]>::try_from_slice(&sent)?, &mut on_gpu)?);
            checked(queue.download_pinned(&on_gpu)?, &sent)
        }
        2 => {
            let pageable = cuheap::plain_scope(|| vec![0; sent.len()]);
            let copy = queue.download_async(&Device::<[u8]>::from_slice(queue, &sent)?, pageable);
            checked(
                copy.and_then(|copy| copy.wait())
                    .map_err(|failed| failed.error)?,
                &sent,
            )
        }
        3 => {
            let mut grown = Vec::new();
            sent.chunks(1000)
                .for_each(|chunk| grown.extend_from_slice(chunk));
            checked(grown, &sent)
        }
        4 => {
            let capacity = sent.len() + spread(rng, MIB, 64 * MIB);
            checked(shrunk(&sent, capacity, Global), &sent)
        }
        _ => checked(
            thread::scope(|scope| scope.spawn(|| sent.clone()).join()).expect("a panic aborts"),
            &sent,
        ),
    }
}

pub fn run(runner: &mut Runner, time: Duration) -> Report {
    let samples: Vec<Sample> = runner.run(
        Job::new(Allocator::Heap, Task::Soak(time))
            .pinned()
            .lasting(time),
    );
    if samples.len() < SAMPLES {
        return Report::default();
    }
    let figures: [(&str, Figure); 2] = [("memory", |it| it.held), ("pinned", |it| it.pinned)];
    let typical =
        |samples: &[Sample], figure: Figure| median(samples.iter().map(|it| figure(it) as f64));

    let mut course = Table::new(
        "Medians over time",
        ["Until"].into_iter().chain(figures.map(|(name, _)| name)),
    );
    for (period, samples) in samples.chunks(SAMPLES / PERIODS).enumerate() {
        let until = format!("{:.0?}", time * (period as u32 + 1) / PERIODS as u32);
        let cells = figures.map(|(_, figure)| Unit::Bytes.show(typical(samples, figure)));
        course.push([until].into_iter().chain(cells));
    }
    // The first quarter is the warm-up.
    let (warm, last) = (
        &samples[SAMPLES / 4..SAMPLES / 2],
        &samples[SAMPLES * 3 / 4..],
    );
    let rows = figures.map(|(name, figure)| {
        let (name, before) = (
            format!("{name}, last quarter"),
            ("second quarter", typical(warm, figure)),
        );
        Row::new(
            name,
            Unit::Bytes,
            typical(last, figure),
            before,
            Target::Within(1.05),
        )
    });
    Report::from_iter([course, Row::table("Flat?", &rows)])
}
