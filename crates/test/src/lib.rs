//! Tests for CUDA programs that need no GPU, no CUDA toolkit and no change to the program.
//!
//! [`init!`] loads a simulated driver where there is no real one, and [`kernel`] gives each kernel a
//! Rust closure to run in its place. The same test runs the real kernel on a machine with a GPU. It
//! works for any code that uses cudarc, with or without cuheap.
//!
//! ```
//! use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
//!
//! cuheap_test::init!();
//!
//! const SOURCE: &str = r#"
//!     extern "C" __global__ void scale(unsigned n, float factor, float* x) {
//!         unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
//!         if (i < n) x[i] *= factor;
//!     }"#;
//!
//! cuheap_test::kernel("scale", |n: u32, factor: f32, x: &mut [f32]| {
//!     x[..n as usize].iter_mut().for_each(|x| *x *= factor);
//! });
//!
//! let context = CudaContext::new(0)?;
//! let module = context.load_module(cudarc::nvrtc::compile_ptx(SOURCE)?)?;
//! let (scale, stream) = (module.load_function("scale")?, context.default_stream());
//! let mut x = stream.clone_htod(&[1.0f32, 2.0, 3.0])?;
//! let mut launch = stream.launch_builder(&scale);
//! unsafe { launch.arg(&3u32).arg(&2.0f32).arg(&mut x).launch(LaunchConfig::for_num_elems(3)) }?;
//! assert_eq!(stream.clone_dtoh(&x)?, [2.0, 4.0, 6.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The simulator is strict where hardware is forgiving: streams run late, fresh memory is dirty, and
//! every pointer is checked. It never runs a kernel's own code, and its timings say nothing about a GPU.
//!
//! | To | Use |
//! |---|---|
//! | give a kernel a closure | [`kernel`], and [`Ptr`] for memory that a slice cannot describe |
//! | keep a stream busy, to expose a race or a hidden wait | [`stall`], [`Gate`], [`sim::set_jitter`] |
//! | make driver calls fail | [`sim::fail_nth_call`], [`sim::refuse`] |
//! | count calls, bytes and misuse | [`sim::calls`], [`sim::usage`], [`sim::violations`] |
//! | keep those from other tests, or play another platform | [`simulated`], [`isolated`] |
//!
//! These variables are read at start-up, so a test sets them through [`isolated`]. A size is written as
//! `4096`, `256M` or `1.5GiB`, and a switch as `1`, `on`, `yes` or `true`, or as their opposites. A bad
//! value ends the program with a message.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CUHEAP_SIM` | `1`: the simulator. `0`: the real driver, or exit. `none`: load nothing, for a process with no driver. Unset: the real driver if there is one |
//! | `CUHEAP_SIM_QUIET` | `1`: loading the simulator is not announced |
//! | `CUHEAP_SIM_GPUS` | number of GPUs (1); at `0`, `cuInit` finds no device |
//! | `CUHEAP_SIM_CONCURRENT_MANAGED` | `0`: the CPU faults on managed memory during a kernel |
//! | `CUHEAP_SIM_DRIVER` | the release: `470`, `525`, `535`, `550`, `570`, `580` (the default) or `595`. It lacks the calls that came later |
//! | `CUHEAP_SIM_REFUSE` | calls that always fail, with their codes: `cuModuleLoadData=221` (no JIT), `cuMemHostRegister=801,cuMemPoolCreate=2` |
//! | `CUHEAP_SIM_POOLS` | `0`: the GPUs have no memory pools |
//! | `CUHEAP_SIM_PEERS` | `1`: each GPU can be given access to the others' memory |
//! | `CUHEAP_SIM_SHARED_PAGE_TABLES` | `1`: kernels reach pageable memory, and copies of it do not block |
//! | `CUHEAP_SIM_HIDE` | symbols that the driver lacks, with commas between; `cuMem*` and `*` are patterns |
//! | `CUHEAP_SIM_DEVICE_BYTES` | memory of each GPU (16 GiB) |
//! | `CUHEAP_SIM_MAX_PIN_BYTES` | larger pins are refused |
//! | `CUHEAP_SIM_PIN_DELAY_US` | time that each pin takes |
//! | `CUHEAP_SIM_JITTER_US`, `CUHEAP_SIM_SEED` | longest random delay before each stream operation, and its seed |
//! | `CUHEAP_SIM_CALL_DELAY_US` | longest random delay before each driver call |

mod gate;
mod isolate;
mod kernel;
mod loader;
mod modules;
pub mod sim;

pub use gate::{Gate, prepare_stalls, stall};
pub use isolate::{Outcome, isolated, isolated_outcome, simulated, skip};
pub use kernel::{KernelFn, Ptr, ReadOnly, host_memory_kernel, kernel};

/// For [`init!`] and cuheap's own tests. It is no stable interface.
#[doc(hidden)]
pub mod __private {
    pub use crate::isolate::isolated_unless;
    pub use crate::modules::{function, load_with_stalls};

    /// Chooses the driver, once.
    pub extern "C" fn start() {
        static STARTED: std::sync::Once = std::sync::Once::new();
        STARTED.call_once(|| {
            crate::loader::load_driver();
            crate::gate::register();
        });
    }
}

/// Chooses the driver before `main`: the simulator if there is no real one or `CUHEAP_SIM` asks for
/// it, with one line on stderr to say so.
///
/// Put it anywhere in each test file, doctest or example. For unit tests, put it in one
/// `#[cfg(test)]` module. It does no harm to repeat it.
#[macro_export]
macro_rules! init {
    () => {
        $crate::__before_main!($crate::__private::start);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __before_main {
    ($start:path) => {
        const _: () = {
            #[used]
            #[unsafe(link_section = ".init_array")]
            static START: extern "C" fn() = $start;
        };
    };
}

/// Whether this process runs on the simulator.
pub fn on_simulator() -> bool {
    loader::controls().is_some()
}

/// A command for another program, which will use the same driver as this process. The program needs no
/// [`init!`], but without it has no closures for its kernels.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
    let mut command = std::process::Command::new(program);
    command.envs(on_simulator().then(|| ("LD_PRELOAD", loader::simulator_file())));
    command
}
