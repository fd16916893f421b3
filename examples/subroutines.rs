//! Data is mapped once, and functions that are given only a slice find its copy on the GPU.

use cuheap::clause::copy_in;
use cuheap::cudarc::driver::LaunchConfig;
use cuheap::profile::{self, Activity};
use cuheap::{Device, Input, Queue, Result};
use cuheap_support::kernels;

cuheap_support::init!();

fn sum(queue: &Queue, terms: &[i32]) -> Result<i64> {
    sum_of_powers(queue, terms, terms.len(), 1)
}

fn sum_of_squares(queue: &Queue, terms: &[i32]) -> Result<i64> {
    sum_of_powers(queue, terms, terms.len(), 2)
}

fn sum_of_powers(
    queue: &Queue,
    terms: &(impl Input + ?Sized),
    len: usize,
    power: u32,
) -> Result<i64> {
    let kernel = kernels::load(queue.context(), "sum_powers_i32");
    let (mut total, grid) = ([0i64], LaunchConfig::for_num_elems(len as u32));
    let mut launch = queue.launch(&kernel);
    launch.arg(len).arg(power);
    launch.read(terms).present().write(&mut total);
    // SAFETY: these are the kernel's parameters, and every caller passes `len` of `i32`.
    unsafe { launch.run(grid) }?;
    Ok(total[0])
}

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    profile::start();

    let u: Vec<i32> = (1..=100).collect();
    queue.region(copy_in(&u), |u| {
        println!("sum {}", sum(&queue, u)?);
        println!("sum of squares {}", sum_of_squares(&queue, u)?);
        println!("elements 25 to 74, mapped: {}", sum(&queue, &u[24..74])?);
        Ok(())
    })?;
    println!("uploads: {}", profile::report().count(Activity::Upload));

    let boxed = Device::from_slice(&queue, &u)?;
    let part = boxed.view(24..74);
    println!(
        "elements 25 to 74, in a Device box: {}",
        sum_of_powers(&queue, &part, part.len(), 1)?
    );
    Ok(())
}
