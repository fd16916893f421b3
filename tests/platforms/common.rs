use cudarc::driver::{CudaContext, LaunchConfig, sys};
use cuheap::Queue;
use cuheap_support::{isolated, kernels, sim};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub const ONE_BLOCK: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};

/// Runs `body` in a process of its own on a simulated platform, which must see no misuse.
#[track_caller]
pub fn on(platform: &[(&str, &str)], body: impl FnOnce()) {
    isolated(&[&[("CUHEAP_SIM", "1")], platform].concat(), || {
        body();
        assert_eq!((sim::violations(), sim::calls_in_callbacks()), (0, 0));
    });
}

/// A queue on this GPU, with the test kernels loaded.
pub fn open(ordinal: usize) -> Queue {
    let queue = Queue::open(ordinal).unwrap();
    kernels::load(queue.context(), "spin");
    queue
}

pub fn default_pool(context: &CudaContext) -> sys::CUmemoryPool {
    let mut pool = std::ptr::null_mut();
    // SAFETY: `pool` is valid for writing.
    let outcome = unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()) };
    outcome.result().map(|()| pool).unwrap()
}

pub fn bytes_taken(context: &CudaContext) -> usize {
    let (free, total) = context.mem_get_info().unwrap();
    total - free
}
