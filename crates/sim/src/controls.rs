//! The table through which tests steer and inspect the simulator.

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::{
    Controls, Declared, HostKernel, Memory, Migrations, Page, Place, Prefetch, Text, Usage,
};
use crate::error::Error;
use crate::{entry, faults, memory, settings, state, work};

#[unsafe(no_mangle)]
static SIM_CONTROLS: Controls = Controls {
    set: settings::set,
    fail_call,
    take_fault,
    refuse,
    calls,
    calls_in_callbacks,
    calls_in_forked_children,
    violations,
    usage,
    prefetch,
    page_size,
    page,
    migrations,
    note_host_access,
    has_context,
    register_kernel,
};

/// # Safety
/// `name` is null or a C string.
unsafe fn optional<'a>(name: *const c_char) -> Option<&'a CStr> {
    // SAFETY: it is not null, so the caller has given a C string.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })
}

unsafe extern "C" fn fail_call(name: *const c_char, nth: u64, code: u32) {
    // SAFETY: names in `Controls` are null or C strings.
    faults::arm(unsafe { optional(name) }, nth, Error(code));
}

extern "C" fn take_fault() -> *const c_char {
    faults::disarm().map_or(std::ptr::null(), CStr::as_ptr)
}

unsafe extern "C" fn refuse(name: *const c_char, code: u32) {
    // SAFETY: a refused call's name is a C string.
    faults::refuse(unsafe { CStr::from_ptr(name) }, Error::check(code).err());
}

unsafe extern "C" fn calls(name: *const c_char) -> u64 {
    // SAFETY: names in `Controls` are null or C strings.
    faults::calls(unsafe { optional(name) })
}

extern "C" fn calls_in_callbacks() -> u64 {
    entry::CALLS_IN_CALLBACKS.load(SeqCst)
}

extern "C" fn calls_in_forked_children() -> u64 {
    entry::CALLS_IN_CHILDREN.load(SeqCst)
}

extern "C" fn violations() -> u64 {
    faults::VIOLATIONS.load(SeqCst)
}

extern "C" fn usage(memory: Memory) -> Usage {
    state::lock().memory.usage(memory)
}

extern "C" fn prefetch(index: usize, out: &mut Prefetch) -> bool {
    state::lock()
        .prefetches
        .get(index)
        .map(|found| *out = *found)
        .is_some()
}

extern "C" fn page_size() -> usize {
    memory::page_size()
}

extern "C" fn page(address: usize, out: &mut Page) -> bool {
    let memory = &mut state::lock().memory;
    let page = memory.placement.pages(address, 1).first().copied();
    page.map(|page| *out = page).is_some() && memory.find(address).is_some()
}

extern "C" fn migrations() -> Migrations {
    state::lock().memory.placement.migrations
}

extern "C" fn note_host_access(address: usize, bytes: usize, write: bool) {
    (state::lock().memory.placement).access(address, bytes, Place::Host, write);
}

extern "C" fn has_context(gpu: usize) -> bool {
    state::lock()
        .contexts
        .values()
        .any(|context| context.gpu == gpu)
}

unsafe extern "C" fn register_kernel(
    name: Text,
    declared: *const Declared,
    count: usize,
    kernel: HostKernel,
) {
    // SAFETY: the caller gives the parts of a slice.
    let declared = unsafe { std::slice::from_raw_parts(declared, count) };
    work::register_kernel(name.get(), declared, kernel);
}
