//! A Jacobi solver on a periodic grid. The grid stays on the GPU, and only its halos move between
//! steps, as they would between the ranks of an MPI program.

use std::mem;

use cuheap::clause::{copy_in, copy_out, delete};
use cuheap::cudarc::driver::{CudaFunction, LaunchConfig};
use cuheap::{Queue, Rect, Result, profile};
use cuheap_support::kernels;

// SAFETY: every copy here goes through a `Queue`, and there are no stream callbacks.
#[cfg(not(test))]
#[global_allocator]
static HEAP: cuheap::Heap = unsafe { cuheap::Heap::driver_visible() };

cuheap_support::init!();

/// The side of the grid, with one cell of halo at each end.
const N: usize = 258;
const STEPS: usize = 50;

#[derive(Clone)]
struct Solver {
    old: Vec<f64>,
    new: Vec<f64>,
}

/// The two rows and two columns that lie `depth` cells in from the edges.
fn frame(depth: usize) -> impl Iterator<Item = Rect> {
    let lines = [depth..depth + 1, N - 1 - depth..N - depth].into_iter();
    lines.flat_map(|line| {
        [
            Rect::new(line.clone(), 1..N - 1, N),
            Rect::new(1..N - 1, line, N),
        ]
    })
}

impl Solver {
    fn exchange_halos(&mut self) {
        for i in 1..N - 1 {
            for (halo, edge) in [(0, N - 2), (N - 1, 1)] {
                self.old[halo * N + i] = self.old[edge * N + i];
                self.old[i * N + halo] = self.old[i * N + edge];
            }
        }
    }

    fn step_on_gpu(&mut self, queue: &Queue, kernel: &CudaFunction) -> Result<()> {
        frame(1).try_for_each(|edge| queue.update_host_2d(&mut self.old, edge))?;
        self.exchange_halos();
        frame(0).try_for_each(|halo| queue.update_device_2d(&self.old, halo))?;
        let grid = LaunchConfig::for_num_elems((N * N) as u32);
        let mut launch = queue.launch(kernel);
        launch
            .arg(N)
            .arg(N)
            .read(&self.old)
            .read_write(&mut self.new);
        // SAFETY: these are the kernel's parameters, and both grids have N by N cells.
        unsafe { launch.run(grid) }?;
        mem::swap(&mut self.old, &mut self.new);
        Ok(())
    }

    fn step_on_cpu(&mut self) {
        self.exchange_halos();
        for i in (1..N - 1).flat_map(|row| row * N + 1..(row + 1) * N - 1) {
            self.new[i] =
                (self.old[i - N] + self.old[i + N] + self.old[i - 1] + self.old[i + 1]) * 0.25;
        }
        mem::swap(&mut self.old, &mut self.new);
    }
}

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    let kernel = kernels::load(queue.context(), "jacobi_f64");
    let old = (0..N * N).map(|i| (i * i % 101) as f64).collect();
    let mut solver = Solver {
        old,
        new: vec![0.0; N * N],
    };
    let mut reference = solver.clone();

    queue.enter((copy_in(&solver.old), copy_in(&solver.new)))?;
    profile::start();
    for _ in 0..STEPS {
        solver.step_on_gpu(&queue, &kernel)?;
        reference.step_on_cpu();
    }
    let moved = profile::report().bytes_transferred() as usize / size_of::<f64>();
    queue.exit((copy_out(&mut solver.old), delete(&solver.new)))?;

    println!("matches the CPU: {}", solver.old == reference.old);
    println!("cells moved in each step: {} of {}", moved / STEPS, N * N);
    Ok(())
}
