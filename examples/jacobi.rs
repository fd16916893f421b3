//! A Jacobi solver on a grid whose top and bottom are joined. Between steps the host fills each halo
//! row from the opposite edge, as the ranks of an MPI program would. The program has no copy or update
//! in it, and only those rows move.

use std::mem;
use std::ops::{IndexMut, Range};

use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{Queue, Result, Unified};
use cuheap_support::kernels;

// `Unified` needs no particular allocator, and gives the same numbers under every `CUHEAP_POLICY`.
#[cfg(not(test))]
#[global_allocator]
static HEAP: cuheap::Heap = cuheap::Heap::new();

cuheap_support::init!();

/// The side of the grid. The first and last rows are halos, and the first and last columns are fixed.
const N: usize = 256;
const STEPS: usize = 50;

/// The same code serves a `Unified` buffer and a `Vec`.
fn exchange_halos(grid: &mut impl IndexMut<Range<usize>, Output = [f64]>) {
    let row = |row| row * N..(row + 1) * N;
    for (halo, edge) in [(0, N - 2), (N - 1, 1)] {
        let message = grid[row(edge)].to_vec();
        grid[row(halo)].copy_from_slice(&message);
    }
}

fn solve_on_cpu(start: &[f64]) -> Vec<f64> {
    let (mut old, mut new) = (start.to_vec(), start.to_vec());
    for _ in 0..STEPS {
        exchange_halos(&mut old);
        for i in (1..N - 1).flat_map(|row| row * N + 1..(row + 1) * N - 1) {
            new[i] = (old[i - N] + old[i + N] + old[i - 1] + old[i + 1]) * 0.25;
        }
        mem::swap(&mut old, &mut new);
    }
    old
}

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    let jacobi = kernels::load(queue.context(), "jacobi_f64");
    let threads = LaunchConfig::for_num_elems((N * N) as u32);
    let start: Vec<_> = (0..N * N).map(|i| (i * i % 101) as f64).collect();

    let (mut old, mut new) = (Unified::from_slice(&start), Unified::from_slice(&start));
    let mut after_first_step = None;
    for _ in 0..STEPS {
        exchange_halos(&mut old);
        let mut launch = queue.launch(&jacobi);
        launch.arg(N).arg(N).read(&old).read_write(&mut new);
        // SAFETY: these are the kernel's parameters, and both grids have N by N cells.
        unsafe { launch.run(threads) }?;
        mem::swap(&mut old, &mut new);
        after_first_step.get_or_insert_with(|| cuheap::stats().unified());
    }
    let (first, last) = (after_first_step.unwrap(), cuheap::stats().unified());

    assert!(*old == solve_on_cpu(&start), "the CPU's result differs");
    println!("matches the CPU; the centre is {}", old[N / 2 * N + N / 2]);
    let rows = |bytes: u64| bytes as f64 / ((STEPS - 1) * N * size_of::<f64>()) as f64;
    println!(
        "of {N} rows, each step after the first moved {} down and {} up",
        rows(last.downloaded.bytes - first.downloaded.bytes),
        rows(last.uploaded.bytes - first.uploaded.bytes)
    );
    Ok(())
}
