//! Loads the simulator before `main`.
//!
//! Nothing here allocates: the global allocator may look for the driver on its first use, and must
//! then find the right one.

use std::ffi::{CStr, OsStr, c_void};
use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Once, OnceLock};

use cuheap_sim::abi::Controls;
use cuheap_sim::release::Release;
use cuheap_sim::{DRIVER, Library, NVRTC};

/// The linker puts the table of exported names within this many bytes of the file's start.
const NAMES_END: usize = 32 << 10;
/// The names under which cudarc looks for NVRTC.
const NVRTC_NAMES: [&CStr; 4] = [
    c"libnvrtc.so",
    c"libnvrtc.so.13",
    c"libnvrtc.so.12",
    c"libnvrtc.so.11",
];

static CONTROLS: OnceLock<&Controls> = OnceLock::new();
static CHOICE: Once = Once::new();
/// The copy in memory that the simulator was loaded from, if it was.
static COPY: OnceLock<RawFd> = OnceLock::new();

/// The work of [`init!`](crate::init).
pub fn load_driver() {
    CHOICE.call_once(|| {
        if variable(c"CUHEAP_SIM").eq_ignore_ascii_case("none") {
            return;
        }
        let wanted = switch(c"CUHEAP_SIM", "1, 0 or none");
        // By `LD_PRELOAD`, or because the program is linked against it.
        let loaded = open_any(&[c"libcuda.so", c"libcuda.so.1"], libc::RTLD_NOLOAD);
        match (wanted, loaded.map(controls_in)) {
            (Some(false), Some(Some(_))) => fail(format_args!(
                "CUHEAP_SIM=0 asks for the real driver, and the simulator is already loaded"
            )),
            (_, Some(Some(controls))) => adopt(controls),
            (Some(true), Some(None)) => fail(format_args!(
                "CUHEAP_SIM=1 asks for the simulator, and the real driver is already loaded; \
                 build cudarc without `dynamic-linking`, or run with LD_PRELOAD={}",
                DRIVER.built_at.trim_end_matches('\0')
            )),
            (None | Some(false), _) if open_any(&[c"libcuda.so.1"], 0).is_some() => {}
            (Some(false), _) => fail(format_args!(
                "CUHEAP_SIM=0 asks for the real driver, and there is none"
            )),
            _ => adopt(load_simulator()),
        }
    });
}

/// `None` on a real driver, or with none.
pub fn controls() -> Option<&'static Controls> {
    CONTROLS.get().copied()
}

#[track_caller]
pub fn assert_chosen() {
    assert!(
        CHOICE.is_completed(),
        "put `cuheap_test::init!();` once in this test file or doctest"
    );
}

/// Whether the simulator has this call, under any release and with any version suffix.
pub fn is_simulated(call: &str) -> bool {
    let mut names = DRIVER.bytes[..NAMES_END].split(|&byte| byte == 0);
    names.any(|name| {
        let rest = name.strip_prefix(call.as_bytes());
        is_driver_call(name) && matches!(rest, Some([] | [b'_', b'v', _]))
    })
}

/// A file that holds the simulator for as long as this process lives.
pub fn simulator_file() -> PathBuf {
    if let Some(descriptor) = COPY.get() {
        return format!("/proc/{}/fd/{descriptor}", std::process::id()).into();
    }
    // SAFETY: the struct is plain data, which `dladdr` fills in. The name lives as long as the library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let inside = std::ptr::from_ref(controls().expect("the simulator is loaded"));
        assert_ne!(libc::dladdr(inside.cast(), &mut found), 0);
        OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into()
    }
}

fn fail(why: Arguments) -> ! {
    _ = writeln!(io::stderr(), "cuheap-test: {why}");
    std::process::exit(2)
}

/// Empty if it is unset.
fn variable(name: &CStr) -> &'static str {
    // SAFETY: no other thread can change the environment before `main`.
    let value = unsafe { libc::getenv(name.as_ptr()) };
    if value.is_null() {
        return "";
    }
    // SAFETY: what `getenv` finds is a C string.
    let text = unsafe { CStr::from_ptr(value) }.to_str();
    text.map_or_else(|_| fail(format_args!("{name:?} is not UTF-8")), str::trim)
}

fn switch(name: &CStr, takes: &str) -> Option<bool> {
    let text = Some(variable(name)).filter(|text| !text.is_empty())?;
    let name = name.to_string_lossy();
    cuheap_sim::switch(text).or_else(|| fail(format_args!("{name} takes {takes}, not {text:?}")))
}

fn open_any(names: &[&CStr], flags: i32) -> Option<*mut c_void> {
    // SAFETY: these are NVIDIA's libraries or our stand-ins, which are sound to load at any time.
    let open = |name: &&CStr| unsafe { libc::dlopen(name.as_ptr(), flags | libc::RTLD_LAZY) };
    names.iter().map(open).find(|library| !library.is_null())
}

fn controls_in(library: *mut c_void) -> Option<&'static Controls> {
    // SAFETY: only the simulator exports this symbol, with this type, and it is never unloaded.
    unsafe {
        let symbol = libc::dlsym(library, c"SIM_CONTROLS".as_ptr());
        symbol.cast::<Controls>().as_ref()
    }
}

fn adopt(controls: &'static Controls) {
    CONTROLS.get_or_init(|| controls);
    if open_any(&NVRTC_NAMES, 0).is_none() {
        load(NVRTC, None);
    }
    if switch(c"CUHEAP_SIM_QUIET", "1 or 0") != Some(true) {
        _ = io::stderr().write_all(b"note: running on the simulated CUDA driver, not on a GPU\n");
    }
}

fn load_simulator() -> &'static Controls {
    let hidden = variable(c"CUHEAP_SIM_HIDE");
    // The simulator itself reports a release that it does not know.
    let release = Release::named(variable(c"CUHEAP_SIM_DRIVER"));
    let lacks = |call: &[u8]| {
        let matches = |pattern: &str| match pattern.strip_suffix('*') {
            Some(prefix) => call.starts_with(prefix.as_bytes()),
            None => call == pattern.as_bytes(),
        };
        release.is_some_and(|it| it.lacks(call)) || hidden.split(',').map(str::trim).any(matches)
    };
    let is_whole = hidden.is_empty() && release.is_none();
    let (library, copy) = load(DRIVER, (!is_whole).then_some(&lacks));
    if let Some(copy) = copy {
        COPY.get_or_init(|| copy);
    }
    controls_in(library).expect("the simulator has controls")
}

type Lacks<'a> = &'a dyn Fn(&[u8]) -> bool;

/// Loads a library from the bytes in this program, and gives the copy that it made for that, if any.
/// Debuggers and profilers need a file on disk, so the built one serves while it is the same.
fn load(library: Library, lacks: Option<Lacks>) -> (*mut c_void, Option<RawFd>) {
    let built = CStr::from_bytes_until_nul(library.built_at.as_bytes()).expect("it is terminated");
    let is_usable = lacks.is_none() && holds(built, library.bytes);
    if let Some(loaded) = is_usable.then(|| open_any(&[built], 0)).flatten() {
        return (loaded, None);
    }
    // It stays open: the dynamic loader would take another library under this number for this one.
    let copy = copy_without(library.bytes, lacks)
        .unwrap_or_else(|error| fail(format_args!("cannot unpack the simulator: {error}")))
        .into_raw_fd();
    let mut path = [0; 32];
    write!(&mut path[..], "/proc/self/fd/{copy}").expect("the path fits");
    let path = CStr::from_bytes_until_nul(&path).expect("zeros are left");
    let loaded = open_any(&[path], 0).unwrap_or_else(|| {
        // SAFETY: after a failed `dlopen`, `dlerror` gives a C string.
        let why = unsafe { CStr::from_ptr(libc::dlerror()) };
        fail(format_args!("cannot load the simulator: {why:?}"))
    });
    (loaded, Some(copy))
}

/// # Safety
/// `descriptor` is what a call that opens a file has just returned.
unsafe fn opened(descriptor: RawFd) -> io::Result<File> {
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

fn holds(path: &CStr, bytes: &[u8]) -> bool {
    // SAFETY: `path` is a C string. `File::open` would allocate for a long one.
    let file = unsafe { opened(libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC)) };
    let mut buffer = [0; 32 << 10];
    file.is_ok_and(|mut file| {
        bytes.chunks(buffer.len()).all(|chunk| {
            let read = &mut buffer[..chunk.len()];
            file.read_exact(read).is_ok() && read == chunk
        })
    })
}

fn is_driver_call(name: &[u8]) -> bool {
    matches!(name, [b'c', b'u', b'A'..=b'Z', ..])
}

/// A file in memory with this library, in which the driver calls that it `lacks` have other names.
fn copy_without(library: &[u8], lacks: Option<Lacks>) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let mut copy = unsafe { opened(libc::memfd_create(c"libcuda".as_ptr(), libc::MFD_CLOEXEC)) }?;
    copy.write_all(library)?;
    if let Some(lacks) = lacks {
        let mut start = [0; NAMES_END];
        start.copy_from_slice(&library[..NAMES_END]);
        for name in start.split_mut(|&byte| byte == 0) {
            if is_driver_call(name) && lacks(name) {
                name[0] = b'_';
            }
        }
        copy.write_all_at(&start, 0)?;
    }
    Ok(copy)
}
