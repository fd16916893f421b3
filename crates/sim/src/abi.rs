//! What the simulator offers beside the driver's calls. `built.rs` has this file too.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;

/// What the stand-in NVRTC gives in place of PTX.
pub const UNCOMPILED: &CStr =
    c"// No PTX: this program went to the simulator's stand-in for NVRTC.";

/// The type of the exported symbol `SIM_CONTROLS`. A null name stands for every call.
#[repr(C)]
pub struct Controls {
    pub set: extern "C" fn(Setting, u64),
    pub fail_call: unsafe extern "C" fn(name: *const c_char, nth: u64, code: u32),
    /// Disarms the fault, and returns the name of the call that it hit, or null.
    pub take_fault: extern "C" fn() -> *const c_char,
    /// Makes every call with this name fail with `code`, or work again for 0.
    pub refuse: unsafe extern "C" fn(name: *const c_char, code: u32),
    pub calls: unsafe extern "C" fn(name: *const c_char) -> u64,
    pub calls_in_callbacks: extern "C" fn() -> u64,
    pub calls_in_forked_children: extern "C" fn() -> u64,
    pub violations: extern "C" fn() -> u64,
    pub usage: extern "C" fn(Memory) -> Usage,
    pub prefetch: extern "C" fn(index: usize, &mut Prefetch) -> bool,
    pub page_size: extern "C" fn() -> usize,
    /// False if the address is not managed.
    pub page: extern "C" fn(address: usize, &mut Page) -> bool,
    pub migrations: extern "C" fn() -> Migrations,
    pub note_host_access: extern "C" fn(address: usize, bytes: usize, write: bool),
    pub has_context: extern "C" fn(gpu: usize) -> bool,
    pub register_kernel: unsafe extern "C" fn(name: Text<'_>, *const Declared, usize, HostKernel),
}

/// A number that shapes the simulated platform.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Setting {
    DeviceBytes,
    MaxPinBytes,
    PinDelayMicros,
    JitterMicros,
    Seed,
    CallDelayMicros,
}

/// The sorts of memory that the driver knows.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// From `cuMemAlloc` or a pool.
    Device,
    /// From `cuMemAllocManaged`.
    Managed,
    /// From `cuMemHostAlloc`.
    HostAllocated,
    /// Pinned by `cuMemHostRegister`.
    Registered,
}

/// How much of one sort of memory the program holds.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Bytes held now. Freed blocks that a pool keeps do not count.
    pub bytes: usize,
    /// The most that `bytes` has been.
    pub peak_bytes: usize,
    /// Allocations held now.
    pub live: usize,
    /// Allocations ever made.
    pub total: usize,
}

/// Where managed pages are, or are sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// No place in particular.
    #[default]
    Unset,
    /// The CPU's memory.
    Host,
    /// The GPU with this ordinal.
    Gpu(usize),
}

impl Place {
    /// Its bit in `Page::copies`.
    #[doc(hidden)]
    pub fn bit(self) -> u64 {
        match self {
            Self::Unset => 0,
            Self::Host => 1,
            Self::Gpu(gpu) => 2 << gpu,
        }
    }
}

/// What the driver knows of one managed page.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Page {
    /// The places that hold it. Only a page that is mostly read can be in several.
    pub copies: u64,
    pub advice: Advice,
}

impl Page {
    pub fn is_in(&self, place: Place) -> bool {
        self.copies & place.bit() != 0
    }
}

/// How far managed pages have travelled. A second copy of a mostly read page counts as a move.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Migrations {
    /// The runs of neighbouring pages that one prefetch or access moved.
    pub count: usize,
    /// The bytes, in whole pages, that arrived on any GPU.
    pub bytes_to_gpus: usize,
    /// The bytes that arrived on the host.
    pub bytes_to_host: usize,
    /// The part of both that an access moved, and not a prefetch.
    pub faulted_bytes: usize,
}

/// One accepted prefetch call.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prefetch {
    /// The first byte, as given.
    pub address: usize,
    /// The length, as given.
    pub bytes: usize,
    /// The destination.
    pub to: Place,
}

/// The advice in force on a managed page.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Advice {
    /// Whether it is marked as mostly read.
    pub read_mostly: bool,
    /// Its preferred location.
    pub preferred: Place,
    /// Whether it is marked as accessed by the CPU.
    pub accessed_by_host: bool,
    /// Bit `n` is set if it is marked as accessed by GPU `n`.
    pub accessed_by_gpus: u64,
}

/// A `&str` with a fixed layout.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Text<'a>(*const u8, usize, PhantomData<&'a str>);

impl<'a> Text<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(text.as_ptr(), text.len(), PhantomData)
    }

    pub fn get(self) -> &'a str {
        // SAFETY: these are the parts of a `&'a str`.
        unsafe { str::from_utf8_unchecked(std::slice::from_raw_parts(self.0, self.1)) }
    }
}

/// What a parameter holds, as far as PTX tells.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    /// Also a pointer.
    Integer,
    Float,
    /// A struct, or bits of no stated type.
    Bytes,
    /// An argument of a closure that the simulator supplies itself.
    NoParameter,
}

/// One argument of a closure.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Declared {
    pub size: usize,
    pub alignment: usize,
    pub sort: Sort,
    pub type_name: Text<'static>,
}

/// What stands in for a kernel.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct HostKernel {
    /// Does the work of a whole grid, and returns a driver error code or 0.
    pub run: unsafe extern "C" fn(data: usize, &Launch) -> u32,
    pub data: usize,
}

/// What lies at an address.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Found {
    Nothing,
    /// Pinned or managed memory.
    HostVisible,
    /// Device memory, with this many bytes up to the end of its allocation.
    Device(#[allow(dead_code, reason = "the closure reads it")] usize),
}

/// A running kernel's view of the GPU.
#[repr(C)]
pub struct Launch<'a> {
    pub name: Text<'a>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// The arguments end to end, without padding.
    pub arguments: *const u8,
    pub argument_bytes: usize,
    /// Where the CPU finds a range that the kernel may use, or null. Valid until the kernel
    /// returns.
    pub resolve: extern "C" fn(&Launch, address: u64, bytes: usize, write: bool) -> *mut u8,
    pub find: extern "C" fn(address: u64) -> Found,
    /// The simulator's own, for `resolve`.
    pub private: *const c_void,
}
