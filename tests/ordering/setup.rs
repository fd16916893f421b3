//! What the tests of single faults share.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, DriverError};
use cuheap::Queue;
use cuheap_support::kernels;

use crate::common::*;

/// By default a GPU has eight, and streams that share one wait for each other.
pub const MANY_HARDWARE_QUEUES: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "32");

/// The default stream of a context object of the program's own, which records no events.
pub fn default_stream() -> Arc<CudaStream> {
    let context = CudaContext::new(0).unwrap();
    kernels::load(&context, "spin");
    context.default_stream()
}

/// Runs `body` in a process of its own, with an opened queue and the program's default stream.
#[track_caller]
pub fn opened_beside_default(body: impl FnOnce(Queue, Arc<CudaStream>)) {
    alone_with(&[MANY_HARDWARE_QUEUES], || {
        body(Origin::Opened.queue(), default_stream());
    });
}

/// Runs `body` on a new thread, which has no current context.
pub fn elsewhere<R: Send>(body: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(body).join().unwrap())
}

/// Captures `body` in the mode that forbids the most. Errors that cudarc parks meanwhile are lost.
pub fn capture(
    stream: &Arc<CudaStream>,
    body: impl FnOnce(),
) -> Result<Option<CudaGraph>, DriverError> {
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    stream.begin_capture(mode).unwrap();
    body();
    // With a parked error, cudarc would return that and leave the stream capturing.
    _ = stream.context().check_err();
    // SAFETY: 1 is a flag, whether this version of cudarc makes the type an enum or a struct.
    stream.end_capture(unsafe { std::mem::transmute::<u32, CUgraphInstantiate_flags>(1) })
}

/// Adds `$value` to the first `$len` words of `$data`, through cudarc's launch builder.
macro_rules! add_by_builder {
    ($stream:expr, $len:expr, $value:expr, $data:expr) => {{
        use cudarc::driver::PushKernelArg;
        let kernel = cuheap_support::kernels::load($stream.context(), "add_u32");
        let (len, value, data): (u64, u32, _) = ($len as u64, $value, $data);
        let mut launch = $stream.launch_builder(&kernel);
        launch.arg(&len).arg(&value).arg(data);
        // SAFETY: the kernel takes a length, a word and a pointer, and each test passes a buffer
        // of at least that length.
        unsafe { launch.launch($crate::common::ONE_BLOCK) }.unwrap();
    }};
}
pub(crate) use add_by_builder;
