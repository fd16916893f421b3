//! Plays a kernel with 64 KiB pages, in a process that has [`VARIABLE`] set.
//!
//! These functions take the place of the C library's for the whole test binary. As such a kernel
//! does, they refuse an address that is not on a page, and round every length up to whole pages.
//! They must not allocate.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const VARIABLE: &CStr = c"CUHEAP_TEST_LARGE_PAGES";
pub const PAGE: usize = 64 << 10;

/// The calls that were refused for an address or offset that is not on a page.
pub static MISALIGNED: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    fn __sysconf(name: c_int) -> c_long;
}

/// The size of the machine's own pages.
fn real_page() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { __sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The size of the pages that this process is shown.
fn page() -> usize {
    // SAFETY: the name is a C string, and no test changes its own environment.
    match unsafe { libc::getenv(VARIABLE.as_ptr()) }.is_null() {
        true => real_page(),
        false => PAGE,
    }
}

fn whole(len: usize) -> usize {
    len.checked_next_multiple_of(page()).unwrap_or(len)
}

/// Makes a system call, unless one of `on_pages` is not on a page.
///
/// # Safety
/// The call is sound with these arguments.
unsafe fn call(number: c_long, on_pages: &[usize], [a, b, c, d, e, f]: [usize; 6]) -> c_long {
    if on_pages.iter().any(|at| !at.is_multiple_of(page())) {
        MISALIGNED.fetch_add(1, Relaxed);
        // SAFETY: the pointer is to this thread's `errno`.
        unsafe { *libc::__errno_location() = libc::EINVAL };
        return -1;
    }
    // SAFETY: the caller vouches for the call.
    unsafe { libc::syscall(number, a, b, c, d, e, f) }
}

/// Reserves `len` bytes that start on a page, or gives `MAP_FAILED`.
fn reserve(len: usize) -> usize {
    let (padded, flags) = (
        len.saturating_add(page()),
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    // SAFETY: only the ends of a new mapping are unmapped.
    unsafe {
        let start = call(libc::SYS_mmap, &[], [0, padded, 0, flags as _, !0, 0]) as usize;
        if start == libc::MAP_FAILED as usize {
            return start;
        }
        let (base, end) = (start.next_multiple_of(page()), start + padded);
        libc::syscall(libc::SYS_munmap, start, base - start);
        libc::syscall(libc::SYS_munmap, base + len, end - base - len);
        base
    }
}

#[unsafe(no_mangle)]
extern "C" fn sysconf(name: c_int) -> c_long {
    // SAFETY: it takes no pointer.
    let value = unsafe { __sysconf(name) };
    match name {
        libc::_SC_PAGESIZE => page() as c_long,
        libc::_SC_PHYS_PAGES | libc::_SC_AVPHYS_PAGES => value / (page() / real_page()) as c_long,
        _ => value,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: usize,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> *mut c_void {
    let (len, is_fixed) = (
        whole(len),
        flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) != 0,
    );
    let map = |at, flags: c_int| {
        let arguments = [at, len, access as _, flags as _, file as _, offset];
        // SAFETY: the address is the caller's, who vouches for it, or a reservation of our own.
        unsafe { call(libc::SYS_mmap, &[at, offset], arguments) as *mut c_void }
    };
    let start = map(if is_fixed { at } else { at / page() * page() }, flags);
    if start == libc::MAP_FAILED || start.addr().is_multiple_of(page()) {
        return start;
    }
    // SAFETY: nobody has seen this mapping.
    unsafe { libc::syscall(libc::SYS_munmap, start, len) };
    map(reserve(len), flags | libc::MAP_FIXED)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    at: usize,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> *mut c_void {
    // SAFETY: on a 64-bit machine the two have one contract.
    unsafe { mmap(at, len, access, flags, file, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    at: usize,
    old: usize,
    new: usize,
    flags: c_int,
    to: usize,
) -> *mut c_void {
    let (old, new) = (whole(old), whole(new));
    let (flags, to) = match flags {
        libc::MREMAP_MAYMOVE => (flags | libc::MREMAP_FIXED, reserve(new)),
        _ if flags & libc::MREMAP_FIXED != 0 => (flags, to),
        _ => (flags, 0),
    };
    // SAFETY: the caller vouches for the call, and the target is the caller's or our reservation.
    unsafe {
        call(
            libc::SYS_mremap,
            &[at, to],
            [at, old, new, flags as _, to, 0],
        ) as *mut c_void
    }
}

/// Hides the machine's own size of huge pages. Worked out from the page size, it is 512 MiB.
#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_int) -> c_int {
    // SAFETY: the caller gives a C string.
    let name = unsafe { CStr::from_ptr(path) }.to_bytes();
    let is_hidden = page() != real_page() && name.ends_with(b"/hpage_pmd_size");
    let path = if is_hidden { c"".as_ptr() } else { path };
    // SAFETY: the path is a C string.
    unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path, flags, mode) as c_int }
}

/// A page is resident if any real page in it is.
#[unsafe(no_mangle)]
unsafe extern "C" fn mincore(at: usize, len: usize, states: *mut u8) -> c_int {
    for (index, start) in (at..at + len).step_by(page()).enumerate() {
        let mut real = [0u8; PAGE / 4096];
        let arguments = [start, page(), real.as_mut_ptr() as usize, 0, 0, 0];
        // SAFETY: `real` has a byte for each real page, and the caller's array one for each of ours.
        unsafe {
            if call(libc::SYS_mincore, &[start], arguments) != 0 {
                return -1;
            }
            *states.add(index) = real.iter().fold(0, |any, state| any | state & 1);
        }
    }
    0
}

macro_rules! on_whole_pages {
    ($($name:ident = $number:ident($($extra:ident)?);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(at: usize, len: usize $(, $extra: c_int)?) -> c_int {
            let arguments = [at, whole(len), 0 $(| $extra as usize)?, 0, 0, 0];
            // SAFETY: the caller vouches for the call on whole pages, as it must on such a kernel.
            unsafe { call(libc::$number, &[at], arguments) as c_int }
        }
    )*};
}

on_whole_pages! {
    munmap = SYS_munmap();
    madvise = SYS_madvise(advice);
    mprotect = SYS_mprotect(access);
    msync = SYS_msync(flags);
}
