//! Loads the simulator before `main`.
//!
//! Nothing here allocates: the global allocator may look for the driver on its first use, and must
//! then find the right one.

use std::ffi::{CStr, OsStr};
use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::{Once, OnceLock};

use crate::abi::Controls;
use crate::release::Release;

pub static CONTROLS: OnceLock<&Controls> = OnceLock::new();

const FILE_NAME: &str = "libcuheap_sim.so";
/// `OUT_DIR` is `<profile>/build/<package>/out`. Unlike a path that the build script worked out, it
/// is not stale in a copy of the target folder.
const BUILT_IN: &str = concat!(env!("OUT_DIR"), "/../../../deps");
const PATH_MAX: usize = libc::PATH_MAX as usize;
type PathBuffer = [u8; PATH_MAX];

/// The constructor behind [`init!`](crate::init).
pub extern "C" fn load_driver() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| match variable(c"CUHEAP_SIM") {
        b"none" => {}
        b"" | b"0" if has_real_driver() => {}
        b"0" => fail(format_args!(
            "CUHEAP_SIM=0 asks for the real driver, and there is none"
        )),
        _ => load_simulator(),
    });
}

fn fail(why: Arguments) -> ! {
    _ = writeln!(std::io::stderr(), "cuheap-support: {why}");
    std::process::exit(2)
}

fn variable(name: &CStr) -> &'static [u8] {
    // SAFETY: no other thread can change the environment before `main`.
    let value = unsafe { libc::getenv(name.as_ptr()) };
    if value.is_null() {
        return b"";
    }
    // SAFETY: what `getenv` finds is a C string.
    unsafe { CStr::from_ptr(value) }.to_bytes()
}

fn has_real_driver() -> bool {
    // SAFETY: the program is about to load this library anyway.
    !unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null()
}

fn join<'a>(buffer: &'a mut PathBuffer, folder: &[u8], name: Arguments) -> &'a CStr {
    let mut rest = &mut buffer[..];
    let written = rest
        .write_all(folder)
        .and_then(|()| write!(rest, "/{name}\0"));
    written.expect("the path fits");
    CStr::from_bytes_until_nul(buffer).expect("it was just terminated")
}

fn open(path: &CStr) -> Option<File> {
    // SAFETY: `path` is a C string.
    let descriptor = unsafe { libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC) };
    // SAFETY: the descriptor is new.
    (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })
}

/// Where Cargo built it, or else beside the executable, as in the GPU bundle.
fn locate(buffer: &mut PathBuffer) -> (&CStr, File) {
    let mut link: PathBuffer = [0; PATH_MAX];
    // SAFETY: the buffer has the length given.
    let len = unsafe {
        libc::readlink(
            c"/proc/self/exe".as_ptr(),
            link.as_mut_ptr().cast(),
            link.len(),
        )
    };
    let executable = std::path::Path::new(OsStr::from_bytes(&link[..len.max(0) as usize]));
    let beside = executable
        .parent()
        .unwrap_or(executable)
        .as_os_str()
        .as_bytes();
    for folder in [BUILT_IN.as_bytes(), beside] {
        if let Some(file) = open(join(buffer, folder, format_args!("{FILE_NAME}"))) {
            return (join(buffer, folder, format_args!("{FILE_NAME}")), file);
        }
    }
    fail(format_args!(
        "{FILE_NAME} is neither in {BUILT_IN} nor beside the program"
    ))
}

fn load_simulator() {
    let mut buffer: PathBuffer = [0; PATH_MAX];
    let (mut path, file) = locate(&mut buffer);
    let hidden = variable(c"CUHEAP_SIM_HIDE");
    // The simulator itself reports a release that it does not know.
    let release = str::from_utf8(variable(c"CUHEAP_SIM_DRIVER")).ok();
    let release = release.and_then(|name| Release::named(name.trim()));
    if !hidden.is_empty() || release.is_some() {
        let copy = copy_without(file, hidden, release.unwrap_or(Release::DEFAULT))
            .unwrap_or_else(|error| fail(format_args!("cannot hide symbols: {error}")));
        path = join(
            &mut buffer,
            b"/proc/self/fd",
            format_args!("{}", copy.into_raw_fd()),
        );
    }
    // SAFETY: the library is ours, and is never unloaded.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
    if library.is_null() {
        // SAFETY: after a failed `dlopen`, `dlerror` gives a C string.
        fail(format_args!("{:?}", unsafe {
            CStr::from_ptr(libc::dlerror())
        }));
    }
    // SAFETY: the simulator exports this symbol with this type.
    let controls = unsafe {
        libc::dlsym(library, c"SIM_CONTROLS".as_ptr())
            .cast::<Controls>()
            .as_ref()
    };
    crate::kernels::register_all(
        CONTROLS.get_or_init(|| controls.expect("the simulator has controls")),
    );
    if variable(c"CUHEAP_SIM_QUIET").is_empty() {
        _ = std::io::stderr()
            .write_all(b"note: running on the simulated CUDA driver, not on a GPU\n");
    }
}

/// A copy of the library in which the driver calls that match `patterns`, or that `release` lacks,
/// have other names.
fn copy_without(mut library: File, patterns: &[u8], release: Release) -> std::io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"libcuda".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(std::io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new.
    let mut copy = unsafe { File::from_raw_fd(descriptor) };
    std::io::copy(&mut library, &mut copy)?;

    // The linker puts the table of exported names at the start of the file.
    let mut start = [0; 32 << 10];
    copy.read_exact_at(&mut start, 0)?;
    for name in start.split_mut(|&byte| byte == 0) {
        let is_driver_call = matches!(name, [b'c', b'u', b'A'..=b'Z', ..]);
        let matches = |pattern: &[u8]| match pattern.strip_suffix(b"*") {
            Some(prefix) => name.starts_with(prefix),
            None => name == pattern,
        };
        let mut patterns = patterns.split(|&byte| byte == b',');
        if is_driver_call && (release.lacks(name) || patterns.any(matches)) {
            name[0] = b'_';
        }
    }
    copy.write_all_at(&start, 0)?;
    Ok(copy)
}
