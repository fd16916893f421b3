//! Pageable copies while other threads keep every core busy, and what the copies take from those threads.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::copies::{COPY_DOWN, COPY_UP, cudarc_call};
use crate::gpu::{Gpu, Rig, Trip};
use crate::harness::timing::{median, percentile};
use crate::harness::{Row, Target, Unit, Worker, scaled, size_name};

const SIZE: usize = 32_000_000;
const TURNS: usize = 5;
const COPIES_IN_A_TURN: usize = 20;
/// How long the spinners are left alone in each turn, to learn their pace.
const REST: Duration = Duration::from_millis(60);

pub fn measure(worker: &Worker, gpu: &Gpu) {
    let mut rig = Rig::new(gpu, worker.allocator);
    for (call, trip) in [COPY_UP, COPY_DOWN] {
        let name = format!("every core busy: {call} {}", size_name(SIZE));
        worker.case(&name, |name| {
            let (size, trips) = (scaled(SIZE), [trip, trip.peer()]);
            rig.stock(size, &trips)?;
            let [ours, peer] = Spinners::beside(|spinners| race(&mut rig, size, trips, spinners))?;
            let row = |figure, unit, of: fn(&Record) -> f64, target: Option<f64>| {
                let (name, peer) = (format!("{name}, {figure}"), (cudarc_call(trip), of(&peer)));
                Row::new(name, unit, of(&ours), peer, target.map(Target::Times))
            };
            let speed = Unit::Moving(size);
            Ok([
                row("median", speed, Record::median, Some(3.0)),
                row("95th percentile", speed, Record::slow, Some(1.5)),
                row("spinners' loss", Unit::Seconds, Record::loss, None),
            ])
        });
    }
}

/// One entrant's seconds for each copy, and the seconds of work that the spinners lost in each turn.
#[derive(Default)]
struct Record {
    times: Vec<f64>,
    losses: Vec<f64>,
}

impl Record {
    fn median(&self) -> f64 {
        median(self.times.iter().copied())
    }

    fn slow(&self) -> f64 {
        percentile(95, self.times.iter().copied())
    }

    fn loss(&self) -> f64 {
        // Noise can make a small loss come out below nothing.
        median(self.losses.iter().copied()).max(0.0) / COPIES_IN_A_TURN as f64
    }
}

fn race(rig: &mut Rig, size: usize, trips: [Trip; 2], spinners: &Spinners) -> Result<[Record; 2]> {
    let check =
        |rig: &mut Rig| (trips.iter()).try_for_each(|&trip| rig.once(trip, size, true).map(drop));
    let mut records: [Record; 2] = Default::default();
    check(rig)?;
    for _ in 0..TURNS {
        let (rest, laps_at_rest) = spinners.during(|| {
            thread::sleep(REST);
            Ok(())
        })?;
        for (&trip, record) in trips.iter().zip(&mut records) {
            let (seconds, laps) = spinners.during(|| {
                for _ in 0..COPIES_IN_A_TURN {
                    record
                        .times
                        .push(rig.once(trip, size, false)?.as_secs_f64());
                }
                Ok(())
            })?;
            let lost = seconds - rest * laps / laps_at_rest;
            record.losses.push(lost * spinners.laps.len() as f64);
        }
    }
    check(rig).map(|()| records)
}

/// On a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Laps(AtomicU64);

/// A thread for each core, which only counts.
struct Spinners {
    laps: Vec<Laps>,
    stop: AtomicBool,
}

impl Spinners {
    fn beside<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let cores = thread::available_parallelism()?.get();
        let spinners = &Self {
            laps: (0..cores).map(|_| Laps::default()).collect(),
            stop: false.into(),
        };
        thread::scope(|scope| {
            for laps in &spinners.laps {
                scope.spawn(|| {
                    while !spinners.stop.load(Relaxed) {
                        (0..1000).for_each(|step| _ = black_box(step));
                        laps.0.fetch_add(1, Relaxed);
                    }
                });
            }
            let result = work(spinners);
            spinners.stop.store(true, Relaxed);
            result
        })
    }

    /// The seconds that `work` takes, and the laps that all the spinners make in that time.
    fn during(&self, work: impl FnOnce() -> Result<()>) -> Result<(f64, f64)> {
        let total = || -> u64 { self.laps.iter().map(|laps| laps.0.load(Relaxed)).sum() };
        let (start, before) = (Instant::now(), total());
        work()?;
        Ok((start.elapsed().as_secs_f64(), (total() - before) as f64))
    }
}
