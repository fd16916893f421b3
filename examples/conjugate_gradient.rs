//! A conjugate-gradient solver for Poisson's equation on a square. Kernels do the vector work, and the
//! host chooses each step and tests for convergence. The program has no copy in it, and only the dot
//! products move while it iterates.

use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{Queue, Result, Unified};
use cuheap_support::kernels;

// `Unified` needs no particular allocator, and gives the same numbers under every `CUHEAP_POLICY`.
#[cfg(not(test))]
#[global_allocator]
static HEAP: cuheap::Heap = cuheap::Heap::new();

cuheap_support::init!();

const SIDE: usize = 64;
const LEN: usize = SIDE * SIDE;
const TOLERANCE: f64 = 1e-10;

/// A value for each of the `LEN` cells.
type Field = Unified<[f64]>;

struct Kernels(Queue, LaunchConfig);

impl Kernels {
    /// `y = A x`, where A is the five-point stencil.
    fn apply(&self, x: &Field, y: &mut Field) -> Result<()> {
        let kernel = kernels::load(self.0.context(), "poisson_f64");
        let mut launch = self.0.launch(&kernel);
        // SAFETY: these are the kernel's parameters, and each field is `SIDE` square.
        unsafe { launch.arg(SIDE).read(x).write(y).run(self.1) }
    }

    /// `y = a x + b y`.
    fn combine(&self, a: f64, x: &Field, b: f64, y: &mut Field) -> Result<()> {
        let kernel = kernels::load(self.0.context(), "axpby_f64");
        let mut launch = self.0.launch(&kernel);
        launch.arg(LEN).arg(a).read(x).arg(b).read_write(y);
        // SAFETY: these are the kernel's parameters, and each field has `LEN` cells.
        unsafe { launch.run(self.1) }
    }

    fn dot(&self, x: &Field, y: &Field) -> Result<f64> {
        let kernel = kernels::load(self.0.context(), "dot_f64");
        let mut product = Unified::new(0.0);
        let mut launch = self.0.launch(&kernel);
        launch.arg(LEN).read(x).read(y).write(&mut product);
        // SAFETY: these are the kernel's parameters, and each field has `LEN` cells.
        unsafe { launch.run(self.1) }?;
        Ok(*product) // waits for the kernel, and brings these eight bytes
    }
}

struct Solver {
    solution: Field,
    residual: Field,
    direction: Field,
    /// A times `direction`.
    image: Field,
}

impl Solver {
    fn new(source: &[f64; LEN]) -> Self {
        Self {
            solution: Field::zeroed(LEN),
            residual: Field::from_slice(source),
            direction: Field::from_slice(source),
            image: Field::zeroed(LEN),
        }
    }

    /// Gives the number of iterations and the residual's norm.
    fn solve(&mut self, gpu: &Kernels) -> Result<(usize, f64)> {
        let (mut iterations, mut square) = (0, gpu.dot(&self.residual, &self.residual)?);
        while square.sqrt() > TOLERANCE && iterations < LEN {
            gpu.apply(&self.direction, &mut self.image)?;
            let step = square / gpu.dot(&self.direction, &self.image)?;
            gpu.combine(step, &self.direction, 1.0, &mut self.solution)?;
            gpu.combine(-step, &self.image, 1.0, &mut self.residual)?;
            let next = gpu.dot(&self.residual, &self.residual)?;
            gpu.combine(1.0, &self.residual, next / square, &mut self.direction)?;
            (iterations, square) = (iterations + 1, next);
        }
        Ok((iterations, square.sqrt()))
    }
}

/// Cell `i` of `A x`, on the CPU.
fn stencil(x: &[f64], i: usize) -> f64 {
    let (row, column) = (i / SIDE, i % SIDE);
    let around = [
        (row.wrapping_sub(1), column),
        (row + 1, column),
        (row, column.wrapping_sub(1)),
        (row, column + 1),
    ];
    let inside = around
        .iter()
        .filter(|(row, column)| *row < SIDE && *column < SIDE);
    4.0 * x[i]
        - inside
            .map(|(row, column)| x[row * SIDE + column])
            .sum::<f64>()
}

pub(crate) fn main() -> Result<()> {
    let gpu = Kernels(Queue::open(0)?, LaunchConfig::for_num_elems(LEN as u32));
    let answer: Vec<_> = (0..LEN).map(|i| (i * i % 101) as f64).collect();
    let mut solver = Solver::new(&std::array::from_fn(|i| stencil(&answer, i)));

    let (iterations, residual) = solver.solve(&gpu)?;
    let moved = cuheap::stats().unified();

    let errors = solver
        .solution
        .iter()
        .zip(&answer)
        .map(|(a, b)| (a - b).abs());
    assert!(
        errors.clone().all(|error| error < 1e-8),
        "the solution is wrong"
    );
    let error = errors.fold(0.0, f64::max);
    println!("{iterations} iterations, residual {residual:e}, largest error {error:e}");
    println!(
        "{} uploads, and {} downloads of {} bytes in all",
        moved.uploaded.calls, moved.downloaded.calls, moved.downloaded.bytes
    );
    Ok(())
}
