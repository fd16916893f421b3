//! Controls and counters of the simulator. Each panics where it is not loaded.
//!
//! All of them concern the whole process, so a test that sets or counts anything belongs in
//! [`isolated`](crate::isolated). A call's name without its `_v2` stands for all its versions.

use std::ffi::{CStr, CString};
use std::time::Duration;

pub use crate::abi::{Advice, Memory, Place, Prefetch, Usage};
use crate::abi::{Controls, Setting};

fn controls() -> &'static Controls {
    crate::loader::CONTROLS
        .get()
        .expect("the simulator is not loaded: check on_simulator() first")
}

fn c_name(name: &str) -> CString {
    CString::new(name).expect("a driver call's name has no zero byte")
}

/// Gives each GPU this much memory.
pub fn set_device_bytes(bytes: usize) {
    (controls().set)(Setting::DeviceBytes, bytes as u64);
}

/// Makes each larger registration or `cuMemHostAlloc` fail with error 2.
pub fn refuse_pins_above(bytes: usize) {
    (controls().set)(Setting::MaxPinBytes, bytes as u64);
}

/// Makes each registration or `cuMemHostAlloc` take this long.
pub fn set_pin_delay(delay: Duration) {
    (controls().set)(Setting::PinDelayMicros, delay.as_micros() as u64);
}

/// Delays each stream operation by a random time of up to `longest`.
pub fn set_jitter(seed: u64, longest: Duration) {
    (controls().set)(Setting::Seed, seed);
    (controls().set)(Setting::JitterMicros, longest.as_micros() as u64);
}

/// Delays each driver call by a random time of up to `longest`. The calls of two threads then
/// interleave even on one core.
pub fn set_call_delay(longest: Duration) {
    (controls().set)(Setting::CallDelayMicros, longest.as_micros() as u64);
}

/// A failure that is waiting for its call. There is one at a time, and dropping it disarms it.
#[must_use = "dropping a fault disarms it"]
pub struct Fault(());

impl Fault {
    fn arm(name: Option<&CStr>, nth: u64, code: u32) -> Self {
        assert!(
            nth > 0 && code > 0,
            "calls count from 1, and code 0 is success"
        );
        // SAFETY: the name is null or a C string.
        unsafe { (controls().fail_call)(name.map_or(std::ptr::null(), CStr::as_ptr), nth, code) };
        Self(())
    }

    /// Disarms it, and returns the name of the call that failed, if one did.
    pub fn fired(self) -> Option<&'static str> {
        let name = (controls().take_fault)();
        // SAFETY: the simulator gives null or a static C string.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
        Some(name.to_str().expect("an ASCII name"))
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        (controls().take_fault)();
    }
}

/// Makes the `nth` driver call from now (1 is the next), on any thread, do nothing and return
/// `code`. A sticky code such as 700 also poisons every context.
pub fn fail_nth_call(nth: u64, code: u32) -> Fault {
    Fault::arm(None, nth, code)
}

/// Like [`fail_nth_call`], counting only the calls with this name.
pub fn fail_nth_call_to(name: &str, nth: u64, code: u32) -> Fault {
    Fault::arm(Some(&c_name(name)), nth, code)
}

/// How many driver calls this process has made.
pub fn total_calls() -> u64 {
    // SAFETY: null stands for every call.
    unsafe { (controls().calls)(std::ptr::null()) }
}

/// How many calls with this name this process has made.
pub fn calls(name: &str) -> u64 {
    // SAFETY: the name is a C string.
    unsafe { (controls().calls)(c_name(name).as_ptr()) }
}

/// How many driver calls stream callbacks have made. Each failed with error 800.
pub fn calls_in_callbacks() -> u64 {
    (controls().calls_in_callbacks)()
}

/// How many driver calls all forked children have made; each failed with error 3. Parent and child
/// see the same count, and it is the one counter that a child may read.
pub fn calls_in_forked_children() -> u64 {
    (controls().calls_in_forked_children)()
}

/// How often memory was freed or unregistered under queued work, or unmapped while registered. Each
/// time also gets a line on stderr.
pub fn violations() -> u64 {
    (controls().violations)()
}

/// How much of one sort of memory the process holds.
pub fn usage(memory: Memory) -> Usage {
    (controls().usage)(memory)
}

/// The bytes that are registered or come from `cuMemHostAlloc`.
pub fn pinned_bytes() -> usize {
    usage(Memory::Registered).bytes + usage(Memory::HostAllocated).bytes
}

/// Every prefetch so far, oldest first.
pub fn prefetches() -> Vec<Prefetch> {
    let entry = |index| {
        let mut prefetch = Prefetch::default();
        (controls().prefetch)(index, &mut prefetch).then_some(prefetch)
    };
    (0..).map_while(entry).collect()
}

/// The advice in force at an address, or `None` if it is not managed.
pub fn advice<T: ?Sized>(pointer: *const T) -> Option<Advice> {
    let mut advice = Advice::default();
    (controls().advice)(pointer.addr(), &mut advice).then_some(advice)
}

/// Whether this GPU has a live context.
pub fn has_context(gpu: usize) -> bool {
    (controls().has_context)(gpu)
}
