//! A function copies its arguments at every call, until its caller puts them on the GPU once.

use cuheap::clause::{copy_in, copy_out, delete};
use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{Queue, Result, profile};
use cuheap_support::kernels;

// SAFETY: every copy here goes through a `Queue`, and there are no stream callbacks.
#[cfg(not(test))]
#[global_allocator]
static HEAP: cuheap::Heap = unsafe { cuheap::Heap::driver_visible() };

cuheap_support::init!();

fn add(queue: &Queue, x: &[f32], y: &mut [f32]) -> Result<()> {
    let saxpy = kernels::load(queue.context(), "saxpy");
    let n = x.len().min(y.len());
    let grid = LaunchConfig::for_num_elems(n as u32);
    let mut launch = queue.launch(&saxpy);
    launch.arg(n).arg(1.0f32).read(x).read_write(y);
    // SAFETY: these are the kernel's parameters, and it stays within `n` elements.
    unsafe { launch.run(grid) }
}

fn show(title: &str, y: &[f32]) {
    let report = profile::take();
    println!(
        "{title}: y[5..10] = {:?}, {} transfers",
        &y[5..10],
        report.transfers()
    );
    println!("{report}\n");
}

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    let x: Vec<f32> = (0..512).map(|i| i as f32).collect();
    profile::start();

    let mut y = x.clone();
    queue.enter((copy_in(&x), copy_in(&y)))?;
    (0..100).try_for_each(|_| add(&queue, &x, &mut y))?;
    queue.exit((delete(&x), copy_out(&mut y)))?;
    show("entered once", &y);

    let mut y = x.clone();
    (0..100).try_for_each(|_| add(&queue, &x, &mut y))?;
    show("not entered", &y);
    Ok(())
}
