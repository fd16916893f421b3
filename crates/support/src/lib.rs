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
//! It adds test kernels and data to [`cuheap_test`], and skips what a GPU cannot run.

pub mod kernels;
pub mod random;

use std::time::Duration;

#[doc(hidden)]
pub use cuheap_test::__before_main;
use cuheap_test::__private::isolated_unless;
pub use cuheap_test::{Gate, Outcome, on_simulator, sim, skip};

/// [`cuheap_test::init!`], and the closures of the test kernels. Put it once in each test, doctest or
/// example binary.
#[macro_export]
macro_rules! init {
    () => {
        $crate::__before_main!($crate::start);
    };
}

#[doc(hidden)]
pub extern "C" fn start() {
    cuheap_test::__private::start();
    kernels::register_all();
}

/// [`cuheap_test::isolated`]. On a GPU it skips if a variable starts with `CUHEAP_SIM`, or if it would
/// lift the ban on managed memory.
#[track_caller]
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(outcome) = isolated_outcome(variables, body) {
        outcome.assert_success(variables);
    }
}

/// [`cuheap_test::isolated_outcome`], which also gives `None` where [`isolated`] skips.
#[track_caller]
pub fn isolated_outcome(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Outcome> {
    let reason = variables.iter().find_map(|&(name, value)| match name {
        _ if name.starts_with("CUHEAP_SIM") && !on_simulator() => Some("needs the simulator"),
        "CUHEAP_MANAGED_LIMIT" if value != "0" && !managed_allowed() => {
            Some("needs managed memory")
        }
        _ => None,
    });
    isolated_unless(reason, variables, body)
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
