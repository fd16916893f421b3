//! What cuheap's tests and examples share, so that one suite runs on a GPU and on the simulator.
//!
//! ```
//! use cudarc::driver::CudaContext;
//!
//! cuheap_support::init!();
//!
//! println!("running on {}", cuheap_support::platform());
//! let stream = CudaContext::new(0)?.default_stream();
//! let bytes = cuheap_support::random::bytes(1, 1000);
//! assert_eq!(stream.clone_dtoh(&stream.clone_htod(&bytes)?)?, bytes);
//! # Ok::<(), cudarc::driver::DriverError>(())
//! ```
//!
//! These variables are read at start-up, so a test sets them through [`isolated`]. Sizes and switches
//! are written as cuheap's own are, and a bad value ends the program with a message.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CUHEAP_SIM` | `1`: the simulator. `0`: the real driver, or exit. `none`: load nothing, for a process with no driver. Unset: the real driver if there is one |
//! | `CUHEAP_SIM_QUIET` | if set, loading the simulator is not announced |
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

#[path = "../../sim/src/abi.rs"]
mod abi;
mod gate;
mod isolate;
pub mod kernels;
mod loader;
pub mod random;
#[path = "../../sim/src/release.rs"]
mod release;
pub mod sim;

use std::io::Write;
use std::time::Duration;

pub use gate::Gate;
pub use isolate::{Outcome, isolated, isolated_outcome};
#[doc(hidden)]
pub use loader::load_driver;

/// Chooses the driver before `main`: the simulator if there is no real one or `CUHEAP_SIM` asks for
/// it, with one line on stderr to say so. Put it once in each test, doctest or example binary.
#[macro_export]
macro_rules! init {
    () => {
        const _: () = {
            #[used]
            #[unsafe(link_section = ".init_array")]
            static LOAD_DRIVER: extern "C" fn() = $crate::load_driver;
        };
    };
}

/// Whether this process runs on the simulator.
pub fn on_simulator() -> bool {
    loader::CONTROLS.get().is_some()
}

/// `"the simulator"` or `"the GPU"`, for an example to print.
pub fn platform() -> &'static str {
    if on_simulator() {
        "the simulator"
    } else {
        "the GPU"
    }
}

/// Whether managed memory may be allocated: on the simulator, or with `CUHEAP_TEST_MANAGED=1`.
pub fn managed_allowed() -> bool {
    on_simulator() || std::env::var_os("CUHEAP_TEST_MANAGED").is_some_and(|value| value == "1")
}

/// The processor time that the calling thread has used.
pub fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call only writes `time`.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    assert_eq!(status, 0, "Linux has a clock for each thread");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

const SKIPPED: &str = "SKIPPED ";

/// Says that the calling test is skipped, past the harness's capture: `return skip("why")`.
pub fn skip(why: &str) {
    let thread = std::thread::current();
    report(&format!(
        "{SKIPPED}{}: {why}",
        thread.name().unwrap_or("test")
    ));
}

/// One write, so that the lines of parallel tests do not mix.
fn report(line: &str) {
    _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
