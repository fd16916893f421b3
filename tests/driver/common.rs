use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DriverError, LaunchConfig, PushKernelArg,
};
use cuheap_support::kernels;
use memmap2::MmapMut;

pub const PAGE: usize = 4096;
pub const MIB: usize = 1 << 20;
/// Long enough that the CPU gets ahead of the stream even on a busy machine.
pub const STALL: Duration = Duration::from_millis(500);

/// A new stream in the primary context of GPU 0, which becomes current, with the kernels loaded.
pub fn new_stream() -> Arc<CudaStream> {
    let context = CudaContext::new(0).unwrap();
    // SAFETY: these tests order their streams themselves, and test the driver's order alone.
    unsafe { context.disable_event_tracking() };
    kernels::load(&context, "spin");
    context.new_stream().unwrap()
}

/// Runs `body` with a new stream, in a process of its own.
#[track_caller]
pub fn alone(body: impl FnOnce(Arc<CudaStream>)) {
    cuheap_support::isolated(&[], || body(new_stream()));
}

/// Makes a raw driver call, and gives its result as a number.
macro_rules! code {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: each test passes valid pointers, and keeps its memory until the work is done.
        let result = unsafe { cudarc::driver::sys::$name($($argument),*) };
        result as u32
    }};
}

/// Makes a raw driver call that must succeed.
macro_rules! call {
    ($($call:tt)*) => {
        assert_eq!(code!($($call)*), 0, stringify!($($call)*))
    };
}

pub fn error_code<T>(result: Result<T, DriverError>) -> u32 {
    result.err().map_or(0, |error| error.0 as u32)
}

pub fn is_busy(stream: &CudaStream) -> bool {
    let code = code!(cuStreamQuery(stream.cu_stream()));
    assert!(
        code == 0 || code == CUresult::CUDA_ERROR_NOT_READY as u32,
        "error {code}"
    );
    code != 0
}

pub fn address<T>(slice: &impl DevicePtr<T>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

pub fn pages(bytes: usize) -> MmapMut {
    MmapMut::map_anon(bytes).unwrap()
}

pub fn host(bytes: &[u8]) -> *mut c_void {
    bytes.as_ptr().cast_mut().cast()
}

pub fn try_register(bytes: &[u8]) -> u32 {
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    code!(cuMemHostRegister_v2(host(bytes), bytes.len(), flags))
}

/// Keeps a range registered until dropped. Declare it after the memory.
pub struct Registration(*mut c_void);

pub fn register(bytes: &[u8]) -> Registration {
    assert_eq!(try_register(bytes), 0);
    Registration(host(bytes))
}

impl Drop for Registration {
    fn drop(&mut self) {
        let code = code!(cuMemHostUnregister(self.0));
        assert!(code == 0 || std::thread::panicking(), "error {code}");
    }
}

/// Queues `add_u32` on `n` elements at any address.
pub fn add(stream: &CudaStream, n: u64, value: u32, data: u64) {
    let kernel = kernels::load(stream.context(), "add_u32");
    let mut launch = stream.launch_builder(&kernel);
    launch.arg(&n).arg(&value).arg(&data);
    // SAFETY: the arguments are the kernel's, and a bad address is what some tests are about.
    unsafe { launch.launch(LaunchConfig::for_num_elems(256)) }.unwrap();
}

/// Queues a closure as a stream callback.
pub fn callback(stream: &CudaStream, body: impl FnOnce() + Send + 'static) {
    type Body = Box<dyn FnOnce() + Send>;
    unsafe extern "C" fn run(body: *mut c_void) {
        // SAFETY: the pointer is the box leaked below, and a callback runs at most once.
        (unsafe { Box::from_raw(body.cast::<Body>()) })();
    }
    let body = Box::into_raw(Box::<Body>::new(Box::new(body)));
    call!(cuLaunchHostFunc(stream.cu_stream(), Some(run), body.cast()));
}

/// Runs `body` in a forked child, and gives its wait status: 0 if it returned true.
pub fn in_forked_child(body: impl FnOnce() -> bool) -> i32 {
    let mut status = -1;
    // SAFETY: the child runs only `body`, which takes no lock, and leaves without clean-up.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!body()).into()),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    status
}

/// Whether the CPU can read this address, found out without touching it.
pub fn is_readable(address: u64) -> bool {
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the kernel checks the address.
    unsafe { libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), address as _, 1) == 1 }
}

/// Reads a byte that the GPU may be writing.
pub fn peek(byte: &u8) -> u8 {
    // SAFETY: a reference is readable.
    unsafe { std::ptr::read_volatile(byte) }
}

pub fn host_alloc(bytes: usize) -> *mut c_void {
    let mut pointer = std::ptr::null_mut();
    call!(cuMemHostAlloc(
        &mut pointer,
        bytes,
        sys::CU_MEMHOSTALLOC_PORTABLE
    ));
    pointer
}

pub fn download_words(from: u64, len: usize) -> Vec<u32> {
    let mut words = vec![0; len];
    call!(cuMemcpyDtoH_v2(words.as_mut_ptr().cast(), from, len * 4));
    words
}

/// A driver call that cudarc declares for some CUDA versions only. `F` must be its type.
pub fn symbol<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: each test names the call's true type, and the library stays loaded.
    unsafe { sys::culib().get::<F>(name.as_bytes()) }
        .ok()
        .map(|found| *found)
}
