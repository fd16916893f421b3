//! Ordinary programs in which an allocator can hold far more than is in use. Each is the same
//! under every allocator, and returns a figure in bytes.

use std::collections::VecDeque;
use std::hint::black_box;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, Once, mpsc};
use std::time::Duration;
use std::{iter, thread};

use allocator_api2::alloc::{Allocator, Global};
use anyhow::{Context, Result, ensure};
use cuheap::PinnedAlloc;
use fastrand::Rng;

use super::{Gauge, Mode};
use crate::groups::allocator::workloads::spread;
use crate::harness::{GIB, KIB, MIB, memory};

const THREADS: usize = 200;
const KEPT: usize = 100_000;

pub fn sparse_writes(gauge: &Gauge) -> Result<usize> {
    let (mut zeros, mut rng) = (vec![0u8; GIB], Rng::with_seed(0));
    (0..1000).for_each(|_| zeros[rng.usize(..GIB)] = 1);
    gauge.holding(zeros)
}

pub fn roomy_buffers(gauge: &Gauge) -> Result<usize> {
    gauge.holding(roomy(1000, MIB))
}

pub fn roomy_after_full(gauge: &Gauge) -> Result<usize> {
    let full = || black_box(vec![1u8; 16 * MIB]);
    (0..4).for_each(|_| drop(full()));
    gauge.holding(([(); 4].map(|()| full()), roomy(1000, 4 * MIB)))
}

pub fn grown_vectors(gauge: &Gauge) -> Result<usize> {
    let rng = &mut Rng::with_seed(0);
    let vector = |_| grown(spread(rng, MIB, 8 * MIB), Global);
    gauge.holding(Vec::from_iter((0..200).map(vector)))
}

pub fn holding_threads(gauge: &Gauge) -> Result<usize> {
    let hold = |rng: &mut Rng| Vec::from_iter(blocks(rng, 4 * KIB, 8 * MIB / THREADS));
    beside_sleepers(hold, || gauge.holding(()))
}

pub fn trimmed_sleepers(gauge: &Gauge) -> Result<usize> {
    beside_sleepers(burst, || {
        (gauge.worker.trim)();
        gauge.holding(())
    })
}

pub fn idle_sleepers(gauge: &Gauge) -> Result<usize> {
    beside_sleepers(burst, || {
        thread::sleep(Duration::from_secs(3));
        gauge.holding(())
    })
}

pub fn one_thread_frees(gauge: &Gauge) -> Result<usize> {
    const LIVE: usize = 57 * MIB;
    let (sender, receiver) = mpsc::sync_channel::<Vec<u8>>(64);
    // Made here with room to spare, so that the consumer allocates nothing.
    let mut window = VecDeque::with_capacity(LIVE / (4 * KIB));
    let consume = move || {
        let mut live = 0;
        for block in receiver {
            live += block.len();
            window.push_back(block);
            while live > LIVE {
                live -= window.pop_front().expect("something is live").len();
            }
        }
    };
    gauge.peak(|| {
        thread::scope(|scope| {
            scope.spawn(consume);
            for (seed, sender) in iter::repeat_n(sender, 16).enumerate() {
                scope.spawn(move || {
                    blocks(&mut Rng::with_seed(seed as u64), 64 * KIB, 64 * MIB)
                        .for_each(|block| sender.send(block).expect("the consumer ends last"));
                });
            }
        });
        Ok(())
    })
}

pub fn growing_vector(gauge: &Gauge) -> Result<usize> {
    gauge.peak(|| {
        match gauge.mode {
            Mode::PinnedAlloc => drop(grown(1100 * MIB, PinnedAlloc)),
            _ => drop(grown(1100 * MIB, Global)),
        }
        Ok(())
    })
}

pub fn shrunk_vectors(gauge: &Gauge) -> Result<usize> {
    shrink_from([64 * MIB; 30], gauge)
}

pub fn shrunk_from_many_sizes(gauge: &Gauge) -> Result<usize> {
    let rng = &mut Rng::with_seed(0);
    shrink_from([(); 30].map(|()| spread(rng, MIB, 256 * MIB)), gauge)
}

fn shrink_from(capacities: [usize; 30], gauge: &Gauge) -> Result<usize> {
    match gauge.mode {
        Mode::PinnedAlloc => {
            gauge.holding(capacities.map(|it| shrunk(&[1; KEPT], it, PinnedAlloc)))
        }
        _ => gauge.holding(capacities.map(|it| shrunk(&[1; KEPT], it, Global))),
    }
}

pub fn forks(gauge: &Gauge) -> Result<usize> {
    let mut kept = Vec::new();
    for _ in 0..185 {
        kept.push(black_box(vec![1u8; KEPT]));
        fork()?;
    }
    gauge.holding(kept)
}

pub fn untouched_zeros(gauge: &Gauge) -> Result<usize> {
    gauge.holding(vec![0u8; GIB])
}

pub fn core_dump(_: &Gauge) -> Result<usize> {
    let _live = black_box(Vec::from_iter(blocks(
        &mut Rng::with_seed(0),
        MIB,
        64 * MIB,
    )));
    memory::dumped()
}

pub fn lock_all(_: &Gauge) -> Result<usize> {
    let _live = black_box(vec![1u8; KIB]);
    memory::locked()
}

/// Written blocks from 16 bytes up to `most`, which come to `total` bytes.
fn blocks(rng: &mut Rng, most: usize, mut total: usize) -> impl Iterator<Item = Vec<u8>> {
    iter::from_fn(move || {
        let size = spread(rng, 16, most).min(total);
        total -= size;
        (size > 0).then(|| black_box(vec![1; size]))
    })
}

/// Buffers of this `capacity`, with 200 bytes in each.
fn roomy(count: usize, capacity: usize) -> Vec<Vec<u8>> {
    let buffer = |_| {
        let mut buffer = Vec::with_capacity(capacity);
        buffer.resize(200, 1u8);
        buffer
    };
    (0..count).map(buffer).collect()
}

/// A vector that has been extended to `len`, a page at a time.
fn grown<A: Allocator>(len: usize, allocator: A) -> allocator_api2::vec::Vec<u8, A> {
    let mut vector = allocator_api2::vec::Vec::new_in(allocator);
    while vector.len() < len {
        black_box(&mut vector).extend_from_slice(&[1; 4 * KIB]);
    }
    vector
}

/// Fills 4 MiB of blocks of many sizes, and frees them all.
pub fn burst(rng: &mut Rng) {
    drop(Vec::from_iter(blocks(rng, 64 * KIB, 4 * MIB)));
}

/// Runs `look` while many threads sleep, each holding what `work` gave it.
fn beside_sleepers<T>(
    work: impl Fn(&mut Rng) -> T + Sync,
    look: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let (work, barrier) = (&work, &Barrier::new(THREADS + 1));
    thread::scope(|scope| {
        for seed in 0..THREADS as u64 {
            scope.spawn(move || {
                let _held = black_box(work(&mut Rng::with_seed(seed)));
                barrier.wait();
                barrier.wait();
            });
        }
        barrier.wait();
        let figure = look();
        barrier.wait();
        figure
    })
}

/// A copy of `bytes`, in a vector that had `capacity` and was then shrunk to fit.
pub fn shrunk<A: Allocator>(
    bytes: &[u8],
    capacity: usize,
    allocator: A,
) -> allocator_api2::vec::Vec<u8, A> {
    let mut vector = allocator_api2::vec::Vec::with_capacity_in(capacity, allocator);
    vector.extend_from_slice(bytes);
    black_box(&mut vector).shrink_to_fit();
    vector
}

/// Runs a `Command` with another `PATH`. It fails if `std` found a way to do that without a fork.
pub fn fork() -> Result<()> {
    static FORKS: AtomicUsize = AtomicUsize::new(0);
    static COUNTING: Once = Once::new();
    extern "C" fn count() {
        FORKS.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler is never unloaded, and only adds to an atomic, so it cannot block a fork.
    COUNTING.call_once(|| _ = unsafe { libc::pthread_atfork(None, Some(count), None) });

    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/bin:/bin");
    let before = FORKS.load(Relaxed);
    let status = Command::new("true").env("PATH", path).status();
    ensure!(
        status.context("cannot run `true`")?.success(),
        "the child failed"
    );
    ensure!(FORKS.load(Relaxed) > before, "the command did not fork");
    Ok(())
}
