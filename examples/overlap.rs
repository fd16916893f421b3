//! `a += c * b`, a column at a time, with uploads, kernels and downloads on three queues. Nothing
//! here says what waits for what: the data does.

use cuheap::clause::{Clause, copy_in, copy_out, create};
use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{ErrorKind, Queue, Result};

cuheap_support::init!();

const COLUMNS: usize = 3;

/// The matrices are column-major.
fn accumulate(queues: &[Queue; 3], a: Clause<&mut [f32]>, b: &[f32], c: &[f32]) -> Result<()> {
    let [uploads, kernels, downloads] = queues;
    let kernel = cuheap_support::kernels::load(kernels.context(), "multiply_add_f32");
    let rows = b.len() / COLUMNS;
    let grid = LaunchConfig::for_num_elems(rows as u32);

    uploads.region((a, create(b), create(c)), |(a, b, c)| {
        let columns = a
            .chunks_exact_mut(rows)
            .zip(b.chunks_exact(rows).zip(c.chunks_exact(rows)));
        uploads.scope(|up| {
            downloads.scope(|down| {
                for (a, (b, c)) in columns {
                    up.update_device(b)?;
                    up.update_device(c)?;
                    let mut launch = kernels.launch(&kernel);
                    launch.arg(rows).read(b).read(c).read_write(a);
                    // SAFETY: these are the kernel's parameters, and each column has `rows` elements.
                    unsafe { launch.run(grid) }?;
                    down.update_host(a)?;
                }
                Ok(())
            })
        })
    })
}

/// Whether the GPU's result is the CPU's, with the accumulator mapped by the clause that `map` makes.
pub(crate) fn matches_cpu(
    queues: &[Queue; 3],
    rows: usize,
    map: fn(&mut [f32]) -> Clause<&mut [f32]>,
) -> Result<bool> {
    let matrix = |period| {
        (0..rows * COLUMNS)
            .map(|i| (i % period) as f32)
            .collect::<Vec<_>>()
    };
    let (mut a, b, c) = (matrix(7), matrix(11), matrix(13));
    let expected: Vec<_> = (0..a.len()).map(|i| a[i] + c[i] * b[i]).collect();
    accumulate(queues, map(&mut a), &b, &c)?;
    Ok(a == expected)
}

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    let queues = [queue.sibling()?, queue.sibling()?, queue];
    println!(
        "matches the CPU: {}",
        matches_cpu(&queues, 1 << 20, |a| copy_in(a))?
    );

    // A common slip: the accumulator's first values never reach the GPU.
    match matches_cpu(&queues, 1 << 20, copy_out) {
        Err(error) if error.kind() == ErrorKind::NeverWritten => println!("with copy_out: {error}"),
        on_managed_memory => println!("with copy_out, matches the CPU: {}", on_managed_memory?),
    }
    Ok(())
}
