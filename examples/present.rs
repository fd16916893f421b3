//! A kernel requires its data to be present, and nothing has mapped it. Only managed memory passes:
//! try `CUHEAP_POLICY=managed`, and then `CUHEAP_STRICT=1` as well.

use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{ErrorKind, Queue, Result};
use cuheap_support::kernels;

// SAFETY: every copy here goes through a `Queue`, and there are no stream callbacks.
#[cfg(not(test))]
#[global_allocator]
static HEAP: cuheap::Heap = unsafe { cuheap::Heap::driver_visible() };

cuheap_support::init!();

fn add_one(queue: &Queue, data: &mut [f32]) -> Result<()> {
    let add = kernels::load(queue.context(), "add_f32");
    let (n, grid) = (data.len(), LaunchConfig::for_num_elems(data.len() as u32));
    let mut launch = queue.launch(&add);
    launch.arg(n).arg(1.0f32).read_write(data).present();
    // SAFETY: these are the kernel's parameters, and it stays within `n` elements.
    unsafe { launch.run(grid) }
}

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    let (mut on_heap, mut on_stack) = (vec![1.0; 1_000_000], [1.0; 1000]);
    for (place, ones) in [("heap", &mut on_heap[..]), ("stack", &mut on_stack[..])] {
        match add_one(&queue, ones) {
            Ok(()) => println!(
                "{place}: average {}",
                ones.iter().sum::<f32>() / ones.len() as f32
            ),
            Err(error) if error.kind() == ErrorKind::NotPresent => println!("{place}: {error}"),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
