//! Rust closures that stand in for kernels.

mod argument;
mod pointer;
mod running;

use cuheap_sim::abi::{HostKernel, Launch, Text};

pub use argument::KernelFn;
pub use pointer::{Ptr, ReadOnly};

use crate::loader;

/// The most arguments that a closure can have.
const MOST_ARGUMENTS: usize = 20;

/// Has the simulator run `closure` for each launch of the kernel with this name. On a GPU this does
/// nothing, and the real kernel runs.
///
/// The closure does the work of the whole grid, on a thread of the simulator, when its stream gets to
/// it. Give each of its arguments a type, in the order of the kernel's parameters:
///
/// | In the kernel | In the closure |
/// |---|---|
/// | a number, or a struct by value | the same type, which must be [`bytemuck::AnyBitPattern`]; `u8` for a `bool` |
/// | `const T*` or `T*` to device memory | `&[T]` or `&mut [T]` |
/// | any pointer | [`Ptr<T>`]; for pinned or managed memory, under [`host_memory_kernel`] |
/// | nothing | cudarc's [`LaunchConfig`](cudarc::driver::LaunchConfig), in any place: the launch's shape |
///
/// A pointer carries no length, so a slice runs to the end of its allocation, which may be past the
/// end of the view that was passed. Cut it to the length that the kernel is given, as in `y[..n]`. A
/// slice also ends where a later part of the same allocation is passed, unless both are `&[T]`, so a
/// launch's slices never alias. A null pointer is an empty slice. Since a slice borrows all that it
/// covers, take a [`Ptr`] if other streams work on later parts of the allocation meanwhile.
///
/// ```
/// use cudarc::driver::LaunchConfig;
///
/// cuheap_test::init!();
///
/// // A grid that is too small leaves elements out, as it would on a GPU.
/// cuheap_test::kernel("saxpy", |shape: LaunchConfig, n: u32, a: f32, x: &[f32], y: &mut [f32]| {
///     for i in 0..n.min(shape.grid_dim.0 * shape.block_dim.0) as usize {
///         y[i] += a * x[i];
///     }
/// });
/// ```
///
/// A slice lasts for one launch:
///
/// ```compile_fail
/// cuheap_test::kernel("keep", |x: &'static [f32]| {});
/// ```
///
/// A launch uses the closure that its own thread registered last under that name, or else the latest
/// of any thread. So tests that run side by side may each have their own. A closure is never dropped.
///
/// # Failures
///
/// Each of these prints a line on stderr that names the kernel and the cause.
///
/// | Cause | Driver error |
/// |---|---|
/// | the kernel has no closure | 500, from the launch |
/// | the closure's arguments differ from the PTX's parameters in number or size, or one is a float and the other is not | 1, from the launch |
/// | a pointer leads to no memory that the GPU can reach, or a [`Ptr`] passes the end of its allocation | 700 |
/// | a pointer is not aligned for its type | 716 |
/// | the closure panics, as it does on an index past the end of a slice | 719 |
/// | a pointer leads to host memory, or a `&mut [T]` starts where another slice does | 719 |
///
/// As on a GPU, the last four come from a later call, and ruin the context for the whole process. A
/// test that expects one belongs in [`simulated`](crate::simulated). A driver call from the closure
/// fails with error 800.
///
/// # Panics
///
/// If the program has no [`init!`](crate::init).
#[track_caller]
pub fn kernel<F: KernelFn<Arguments>, Arguments>(name: &str, closure: F) {
    register::<F, Arguments, false>(name, closure);
}

/// As [`kernel`], for a closure whose [`Ptr`]s also reach host memory: pinned, managed, or with shared
/// page tables, any.
///
/// # Safety
///
/// The simulator cannot tell where one of the program's objects ends in such memory, or who has borrowed
/// it. So the closure must touch only what a launch of the real kernel may touch.
///
/// # Panics
///
/// If the program has no [`init!`](crate::init).
#[track_caller]
pub unsafe fn host_memory_kernel<F: KernelFn<Arguments>, Arguments>(name: &str, closure: F) {
    register::<F, Arguments, true>(name, closure);
}

#[track_caller]
fn register<F: KernelFn<Arguments>, Arguments, const REACHES_HOST: bool>(name: &str, closure: F) {
    /// # Safety
    /// `closure` is the address of an `F`, and the launch has the arguments that `F` declares.
    unsafe extern "C" fn run<F: KernelFn<A>, A, const REACHES_HOST: bool>(
        closure: usize,
        launch: &Launch,
    ) -> u32 {
        // SAFETY: the `F` was leaked, and is `Sync`.
        let closure = unsafe { &*(closure as *const F) };
        F::describe(|arguments| {
            running::run(launch, arguments, REACHES_HOST, &|running| {
                closure.call_with(running)
            })
        })
    }

    loader::assert_chosen();
    let Some(controls) = loader::controls() else {
        return;
    };
    // This does not allocate for a closure that captures nothing, so it can run before `main`.
    let kernel = HostKernel {
        run: run::<F, Arguments, REACHES_HOST>,
        data: Box::into_raw(Box::new(closure)) as usize,
    };
    F::describe(|arguments| {
        let mut declared = [argument::no_parameter(); MOST_ARGUMENTS];
        for (declared, argument) in declared.iter_mut().zip(arguments) {
            *declared = argument.declared;
        }
        // SAFETY: the array has at least as many entries as the closure has arguments.
        unsafe {
            (controls.register_kernel)(Text::new(name), declared.as_ptr(), arguments.len(), kernel)
        };
    });
}
