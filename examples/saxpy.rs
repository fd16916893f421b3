//! `y = a * x + y` on ordinary vectors. Set `CUHEAP_POLICY` to `nomanaged`, `pinned` or `managed`,
//! and the same binary moves them by another path.

use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{Queue, Result, profile};

// SAFETY: every copy here goes through a `Queue`, and there are no stream callbacks.
#[cfg(not(test))]
#[global_allocator]
static HEAP: cuheap::Heap = unsafe { cuheap::Heap::driver_visible() };

cuheap_support::init!();

const N: usize = 10_000_000;

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    let saxpy = cuheap_support::kernels::load(queue.context(), "saxpy");
    println!(
        "running on {}, policy {}",
        cuheap_support::platform(),
        cuheap::settings().policy()
    );
    profile::start();

    let x = vec![2.0f32; N];
    let mut y = vec![1.0f32; N];
    let grid = LaunchConfig::for_num_elems(N as u32);
    // SAFETY: these are the kernel's parameters, and it stays within N elements.
    unsafe {
        queue
            .launch(&saxpy)
            .arg(N)
            .arg(2.0f32)
            .read(&x)
            .read_write(&mut y)
            .run(grid)
    }?;

    println!(
        "average {}",
        y.iter().map(|&y| f64::from(y)).sum::<f64>() / N as f64
    );
    for entry in profile::report()
        .entries
        .iter()
        .filter(|entry| entry.bytes > 0)
    {
        let path = if entry.path.is_empty() {
            "no copy (the memory is managed)"
        } else {
            &entry.path
        };
        let megabytes = entry.bytes / entry.count / 1_000_000;
        println!(
            "{:?} of {megabytes} MB, x{}: {path}",
            entry.activity, entry.count
        );
    }
    Ok(())
}
