//! The way into every driver call, and the life of the driver in the process.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{LazyLock, Once};

use crate::abi::Setting;
use crate::error::{Error, Result, code_of, require};
use crate::faults;
use crate::memory::Mapping;
use crate::settings::{self, PLATFORM};

/// Exports each function under its own name. A body gives a [`Result`].
macro_rules! driver_calls {
    ($(fn $name:ident($($arg:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> u32 {
            $crate::entry::enter(concat!(stringify!($name), "\0"), || $body)
        }
    )*};
}

/// Where a C caller wants a result. Only arguments have this type, so it is null or writable.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Result {
        require(!self.0.is_null(), Error::INVALID_VALUE)?;
        // SAFETY: the driver's contract makes a non-null output pointer writable.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

/// An output whose type depends on another argument.
#[repr(transparent)]
pub struct AnyOut(*mut u8);

impl AnyOut {
    pub fn set<T>(&self, value: T) -> Result {
        Out(self.0.cast()).set(value)
    }
}

static INITIALIZED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);

pub static CALLS_IN_CALLBACKS: AtomicU64 = AtomicU64::new(0);
/// In shared memory, so that the parent sees what its children did.
pub static CALLS_IN_CHILDREN: LazyLock<&AtomicU64> = LazyLock::new(|| {
    let page = Box::leak(Box::new(
        Mapping::shared(8).expect("a page for the fork counter"),
    ));
    // SAFETY: the page is zeroed, aligned and never unmapped.
    unsafe { AtomicU64::from_ptr(page.start() as *mut u64) }
});

thread_local! {
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn in_child() {
        FORKED.store(true, SeqCst);
    }
    extern "C" fn on_load() {
        settings::read_variables();
        LazyLock::force(&CALLS_IN_CHILDREN);
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    on_load
};

pub fn enter(name: &'static str, body: impl FnOnce() -> Result) -> u32 {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).expect("the macro adds the terminator");
    code_of(admit(name).and_then(|()| body()))
}

fn admit(name: &'static CStr) -> Result {
    // Before any lock: its holder may not exist in a child.
    if FORKED.load(SeqCst) {
        CALLS_IN_CHILDREN.fetch_add(1, SeqCst);
        return Err(Error::NOT_INITIALIZED);
    }
    std::thread::sleep(settings::random_delay(Setting::CallDelayMicros));
    faults::count_call(name)?;
    if IN_CALLBACK.get() {
        CALLS_IN_CALLBACKS.fetch_add(1, SeqCst);
        return Err(Error::NOT_PERMITTED);
    }
    require(!EXITING.load(SeqCst), Error::DEINITIALIZED)?;
    let ready = INITIALIZED.load(SeqCst) || [c"cuInit", c"cuDriverGetVersion"].contains(&name);
    require(ready, Error::NOT_INITIALIZED)
}

extern "C" fn at_exit() {
    EXITING.store(true, SeqCst);
}

driver_calls! {
    fn cuInit(flags: u32) {
        static FIRST: Once = Once::new();
        require(flags == 0, Error::INVALID_VALUE)?;
        require(PLATFORM.gpus > 0, Error::NO_DEVICE)?;
        FIRST.call_once(|| {
            // SAFETY: the handler only stores to an atomic.
            unsafe { libc::atexit(at_exit) };
            INITIALIZED.store(true, SeqCst);
        });
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(PLATFORM.release.cuda_version)
    }
}
