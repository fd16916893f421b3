//! What the simulator uses of the C library, under the `libc` crate's names. The numbers are the same
//! on every architecture that CUDA runs on under Linux.

pub use std::ffi::c_void;
use std::ffi::{c_char, c_int, c_long};

pub const PROT_NONE: c_int = 0;
pub const PROT_READ: c_int = 1;
pub const PROT_WRITE: c_int = 2;
pub const MAP_SHARED: c_int = 1;
pub const MAP_PRIVATE: c_int = 2;
pub const MAP_ANONYMOUS: c_int = 0x20;
pub const MAP_POPULATE: c_int = 0x8000;
pub const MAP_FAILED: *mut c_void = usize::MAX as _;
pub const MADV_DONTFORK: c_int = 10;
pub const MADV_HUGEPAGE: c_int = 14;
pub const MADV_POPULATE_READ: c_int = 22;
pub const MADV_POPULATE_WRITE: c_int = 23;
pub const MREMAP_MAYMOVE: c_int = 1;
pub const MS_ASYNC: c_int = 1;
pub const STDERR_FILENO: c_int = 2;
pub const _SC_PAGESIZE: c_int = 30;

type Address = *mut c_void;
type Handler = Option<extern "C" fn()>;

unsafe extern "C" {
    pub fn mmap(at: Address, len: usize, prot: c_int, flags: c_int, fd: c_int, off: i64)
    -> Address;
    pub fn mremap(at: Address, len: usize, new_len: usize, flags: c_int, ...) -> Address;
    pub fn munmap(at: Address, len: usize) -> c_int;
    pub fn mprotect(at: Address, len: usize, prot: c_int) -> c_int;
    pub fn madvise(at: Address, len: usize, advice: c_int) -> c_int;
    pub fn msync(at: Address, len: usize, flags: c_int) -> c_int;
    pub fn sysconf(name: c_int) -> c_long;
    pub fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize;
    pub fn strndup(text: *const c_char, len: usize) -> *mut c_char;
    pub fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> c_int;
    pub fn atexit(handler: extern "C" fn()) -> c_int;
    pub fn _exit(status: c_int) -> !;
}
