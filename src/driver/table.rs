//! The driver's entry points. Results are integers, because a newer driver has newer codes.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::Refusal;
use crate::error::DriverFailure;

/// A context or a stream.
pub(super) type Handle = *mut c_void;

/// `CUmemLocation`.
#[repr(C)]
pub(super) struct Location {
    pub kind: c_uint,
    pub id: c_int,
}

macro_rules! table {
    (
        required { $($name:ident = $symbol:literal ($($argument:ty),*);)* }
        optional { $($extra:ident = $extra_symbol:literal ($($extra_argument:ty),*);)* }
    ) => {
        pub(super) struct EntryPoints {
            /// The process that loaded it.
            pub loaded_by: u32,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> u32,)*
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> u32>,)*
        }

        impl EntryPoints {
            fn resolve(library: Handle) -> Result<Self, Refusal> {
                // SAFETY: each symbol has the signature that cuda.h declares for it.
                unsafe {
                    Ok(Self {
                        loaded_by: std::process::id(),
                        $($name: symbol(library, $symbol).ok_or(Refusal::MissingSymbol($symbol))?,)*
                        $($extra: symbol(library, $extra_symbol),)*
                    })
                }
            }
        }
    };
}

table! {
    required {
        init = c"cuInit"(c_uint);
        device_count = c"cuDeviceGetCount"(*mut c_int);
        device = c"cuDeviceGet"(*mut c_int, c_int);
        device_attribute = c"cuDeviceGetAttribute"(*mut c_int, c_uint, c_int);
        primary_retain = c"cuDevicePrimaryCtxRetain"(*mut Handle, c_int);
        primary_state = c"cuDevicePrimaryCtxGetState"(c_int, *mut c_uint, *mut c_int);
        current_device = c"cuCtxGetDevice"(*mut c_int);
        push_context = c"cuCtxPushCurrent_v2"(Handle);
        pop_context = c"cuCtxPopCurrent_v2"(*mut Handle);
        exchange_capture_mode = c"cuThreadExchangeStreamCaptureMode"(*mut c_uint);
        register = c"cuMemHostRegister_v2"(*mut c_void, usize, c_uint);
        unregister = c"cuMemHostUnregister"(*mut c_void);
        device_pointer = c"cuMemHostGetDevicePointer_v2"(*mut u64, *mut c_void, c_uint);
        pointer_attributes = c"cuPointerGetAttributes"(c_uint, *mut c_uint, *mut *mut c_void, u64);
        alloc_managed = c"cuMemAllocManaged"(*mut u64, usize, c_uint);
        free = c"cuMemFree_v2"(u64);
        memory_info = c"cuMemGetInfo_v2"(*mut usize, *mut usize);
    }
    optional {
        version = c"cuDriverGetVersion"(*mut c_int);
        pci_bus_id = c"cuDeviceGetPCIBusId"(*mut c_char, c_int, c_int);
        elapsed_v1 = c"cuEventElapsedTime"(*mut f32, Handle, Handle);
        elapsed_v2 = c"cuEventElapsedTime_v2"(*mut f32, Handle, Handle);
        parameter_info = c"cuFuncGetParamInfo"(Handle, usize, *mut usize, *mut usize);
        advise_v1 = c"cuMemAdvise"(u64, usize, c_uint, c_int);
        advise_v2 = c"cuMemAdvise_v2"(u64, usize, c_uint, Location);
        prefetch_v1 = c"cuMemPrefetchAsync"(u64, usize, c_int, Handle);
        prefetch_v2 = c"cuMemPrefetchAsync_v2"(u64, usize, Location, c_uint, Handle);
    }
}

/// # Safety
/// `F` is the type of the function called `name` in `library`, a handle from `dlopen`.
unsafe fn symbol<F>(library: Handle, name: &CStr) -> Option<F> {
    // SAFETY: the handle is open, and a function pointer of type `F` is the address that `dlsym` gives.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

static TABLE: OnceLock<Result<EntryPoints, Refusal>> = OnceLock::new();

impl EntryPoints {
    /// Loads the library, and calls nothing in it.
    #[inline]
    pub fn get() -> Result<&'static Self, Refusal> {
        let loaded = TABLE.get().unwrap_or_else(|| {
            // Outside the cell: a thread that holds the loader's lock may be waiting on it.
            let table = Self::load();
            TABLE.get_or_init(|| table)
        });
        loaded.as_ref().map_err(|refusal| *refusal)
    }

    #[cold]
    fn load() -> Result<Self, Refusal> {
        Self::resolve(open_library(0).ok_or(Refusal::NoLibrary)?)
    }
}

/// Built for CUDA 13, cudarc knows only `cuEventElapsedTime_v2`, and panics on drivers before 570.
pub(crate) fn elapsed_time() -> Option<unsafe extern "C" fn(*mut f32, Handle, Handle) -> u32> {
    let table = EntryPoints::get().ok()?;
    table.elapsed_v2.or(table.elapsed_v1)
}

/// `cuFuncGetParamInfo`, which came with CUDA 12.4. cudarc would panic on a driver that lacks it.
pub(crate) fn parameter_info()
-> Option<unsafe extern "C" fn(Handle, usize, *mut usize, *mut usize) -> u32> {
    EntryPoints::get().ok()?.parameter_info
}

/// Whether anyone in this process has loaded the driver.
pub(super) fn is_loaded() -> bool {
    open_library(libc::RTLD_NOLOAD).is_some()
}

/// Tries the names in cudarc's order, so that both find the same library.
fn open_library(flags: c_int) -> Option<Handle> {
    [c"libcuda.so", c"libcuda.so.1"]
        .into_iter()
        // SAFETY: the driver's initialisers are sound to run at any time.
        .map(|name| unsafe { libc::dlopen(name.as_ptr(), flags | libc::RTLD_LAZY) })
        .find(|library| !library.is_null())
}

/// Turns the result of the driver's function `call` into ours.
pub(super) fn check(call: &'static str, code: u32) -> Result<(), Refusal> {
    match code {
        0 => Ok(()),
        _ => Err(Refusal::Driver(DriverFailure { call, code })),
    }
}
