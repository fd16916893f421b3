//! Ways to keep a stream busy, on a GPU and on the simulator alike.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg, result, sys};

use crate::modules::function;
use crate::{Ptr, kernel};

const STALL: &str = "cuheap_test_stall";
const GATE: &str = "cuheap_test_gate";

const ONE_THREAD: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (1, 1, 1),
    shared_mem_bytes: 0,
};

/// The closures for `kernels/stalls.cu`.
pub(crate) fn register() {
    kernel(STALL, |nanoseconds: u64| {
        sleep(Duration::from_nanos(nanoseconds))
    });
    let gate = |nanoseconds: u64, flag: Ptr<u32>| {
        // SAFETY: `write` has checked that the word is live and aligned, and the host only uses it
        // as an atomic.
        let flag = unsafe { AtomicU32::from_ptr(flag.write(1)[0].as_ptr()) };
        let deadline = Instant::now() + Duration::from_nanos(nanoseconds);
        while flag.load(SeqCst) == 0 && Instant::now() < deadline {
            sleep(Duration::from_micros(300));
        }
        flag.store(1, SeqCst);
    };
    // SAFETY: it touches only the flag, as the real kernel does.
    unsafe { crate::host_memory_kernel(GATE, gate) };
}

/// Loads the kernels behind [`stall`] and [`Gate`], and keeps the context alive for good.
///
/// Their first use in a context does this too. But loading a module waits for running kernels, so call
/// this first if other work will be running by then. For the same reason, load your own modules before
/// a stall.
///
/// # Panics
///
/// If the context cannot load a module.
pub fn prepare_stalls(context: &Arc<CudaContext>) {
    function(context, STALL);
}

/// Keeps a stream busy for this long, and returns at once. Code that forgets to wait for that stream
/// then loses its race every time.
///
/// # Panics
///
/// If the launch fails.
pub fn stall(stream: &CudaStream, time: Duration) {
    let (kernel, nanoseconds) = (function(stream.context(), STALL), time.as_nanos() as u64);
    let mut launch = stream.launch_builder(&kernel);
    launch.arg(&nanoseconds);
    // SAFETY: the kernel takes one `u64` and touches no memory.
    unsafe { launch.launch(ONE_THREAD) }.expect("the stall's kernel launches");
}

/// Keeps streams busy until it is dropped.
///
/// A call that waits for such a stream would never return, so a gate also opens by itself after
/// a time. A gate that is still shut after a call thus shows that the call did not wait for it,
/// with no clock in the test.
///
/// ```
/// cuheap_test::init!();
///
/// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let mut buffer = stream.alloc_zeros::<f32>(1024)?;
/// let gate = cuheap_test::Gate::on(&stream);
/// stream.memset_zeros(&mut buffer)?;
/// assert!(gate.is_shut(), "the call waited for its stream");
/// # Ok::<(), cudarc::driver::DriverError>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a gate opens it"]
pub struct Gate {
    /// In pinned memory, where the kernels poll it. Zero means shut.
    flag: &'static AtomicU32,
    patience: Duration,
}

impl Gate {
    /// How long a gate from [`on`](Self::on) holds its stream at most. No call takes so long for
    /// another reason, even on a loaded machine.
    pub const PATIENCE: Duration = Duration::from_secs(5);

    /// A shut gate that holds no stream yet. The first one in a process pins a megabyte.
    pub fn new(context: &Arc<CudaContext>, patience: Duration) -> Self {
        static FLAGS: OnceLock<&[AtomicU32]> = OnceLock::new();
        // A kernel may still read the flag of a dropped gate, so none is used twice.
        static USED: AtomicUsize = AtomicUsize::new(0);
        let flags = FLAGS.get_or_init(|| pin_flags(context));
        let flag = flags.get(USED.fetch_add(1, SeqCst));
        Self {
            flag: flag.expect("the process has used up its gates"),
            patience,
        }
    }

    /// A shut gate that holds `stream`.
    pub fn on(stream: &CudaStream) -> Self {
        let gate = Self::new(stream.context(), Self::PATIENCE);
        gate.hold(stream);
        gate
    }

    /// Queues a kernel that runs until the gate opens.
    pub fn hold(&self, stream: &CudaStream) {
        let kernel = function(stream.context(), GATE);
        let (patience, flag) = (self.patience.as_nanos() as u64, self.flag.as_ptr() as u64);
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&patience).arg(&flag);
        // SAFETY: the kernel takes a time and a pinned word, and this word is never freed.
        unsafe { launch.launch(ONE_THREAD) }.expect("the gate's kernel launches");
    }

    /// Whether its streams are still held. It makes no driver call, so it is safe in a capture.
    pub fn is_shut(&self) -> bool {
        self.flag.load(SeqCst) == 0
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.flag.store(1, SeqCst);
    }
}

fn pin_flags(context: &Arc<CudaContext>) -> &'static [AtomicU32] {
    const COUNT: usize = 1 << 18;
    // The memory would go with its context, which loading the kernels keeps alive for good.
    prepare_stalls(context);
    context.bind_to_thread().expect("the context is healthy");
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    // SAFETY: the block is new, aligned, large enough, zeroed before it is read, and never freed.
    unsafe {
        let block = result::malloc_host(COUNT * size_of::<AtomicU32>(), flags);
        let first = block.expect("a megabyte can be pinned").cast::<AtomicU32>();
        first.write_bytes(0, COUNT);
        std::slice::from_raw_parts(first, COUNT)
    }
}
