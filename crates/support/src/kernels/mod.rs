//! Kernels for tests and examples. Each exists as CUDA C for the GPU and as a host function for the
//! simulator, and is right under any launch shape.
//!
//! | Name | Parameters | Effect |
//! |---|---|---|
//! | `saxpy` | `n: u64, a: f32, x: *const f32, y: *mut f32` | `y = a.mul_add(x, y)` |
//! | `spin` | `nanoseconds: u64` | waits |
//! | `fill_u32` | `n: u64, value: u32, out: *mut u32` | `out = value` |
//! | `add_u32` | `n: u64, value: u32, data: *mut u32` | `data += value`, wrapping |
//! | `slow_add_u32` | `nanoseconds: u64, n: u64, value: u32, data: *mut u32` | waits, then adds |
//! | `checksum_u8` | `n: u64, data: *const u8, out: *mut u64` | `*out =` [`checksum`] of `data` |
//! | `sum_powers_i32` | `n: u64, power: u32, data: *const i32, out: *mut i64` | `*out =` the sum of `data` to that power |
//! | `add_f32` | `n: u64, value: f32, data: *mut f32` | `data += value` |
//! | `multiply_add_f32` | `n: u64, b: *const f32, c: *const f32, a: *mut f32` | `a = c.mul_add(b, a)` |
//! | `jacobi_f64` | `rows: u64, columns: u64, old: *const f64, new: *mut f64` | each inner cell of `new` is the mean of its four neighbours in `old` |
//! | `sum_rows_f32` | `n: u64, layout: [u64; 3], rows: *const Vec<f32>, sums: *mut f32` | `sums[i] =` the sum of `rows[i]`; `layout` is [`vec_layout`] |
//! | `sum_nested_f32` | `rows: *const Slice<Slice<f32>>, sums: *mut f32` | `sums[i] =` the sum of row `i` |
//! | `add_to_rows_u32` | `n: u64, value: u32, rows: *const Slice<u32>` | adds `value` to `n` rows |
//! | `heat_patches` | `mesh: *mut Mesh` | `cells += power * dt` and `steps += 1` in each patch |
//! | `add_three_levels_u32` | `value: u32, planes: *mut Slice<Slice<Slice<u32>>>` | adds `value`, and ruins the inner pointers and lengths |
//! | `increment_padded` | `all: *mut Slice<Padded>` | adds 1 to every number of a padded struct |
//! | `accumulate_u32` | `n: u64, x: *const u32, y: *mut u32` | `y += x`, wrapping |
//! | `count_and_add_u32` | `n: u64, first: u32, value: u32, data: *mut u32, count: *mut u64` | `*count +=` how many `data[i]` are `first + i`; then `data += value` unless that is 0. `data` is whole, aligned groups of four |
//! | `poisson_f64` | `side: u64, x: *const f64, y: *mut f64` | each cell of the square `y` is 4 times that of `x`, less its neighbours |
//! | `axpby_f64` | `n: u64, a: f64, x: *const f64, b: f64, y: *mut f64` | `y = a.mul_add(x, b * y)` |
//! | `dot_f64` | `n: u64, x: *const f64, y: *const f64, out: *mut f64` | `*out =` the dot product, added up in a fixed order |
//! | `wait_for_flag` | `nanoseconds: u64, flag: *mut u32` | waits until the flag is set, and sets it when the time is up; see [`Gate`](crate::Gate) |
//!
//! To add a group, write `kernels/NAME.cu`, run `kernels/compile`, write `src/kernels/NAME.rs`
//! after the pattern of `basic.rs`, and list it in `GROUPS`.

#[macro_use]
mod host;

mod basic;
mod offload;
mod ordering;
mod solvers;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::abi::Controls;
pub use basic::checksum;
use host::Group;
pub use offload::vec_layout;

const GROUPS: &[Group] = &[
    basic::GROUP,
    offload::GROUP,
    ordering::GROUP,
    solvers::GROUP,
];

pub(crate) const ONE_THREAD: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (1, 1, 1),
    shared_mem_bytes: 0,
};

pub(crate) fn register_all(controls: &Controls) {
    for (name, kernel) in GROUPS.iter().flat_map(|group| group.kernels) {
        // SAFETY: `kernels!` ends each name with a zero.
        unsafe { (controls.register_kernel)(name.as_ptr().cast(), *kernel) };
    }
}

type Functions = HashMap<&'static str, CudaFunction>;

fn load_all(context: &Arc<CudaContext>) -> Functions {
    let mut functions = Functions::new();
    for group in GROUPS {
        let module = context
            .load_module(Ptx::from_src(group.ptx))
            .expect("the PTX loads");
        for (name, _) in group.kernels {
            let name = name.trim_end_matches('\0');
            functions.insert(
                name,
                module.load_function(name).expect("the PTX is up to date"),
            );
        }
    }
    functions
}

/// The kernel with this name. The first call for a context loads all kernels, since loading one
/// later could wait for running work, and keeps the context alive for good.
pub fn load(context: &Arc<CudaContext>, name: &str) -> CudaFunction {
    static LOADED: LazyLock<Mutex<HashMap<usize, Functions>>> = LazyLock::new(Mutex::default);
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    let functions = loaded
        .entry(context.cu_ctx().addr())
        .or_insert_with(|| load_all(context));
    functions
        .get(name)
        .unwrap_or_else(|| panic!("there is no kernel named {name}"))
        .clone()
}

/// Keeps a stream busy for this long, and returns at once.
pub fn stall(stream: &CudaStream, time: Duration) {
    let spin = load(stream.context(), "spin");
    let nanoseconds = time.as_nanos() as u64;
    // SAFETY: `spin` takes one `u64` and touches no memory.
    unsafe {
        stream
            .launch_builder(&spin)
            .arg(&nanoseconds)
            .launch(ONE_THREAD)
    }
    .expect("spin launches");
}
