//! `y = a * x + y` on ordinary vectors. Set `CUHEAP_POLICY` to `nomanaged`, `pinned` or `managed`,
//! and the same binary moves them by another path.

use cuheap::cudarc::driver::{CudaFunction, LaunchConfig};
use cuheap::{Queue, Result, profile};
use cuheap_support::{kernels, platform};

// SAFETY: every copy here goes through a `Queue`, and there are no stream callbacks.
#[cfg(not(test))]
#[global_allocator]
static HEAP: cuheap::Heap = unsafe { cuheap::Heap::driver_visible() };

// Only for this repository: it loads the simulator on a machine with no GPU.
cuheap_support::init!();

const N: usize = 10_000_000;

/// The launch brings `x` and `y` to the GPU, and `y` back.
fn saxpy(queue: &Queue, kernel: &CudaFunction, a: f32, x: &[f32], y: &mut [f32]) -> Result<()> {
    let n = x.len().min(y.len());
    let mut launch = queue.launch(kernel);
    launch.arg(n).arg(a).read(x).read_write(y);
    // SAFETY: the kernel takes (u64, f32, *const f32, *mut f32), and stays within `n` elements.
    unsafe { launch.run(LaunchConfig::for_num_elems(n as u32)) }
}

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    let kernel = kernels::load(queue.context(), "saxpy"); // from crates/support/kernels/basic.cu
    let policy = cuheap::settings().policy();
    println!("running on {}, policy {policy}", platform());
    profile::start();

    let x = vec![2.0; N];
    let mut y = vec![1.0; N];
    saxpy(&queue, &kernel, 2.0, &x, &mut y)?;

    let sum: f64 = y.into_iter().map(f64::from).sum();
    println!("average {}", sum / N as f64);
    println!("\n{}", profile::report());
    Ok(())
}
