//! Patches of different sizes, in one launch. The kernel gets the mesh as these C types:
//!
//! ```c
//! template <typename T> struct Slice { T* data; size_t len; };
//! struct Patch { unsigned steps; float power; Slice<float> cells; };
//! struct Mesh { float dt; Slice<Patch> patches; };
//! ```

use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{Offload, Queue, Result, Unified, profile};
use cuheap_support::{kernels, platform};

// Only for this repository: it loads the simulator on a machine with no GPU.
cuheap_support::init!();

const PATCHES: usize = 200;
const STEPS: u32 = 10;

#[derive(Offload)]
struct Patch {
    steps: u32,
    power: f32,
    /// These stay on the GPU between launches. A `Vec<f32>` would suit the same kernel, and would
    /// travel there and back each time.
    cells: Unified<[f32]>,
    #[offload(skip)]
    name: String,
}

#[derive(Offload)]
struct Mesh {
    dt: f32,
    patches: Vec<Patch>,
}

pub(crate) fn main() -> Result<()> {
    let queue = Queue::open(0)?;
    let heat = kernels::load(queue.context(), "heat_patches"); // from crates/support/kernels/offload.cu
    println!("running on {}", platform());

    let patch = |index: usize| {
        let side = 8 << (index % 5);
        Patch {
            steps: 0,
            power: index as f32,
            cells: Unified::from(vec![20.0; side * side]),
            name: format!("patch {index} ({side} x {side})"),
        }
    };
    let patches = (0..PATCHES).map(patch).collect();
    let mut mesh = Mesh { dt: 0.25, patches };

    profile::start();
    let block_for_each_patch = LaunchConfig {
        grid_dim: (PATCHES as u32, 1, 1),
        block_dim: (256, 1, 1),
        shared_mem_bytes: 0,
    };
    for _ in 0..STEPS {
        let mut launch = queue.launch(&heat);
        launch.read_write_deep(&mut mesh);
        // SAFETY: the kernel takes a `Mesh*`, and stays within the lengths that it finds there.
        unsafe { launch.run(block_for_each_patch) }?;
    }

    // The numbers are multiples of a quarter, so the sums are exact.
    for patch in &mesh.patches {
        let expected = 20.0 + patch.power * mesh.dt * STEPS as f32;
        let is_right = patch.steps == STEPS && patch.cells.iter().all(|&cell| cell == expected);
        assert!(is_right, "{} is wrong", patch.name);
    }
    let last = &mesh.patches[PATCHES - 1];
    println!("all {PATCHES} patches are right after {STEPS} steps");
    println!("{} is at {} degrees", last.name, last.cells[0]);
    println!("\n{}", profile::report());
    Ok(())
}
