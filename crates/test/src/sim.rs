//! Controls and counters of the simulator. Each panics where it is not loaded.
//!
//! All of them concern the whole process, so a test that sets or counts anything belongs in
//! [`simulated`](crate::simulated). A call's name without its `_v2` stands for all its versions. A name
//! that the simulator lacks is a panic, and so is a code that is not an error in cudarc's `CUresult`.
//!
//! ```
//! use cuheap_test::sim::{self, Memory};
//!
//! cuheap_test::init!();
//!
//! cuheap_test::simulated(|| {
//!     let stream = cudarc::driver::CudaContext::new(0).unwrap().default_stream();
//!     let fault = sim::fail_nth_call_to("cuMemcpyHtoDAsync", 1, 999);
//!     assert!(stream.clone_htod(&[1u8, 2, 3]).is_err());
//!     assert!(fault.fired().is_some());
//!     assert_eq!(sim::usage(Memory::Device).live, 0, "the failed upload leaked");
//! });
//! ```

use std::ffi::{CStr, CString};
use std::time::Duration;

pub use cuheap_sim::abi::{Advice, Memory, Migrations, Place, Prefetch, Usage};
use cuheap_sim::abi::{Controls, Page, Setting};

use crate::loader;

fn controls() -> &'static Controls {
    loader::assert_chosen();
    loader::controls().expect("this process is not on the simulator: use `cuheap_test::simulated`")
}

/// A misspelt name would be counted as never called, and never fail.
fn c_name(name: &str) -> CString {
    assert!(
        loader::is_simulated(name),
        "the simulator has no call named {name:?}"
    );
    CString::new(name).expect("a driver call's name has no zero byte")
}

/// cudarc takes a result as an enum, so a code that its bindings lack would be undefined behaviour.
fn check_code(code: u32) {
    let since = match code {
        1..=8 | 34 | 100..=102 | 200..=202 | 205..=224 | 300..=304 | 400 | 401 | 500 | 600 => 11040,
        700..=705 | 708..=720 | 800..=809 | 900..=911 | 999 => 11040,
        46 => 11070,
        810 | 912 => 11080,
        811 | 812 => 12000,
        225 => 12010,
        402 => 12030,
        913..=915 => 12040,
        226 | 721 | 916 => 12080,
        36 => 13000,
        _ => u32::MAX,
    };
    let is_known = since <= cudarc::driver::sys::CUDA_VERSION;
    assert!(is_known, "{code} is not an error code that cudarc knows");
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
#[derive(Debug)]
pub struct Fault(());

impl Fault {
    fn arm(name: Option<&CStr>, nth: u64, code: u32) -> Self {
        assert!(nth > 0, "calls count from 1");
        check_code(code);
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

/// A call that keeps failing until this is dropped.
#[must_use = "dropping a refusal ends it"]
#[derive(Debug)]
pub struct Refusal(CString);

impl Drop for Refusal {
    fn drop(&mut self) {
        // SAFETY: the name is a C string.
        unsafe { (controls().refuse)(self.0.as_ptr(), 0) };
    }
}

/// Makes every call with this name do nothing and return `code`, as `CUHEAP_SIM_REFUSE` does from
/// the start. Any number of calls may be refused at once.
pub fn refuse(name: &str, code: u32) -> Refusal {
    check_code(code);
    let name = c_name(name);
    // SAFETY: the name is a C string.
    unsafe { (controls().refuse)(name.as_ptr(), code) };
    Refusal(name)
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

fn page_at(address: usize) -> Option<Page> {
    let mut page = Page::default();
    (controls().page)(address, &mut page).then_some(page)
}

/// The page of each part of a managed range, and the length of that part.
#[track_caller]
fn parts(start: usize, bytes: usize) -> Vec<(Page, usize)> {
    let (size, end) = ((controls().page_size)(), start + bytes);
    let (mut parts, mut at) = (Vec::new(), start);
    while at < end {
        let next = end.min((at + 1).next_multiple_of(size));
        parts.push((page_at(at).expect("the range is managed"), next - at));
        at = next;
    }
    parts
}

/// The advice in force at an address, or `None` if it is not managed.
pub fn advice<T: ?Sized>(pointer: *const T) -> Option<Advice> {
    page_at(pointer.addr()).map(|page| page.advice)
}

/// The advice over a managed range, in order, with one entry for each run of pages that agree.
#[track_caller]
pub fn advice_over<T: ?Sized>(start: *const T, bytes: usize) -> Vec<Advice> {
    let parts = parts(start.addr(), bytes);
    let mut advice: Vec<_> = parts.iter().map(|(page, _)| page.advice).collect();
    advice.dedup();
    advice
}

/// Every place that holds any of a managed range: the host first, and then GPUs by ordinal. Pages
/// move when work runs, so wait for it first.
#[track_caller]
pub fn places<T: ?Sized>(start: *const T, bytes: usize) -> Vec<Place> {
    let parts = parts(start.addr(), bytes);
    let copies = parts.iter().fold(0, |all, (page, _)| all | page.copies);
    let all = std::iter::once(Place::Host).chain((0..63).map(Place::Gpu));
    all.filter(|place| copies & place.bit() != 0).collect()
}

/// How many bytes of a managed range are in `place`.
#[track_caller]
pub fn bytes_in<T: ?Sized>(place: Place, start: *const T, bytes: usize) -> usize {
    let parts = parts(start.addr(), bytes);
    let there = parts.iter().filter(|(page, _)| page.is_in(place));
    there.map(|(_, len)| len).sum()
}

/// All the migrations of managed pages so far.
pub fn migrations() -> Migrations {
    (controls().migrations)()
}

/// The migrations that happen during `body`, which should wait for the work that it queues.
pub fn migrations_during(body: impl FnOnce()) -> Migrations {
    let before = migrations();
    body();
    let after = migrations();
    Migrations {
        count: after.count - before.count,
        bytes_to_gpus: after.bytes_to_gpus - before.bytes_to_gpus,
        bytes_to_host: after.bytes_to_host - before.bytes_to_host,
        faulted_bytes: after.faulted_bytes - before.faulted_bytes,
    }
}

/// Moves managed pages as the CPU's reading them would. The simulator cannot see loads and stores.
pub fn note_host_read<T: ?Sized>(start: *const T, bytes: usize) {
    (controls().note_host_access)(start.addr(), bytes, false);
}

/// Moves managed pages as the CPU's writing them would.
pub fn note_host_write<T: ?Sized>(start: *const T, bytes: usize) {
    (controls().note_host_access)(start.addr(), bytes, true);
}

/// Whether this GPU has a live context.
pub fn has_context(gpu: usize) -> bool {
    (controls().has_context)(gpu)
}
