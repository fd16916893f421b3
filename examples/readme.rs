//! The README's example, word for word.

use cuheap::cudarc::driver::{CudaFunction, LaunchConfig};
use cuheap::{Heap, Queue, Unified};

#[global_allocator]
static HEAP: Heap = Heap::new();

/// `queue` is `Queue::open(0)?`, or beside cudarc or candle, `Queue::from(their_stream)`.
fn run(queue: &Queue, saxpy: &CudaFunction) -> cuheap::Result<f32> {
    let on_gpu = queue.upload(&vec![2.0f32; 1 << 22])?; // a cudarc CudaSlice, like clone_htod
    let back: Vec<f32> = queue.download(&on_gpu)?; // like clone_dtoh

    let (n, grid) = (back.len(), LaunchConfig::for_num_elems(back.len() as u32));
    let (x, mut y) = (Unified::from(back), Unified::<[f32]>::zeroed(n));
    for _ in 0..100 {
        // x goes up once, and y never does.
        let mut launch = queue.launch(saxpy);
        launch.arg(n).arg(1.0f32).read(&x).read_write(&mut y);
        // SAFETY: these are the kernel's parameters, and it stays within n elements.
        unsafe { launch.run(grid) }?;
    }
    Ok(y[0]) // one element comes down
}

// Only for this repository: it loads the simulator on a machine with no GPU.
cuheap_support::init!();

fn main() -> cuheap::Result<()> {
    let queue = Queue::open(0)?;
    let saxpy = cuheap_support::kernels::load(queue.context(), "saxpy");
    println!("running on {}", cuheap_support::platform());
    println!("y[0] is {}", run(&queue, &saxpy)?);
    Ok(())
}

#[test]
fn it_is_the_readmes_example_and_adds_up() {
    let (_, code) = include_str!("../README.md")
        .split_once("```rust,no_run\n")
        .unwrap();
    assert!(include_str!("readme.rs").contains(code.split_once("```").unwrap().0));
    let queue = Queue::open(0).unwrap();
    let saxpy = cuheap_support::kernels::load(queue.context(), "saxpy");
    assert_eq!(run(&queue, &saxpy), Ok(200.0));
}
