//! Queues of every sort, and kernels that make them slow.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaStream, DevicePtrMut, LaunchConfig, PushKernelArg};
use cuheap::{Error, ErrorKind, Queue};
use cuheap_support::{isolated, kernels, on_simulator, sim};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Long enough that code which forgets to wait gets ahead of the stream.
pub const BRIEF: Duration = Duration::from_millis(20);
/// Long enough that the stream is still busy after a few calls, even on a loaded machine.
pub const LONG: Duration = Duration::from_millis(1000);

/// The ways to come by a queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Opened,
    Default { tracking: bool },
    PerThread { tracking: bool },
    Created { tracking: bool },
}

impl Origin {
    pub const ALL: [Self; 7] = [
        Self::Opened,
        Self::Default { tracking: true },
        Self::Default { tracking: false },
        Self::PerThread { tracking: true },
        Self::PerThread { tracking: false },
        Self::Created { tracking: true },
        Self::Created { tracking: false },
    ];

    /// A queue on GPU 0. All but an opened one get a cudarc context object of their own.
    pub fn queue(self) -> Queue {
        let context = |tracking: bool| {
            let context = CudaContext::new(0).unwrap();
            if !tracking {
                // SAFETY: ordering the slices without events is what is under test.
                unsafe { context.disable_event_tracking() };
            }
            context
        };
        let queue = match self {
            Self::Opened => Queue::open(0).unwrap(),
            Self::Default { tracking } => context(tracking).default_stream().into(),
            Self::PerThread { tracking } => context(tracking).per_thread_stream().into(),
            Self::Created { tracking } => context(tracking).new_stream().unwrap().into(),
        };
        kernels::load(queue.context(), "spin");
        queue
    }
}

/// A queue whose blocking calls wait for its own stream only, with the kernels loaded.
pub fn queue() -> Queue {
    Origin::Created { tracking: true }.queue()
}

/// Runs `body` on a queue of each origin.
pub fn on_every_stream(mut body: impl FnMut(Queue)) {
    for origin in Origin::ALL {
        println!("on {origin:?}");
        body(origin.queue());
    }
}

/// Runs `body` in a process of its own, where the simulator must see no misuse.
#[track_caller]
pub fn alone_with(variables: &[(&str, &str)], body: impl FnOnce()) {
    isolated(variables, || {
        body();
        if on_simulator() {
            assert_eq!((sim::violations(), sim::calls_in_callbacks()), (0, 0));
        }
    });
}

#[track_caller]
pub fn alone(body: impl FnOnce(Queue)) {
    alone_with(&[], || body(queue()));
}

/// The first value on a GPU, and the second on the simulator, where size only costs time.
pub fn scaled<T>(on_gpu: T, simulated: T) -> T {
    if on_simulator() { simulated } else { on_gpu }
}

pub fn stall(queue: &Queue, time: Duration) {
    kernels::stall(queue.stream(), time);
}

pub const ONE_BLOCK: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};

/// Queues a kernel that waits briefly and then adds `value`, in the way that cuBLAS takes a buffer.
pub fn slow_add(stream: &CudaStream, data: &mut impl DevicePtrMut<u32>, value: u32) {
    let kernel = kernels::load(stream.context(), "slow_add_u32");
    let (nanoseconds, len) = (BRIEF.as_nanos() as u64, data.len() as u64);
    let (address, _guard) = data.device_ptr_mut(stream);
    let mut launch = stream.launch_builder(&kernel);
    launch.arg(&nanoseconds).arg(&len).arg(&value).arg(&address);
    // SAFETY: the arguments are the kernel's.
    unsafe { launch.launch(ONE_BLOCK) }.unwrap();
}

/// As `assert_eq!`, but it prints the first difference and not megabytes.
#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(found: &[T], expected: &[T]) {
    assert_eq!(found.len(), expected.len());
    if found != expected {
        let at = found
            .iter()
            .zip(expected)
            .position(|(a, b)| a != b)
            .unwrap();
        let len = found.len();
        panic!(
            "element {at} of {len} is {:?}, not {:?}",
            found[at], expected[at]
        );
    }
}

#[track_caller]
pub fn assert_all<T: PartialEq + Debug + Clone>(found: &[T], expected: T) {
    assert_same(found, &vec![expected; found.len()]);
}

/// Checks that `result` is an error of `kind` whose message has all of `words`.
#[track_caller]
pub fn assert_error<T, E: Into<Error>>(result: Result<T, E>, kind: ErrorKind, words: &[&str]) {
    let error = result.err().expect("the call fails").into();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}

/// Waits for something that another thread is to bring about.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "never: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// As `CudaContext::new_non_primary`, which cudarc has only for some versions of CUDA.
pub fn non_primary_context() -> std::sync::Arc<CudaContext> {
    type Create = extern "C" fn(
        &mut cudarc::driver::sys::CUcontext,
        u32,
        cudarc::driver::sys::CUdevice,
    ) -> u32;
    cudarc::driver::result::init().unwrap();
    let mut handle = std::ptr::null_mut();
    // SAFETY: this is the call's type, and the driver stays loaded.
    let create = unsafe { cudarc::driver::sys::culib().get::<Create>(b"cuCtxCreate_v2") };
    assert_eq!(create.unwrap()(&mut handle, 0, 0), 0);
    // SAFETY: the context is new, and of GPU 0.
    unsafe { CudaContext::from_raw_context(0, 0, handle) }.unwrap()
}
