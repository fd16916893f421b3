//! Random programs, each played on `Unified` buffers and on plain `Vec`s.
//!
//! `SEED` chooses other programs, and `CASES` how many each test plays.

use std::ops::Range;
use std::time::Duration;
use std::{env, thread};

use cuheap::{Device, ErrorKind, Kind, Piece, Queue, Result, Unified};
use cuheap_support::{kernels, on_simulator, sim};
use fastrand::Rng;

use crate::common::*;
use crate::interop::accumulate_as_cublas;

const STEPS: usize = 250;
/// The longest buffer, and the longest range that a launch names. Two such ranges just fit.
const LONGEST: usize = 80_000;
const LONGEST_RANGE: usize = 30_000;
const LIMIT: (&str, &str) = ("CUHEAP_DEVICE_LIMIT", "256K");

struct Pair {
    real: Unified<[u32]>,
    model: Vec<u32>,
}

struct Player<'a> {
    random: Rng,
    queues: &'a [Queue],
    /// Whether a driver call fails in some of the steps.
    has_faults: bool,
    /// Whether other threads play on the same GPU meanwhile.
    has_company: bool,
}

fn add_to(target: &mut [u32], terms: impl IntoIterator<Item = u32>) {
    (target.iter_mut().zip(terms)).for_each(|(sum, term)| *sum = sum.wrapping_add(term));
}

impl<'a> Player<'a> {
    fn len(&mut self, most: usize) -> usize {
        let scale = [8, 300, most, most][self.random.usize(..4)];
        self.random.usize(..=scale.min(most))
    }

    fn range(&mut self, within: usize, len: usize) -> Range<usize> {
        // Ranges that recur are what fetching ahead learns from.
        let step = if self.random.bool() { 1 } else { len.max(1) };
        let start = self.random.usize(..=within - len) / step * step;
        start..start + len
    }

    fn values(&mut self, len: usize) -> Vec<u32> {
        cuheap_support::random::values(self.random.u64(..), len)
    }

    fn queue(&mut self) -> &'a Queue {
        &self.queues[self.random.usize(..self.queues.len())]
    }

    fn pair(&mut self) -> Pair {
        let len = self.len(LONGEST);
        let model = self.values(len);
        match self.random.u8(..4) {
            0 => Pair {
                real: Unified::zeroed(len),
                model: vec![0; len],
            },
            1 => Pair {
                real: Unified::from_slice(&model),
                model,
            },
            2 => Pair {
                real: Unified::from_fn(len, |index| model[index]),
                model,
            },
            _ => Pair {
                real: model.clone().into(),
                model,
            },
        }
    }

    fn play(&mut self) {
        let mut pairs: Vec<_> = (0..4).map(|_| self.pair()).collect();
        for _ in 0..STEPS {
            self.random.shuffle(&mut pairs);
            let [target, source, ..] = &mut pairs[..] else {
                unreachable!()
            };
            match self.random.u8(..10) {
                0..4 => self.on_host(target, source),
                _ => self.on_gpu(target, source),
            }
        }
        for Pair { real, model } in pairs {
            assert!(real.into_vec() == model);
        }
    }

    fn arm(&mut self) -> Option<sim::Fault> {
        let (nth, code) = (self.random.u64(1..60), [2, 999][self.random.usize(..2)]);
        (self.has_faults && self.random.bool()).then(|| sim::fail_nth_call(nth, code))
    }

    fn on_host(&mut self, target: &mut Pair, source: &Pair) {
        let Pair { real, model } = target;
        let len = self.len(model.len());
        let (range, value) = (self.range(model.len(), len), self.random.u32(..));
        // These panic only if two calls fail.
        let _fault = self.arm();
        match self.random.u8(..12) {
            0 => assert!(real[..] == model[..]),
            1 => assert!(real[range.clone()] == model[range]),
            2 => assert!(range.step_by(97).all(|index| real[index] == model[index])),
            3 => {
                real[range.clone()].fill(value);
                model[range].fill(value);
            }
            4 => {
                for index in range.rev().step_by(61) {
                    real[index] ^= value;
                    model[index] ^= value;
                }
            }
            5 if model.len() + len < LONGEST => {
                let values = self.values(len);
                real.extend_from_slice(&values);
                real.push(value);
                model.extend(values.into_iter().chain([value]));
            }
            6 => {
                let (len, value) = (self.len(LONGEST), value * u32::from(self.random.bool()));
                real.resize(len, value);
                model.resize(len, value);
            }
            7 => {
                real.truncate(range.end);
                model.truncate(range.end);
            }
            8 => assert!(real.evict().is_ok() || self.has_faults),
            9 => *target = self.pair(),
            // A box cannot be evicted, so it would rightly leave other threads no room.
            10 if !self.has_company => {
                // Other buffers come and go while both sorts of reference are alive.
                let (exclusive, shared) = (
                    &mut real[range.clone()],
                    &source.real[..source.model.len() / 2],
                );
                let evicted = Device::<[u32]>::unwritten(self.queue(), 2 * LONGEST_RANGE);
                assert!(evicted.is_ok() || self.has_faults);
                exclusive.fill(value);
                model[range].fill(value);
                assert!(source.model.starts_with(shared));
            }
            _ if !self.has_faults => self.share_between_threads(target),
            _ => {}
        }
    }

    /// Threads read parts of one buffer on the host and in kernels, and keep what they were lent.
    fn share_between_threads(&mut self, shared: &Pair) {
        thread::scope(|scope| {
            for _ in 0..3 {
                let mut player = Player {
                    random: self.random.fork(),
                    has_company: true,
                    ..*self
                };
                scope.spawn(move || {
                    let (mut own, mut kept) = (player.pair(), Vec::new());
                    for _ in 0..4 {
                        let len = player.len(shared.model.len());
                        let range = player.range(shared.model.len(), len);
                        kept.push((&shared.real[range.clone()], range));
                        player.on_gpu(&mut own, shared);
                    }
                    assert!(own.real[..] == own.model[..]);
                    assert!(
                        kept.into_iter()
                            .all(|(part, range)| *part == shared.model[range])
                    );
                });
            }
        });
    }

    fn on_gpu(&mut self, target: &mut Pair, source: &Pair) {
        let len = self.len(
            LONGEST_RANGE
                .min(target.model.len())
                .min(source.model.len()),
        );
        let (to, from) = (
            self.range(target.model.len(), len),
            self.range(source.model.len(), len),
        );
        let (queue, value) = (self.queue(), self.random.u32(..));
        if self.random.u8(..16) == 0 {
            kernels::stall(queue.stream(), Duration::from_micros(500));
        }
        let (x, x_model) = (source.real.view(from.clone()), &source.model[from]);
        let mut expected = target.model[to.clone()].to_vec();
        let mut y = target.real.view_mut(to.clone());
        let fault = self.arm();
        let outcome: Result<()> = match self.random.u8(..11) {
            0 | 1 => {
                add_to(&mut expected, std::iter::repeat(value));
                add(queue, &mut y, len, value)
            }
            2 => {
                expected.fill(value);
                fill(queue, &mut y, len, value)
            }
            3 => {
                expected.copy_from_slice(x_model);
                match self.random.u8(..3) {
                    0 => queue.copy(&x, &mut y),
                    1 => queue.copy_async(&x, &mut y).map(drop),
                    _ => queue.copy(x_model, &mut y),
                }
            }
            4 => {
                let starts = (0..len.saturating_sub(40)).step_by(len / 9 + 50);
                let pieces: Vec<_> = starts
                    .map(|src| Piece {
                        src,
                        dst: src + 7,
                        len: 30,
                    })
                    .collect();
                for &Piece { src, dst, len } in &pieces {
                    expected[dst..dst + len].copy_from_slice(&x_model[src..src + len]);
                }
                queue.copy_pieces(&x, &mut y, &pieces)
            }
            5 => (queue.download(&x)).map(|values| assert!(values == x_model)),
            6 => match self.random.u8(..3) {
                0 => queue.prefetch(&y),
                1 => queue.update_device(&x),
                _ => queue.update_host(&mut y),
            },
            // Guards can neither return an error, nor wait for each other's room.
            7 if !self.has_faults && !self.has_company => {
                // A guard holds the whole extent that it finds.
                source.real.evict().unwrap();
                if source.model.len() <= LONGEST_RANGE {
                    add_to(&mut expected, x_model.iter().copied());
                    accumulate_as_cublas(queue.stream(), &x, &mut y, len);
                }
                Ok(())
            }
            8 => {
                // A cycle, which fetching ahead can learn.
                let starts = (0..source.model.len() / 8000 * 8000)
                    .step_by(8000)
                    .cycle()
                    .take(30);
                let len = len.min(8000);
                let mut starts = starts.take(if fault.is_some() { 1 } else { 30 });
                starts.try_for_each(|start| {
                    add_to(&mut expected[..len], source.model[start..].iter().copied());
                    accumulate(queue, &source.real.view(start..start + 8000), &mut y, len)
                })
            }
            _ => {
                add_to(&mut expected, x_model.iter().copied());
                accumulate(queue, &x, &mut y, len)
            }
        };
        let has_failed = fault.is_some_and(|fault| fault.fired().is_some());
        if let Err(error) = outcome {
            let is_driver = matches!(error.kind(), ErrorKind::Driver(_) | ErrorKind::OutOfMemory);
            assert!(has_failed && is_driver, "{error}");
            // The work may have been queued before the call failed, but nothing else may have changed.
            let found = y.to_vec();
            let old = &target.model[to.clone()];
            assert!((0..len).all(|index| [old[index], expected[index]].contains(&found[index])));
            expected = found;
        }
        target.model[to].copy_from_slice(&expected);
    }
}

fn number(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

#[track_caller]
fn play(variables: &[(&str, &str)], gpus: usize, threads: u64, has_faults: bool) {
    alone(variables, |first| {
        let mut queues = vec![
            first.clone(),
            first.sibling()?,
            first.context().default_stream().into(),
        ];
        queues.extend((1..gpus).map(queue));
        let (seed, queues) = (number("SEED", 1) << 32, &queues[..]);
        for case in 0..number("CASES", 6) {
            println!("case {case}");
            if on_simulator() {
                sim::set_jitter(seed + case, Duration::from_micros(case % 2 * 50));
            }
            thread::scope(|scope| {
                for thread in 0..threads {
                    let (random, has_company) =
                        (Rng::with_seed(seed + case * threads + thread), threads > 1);
                    scope.spawn(move || {
                        Player {
                            random,
                            queues,
                            has_faults,
                            has_company,
                        }
                        .play()
                    });
                }
            });
        }
        let stats = cuheap::stats();
        assert_eq!(
            (stats.unified().resident, stats.kind(Kind::Device).live),
            (0, 0)
        );
        if let Some(limit) = cuheap::settings().device_limit() {
            assert!(stats.kind(Kind::Device).peak <= gpus * limit, "{stats}");
            assert!(stats.unified().written_back.calls > 0, "{stats}");
        }
        Ok(())
    });
}

#[test]
fn with_room_for_everything() {
    play(&[], 1, 1, false);
}

#[test]
fn under_a_tiny_limit() {
    play(&[LIMIT], 1, 1, false);
}

#[test]
fn with_nothing_pinned() {
    play(&[LIMIT, ("CUHEAP_PINNED_LIMIT", "0")], 1, 1, false);
}

#[test]
fn on_threads_that_share_the_limit() {
    play(&[LIMIT], 1, 3, false);
}

#[test]
fn on_two_gpus() {
    play(&[LIMIT, ("CUHEAP_SIM_GPUS", "2")], 2, 2, false);
}

#[test]
fn while_driver_calls_fail() {
    play(&[LIMIT, ("CUHEAP_SIM_GPUS", "2")], 2, 1, true);
}

#[test]
fn on_gpus_with_no_pools_and_on_peers() {
    play(&[LIMIT, ("CUHEAP_SIM_POOLS", "0")], 1, 2, false);
    play(
        &[LIMIT, ("CUHEAP_SIM_GPUS", "2"), ("CUHEAP_SIM_PEERS", "1")],
        2,
        1,
        false,
    );
}
