//! A stall that the test ends itself.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream, PushKernelArg, result, sys};

use crate::kernels;

/// Keeps streams busy until it is dropped.
///
/// A call that waits for such a stream would never return, so a gate also opens by itself after
/// a time. A gate that is still shut after a call thus shows that the call did not wait for it,
/// with no clock in the test.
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
        let kernel = kernels::load(stream.context(), "wait_for_flag");
        let (patience, flag) = (self.patience.as_nanos() as u64, self.flag.as_ptr() as u64);
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&patience).arg(&flag);
        // SAFETY: the kernel takes a time and a pinned word, and this word is never freed.
        unsafe { launch.launch(kernels::ONE_THREAD) }.expect("wait_for_flag launches");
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
    kernels::load(context, "wait_for_flag");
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
