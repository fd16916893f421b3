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
//!
//! To add a group, write `kernels/NAME.cu`, run `kernels/compile`, write `src/kernels/NAME.rs`
//! after the pattern of `basic.rs`, and list it in `groups!`. A host function takes its pointers as
//! `Ptr`s, since tests pass every sort of memory, and must not allocate, since the global allocator
//! is the thing under test.

/// Defines these functions, and `register`, which gives each to the kernel of its name.
macro_rules! kernels {
    ($(fn $name:ident $parameters:tt $body:block)*) => {
        $(fn $name $parameters $body)*

        pub(super) fn register() {
            // SAFETY: each function touches what its CUDA C twin does.
            $(unsafe { cuheap_test::host_memory_kernel(stringify!($name), $name) };)*
        }
    };
}

mod basic;
mod offload;
mod ordering;
mod solvers;

use std::sync::{Arc, Once};

use cudarc::driver::{CudaContext, CudaFunction};
use cuheap_test::__private::{function, load_with_stalls};
pub use cuheap_test::stall;

pub use basic::checksum;
pub use offload::vec_layout;

pub(crate) fn register_all() {
    macro_rules! groups {
        ($($name:ident),*) => {
            load_with_stalls(&[$(include_str!(concat!("../../kernels/", stringify!($name), ".ptx"))),*]);
            $($name::register();)*
        };
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        groups!(basic, offload, ordering, solvers);
    });
}

/// The kernel with this name. The first call or stall for a context loads all kernels, since loading
/// one later could wait for running work, and keeps the context alive for good.
#[track_caller]
pub fn load(context: &Arc<CudaContext>, name: &str) -> CudaFunction {
    // For a program that has `cuheap_test::init!` in place of this crate's.
    register_all();
    function(context, name)
}
