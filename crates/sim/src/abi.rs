//! What the simulator offers beside the driver's calls. `cuheap-support` compiles this file too.

use std::ffi::{c_char, c_void};

/// The type of the exported symbol `SIM_CONTROLS`. A null name stands for every call.
#[repr(C)]
pub struct Controls {
    pub set: extern "C" fn(Setting, u64),
    pub fail_call: unsafe extern "C" fn(name: *const c_char, nth: u64, code: u32),
    /// Disarms the fault, and returns the name of the call that it hit, or null.
    pub take_fault: extern "C" fn() -> *const c_char,
    pub calls: unsafe extern "C" fn(name: *const c_char) -> u64,
    pub calls_in_callbacks: extern "C" fn() -> u64,
    pub calls_in_forked_children: extern "C" fn() -> u64,
    pub violations: extern "C" fn() -> u64,
    pub usage: extern "C" fn(Memory) -> Usage,
    pub prefetch: extern "C" fn(index: usize, &mut Prefetch) -> bool,
    pub advice: extern "C" fn(address: usize, &mut Advice) -> bool,
    pub has_context: extern "C" fn(gpu: usize) -> bool,
    pub register_kernel: unsafe extern "C" fn(name: *const c_char, HostKernel),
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

/// Where managed pages are sent.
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

/// Does the work of a whole grid, and returns a driver error code or 0.
pub type HostKernel = extern "C" fn(&Launch) -> u32;

/// A running kernel's view of the GPU.
#[repr(C)]
pub struct Launch {
    pub blocks: u64,
    /// The arguments end to end, without padding.
    pub arguments: *const u8,
    pub argument_bytes: usize,
    /// Where the CPU finds a range that the kernel may use, or null. Valid until the kernel
    /// returns.
    pub resolve: extern "C" fn(&Launch, address: u64, bytes: usize, write: bool) -> *mut u8,
    /// The simulator's own, for `resolve`.
    pub private: *const c_void,
}
