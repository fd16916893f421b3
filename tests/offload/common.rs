//! The heap, the policies and the kernels that these tests share.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::time::Duration;

use cuheap::bytemuck::Pod;
use cuheap::clause::{copy_in, copy_out};
use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{Error, ErrorKind, Heap, Input, Linked, Output, Queue, Result};
use cuheap_support::{isolated, kernels, managed_allowed, skip};

/// A driver-visible heap; `Heap::new()` if `TEST_TWINS` is set; the system's if `TEST_SYSTEM` is.
struct EitherHeap;

impl EitherHeap {
    fn chosen(&self) -> &'static (dyn GlobalAlloc + Sync) {
        // SAFETY: the tests give cudarc's copies no host memory, and set no stream callbacks.
        static VISIBLE: Heap = unsafe { Heap::driver_visible() };
        static TWINS: Heap = Heap::new();
        static CHOSEN: LazyLock<&(dyn GlobalAlloc + Sync)> = LazyLock::new(|| {
            // SAFETY: nothing changes the environment. `env::var` would allocate.
            let is_set = |name: &CStr| !unsafe { libc::getenv(name.as_ptr()) }.is_null();
            match (is_set(c"TEST_SYSTEM"), is_set(c"TEST_TWINS")) {
                (true, _) => &System,
                (_, true) => &TWINS,
                _ => &VISIBLE,
            }
        });
        *CHOSEN
    }
}

// SAFETY: every call goes to the same heap.
unsafe impl GlobalAlloc for EitherHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's layout has a size, which is all that the heap asks.
        unsafe { self.chosen().alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the choice never changes, so the caller's live block and its layout are this heap's.
        unsafe { self.chosen().dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the block is this heap's, since the choice never changes, and the caller has checked the size.
        unsafe { self.chosen().realloc(block, layout, size) }
    }
}

#[global_allocator]
static HEAP: EitherHeap = EitherHeap;

pub type Variables = &'static [(&'static str, &'static str)];

pub const PLAIN: Variables = &[("CUHEAP_POLICY", "nomanaged")];
pub const PINNED: Variables = &[("CUHEAP_POLICY", "pinned")];
pub const TWINS: Variables = &[("CUHEAP_POLICY", "pinned"), ("TEST_TWINS", "1")];
pub const MANAGED: Variables = &[("CUHEAP_POLICY", "managed")];
pub const STRICT: Variables = &[("CUHEAP_POLICY", "managed"), ("CUHEAP_STRICT", "1")];
/// A heap whose every block a kernel can reach, with no managed memory.
pub const ALL_PINNED: Variables = &[PINNED[0], ("CUHEAP_MIN_SIZE", "0")];
/// Host and mirror are compared, in release builds too.
pub const COMPARED: Variables = &[PLAIN[0], STRICT[1]];
pub const SIMULATED: Variables = &[("CUHEAP_SIM", "1")];

/// The settings under which heap data needs a mirror.
pub const SEPARATE: &[Variables] = &[PLAIN, PINNED, TWINS, STRICT];
pub const EVERY_POLICY: &[Variables] = &[PLAIN, PINNED, TWINS, STRICT, MANAGED];

/// Those of `settings` that may run here.
pub fn allowed(settings: &[Variables]) -> impl Iterator<Item = Variables> {
    let has_managed = managed_allowed() && cuheap::settings().managed_limit() != Some(0);
    settings.iter().copied().filter(move |variables| {
        let is_allowed = has_managed || !variables.contains(&MANAGED[0]);
        if !is_allowed {
            skip("needs managed memory");
        }
        is_allowed
    })
}

/// Runs `body` in a process of its own under each of `settings`.
#[track_caller]
pub fn under(settings: &[Variables], body: impl Fn(&Queue) -> Result<()>) {
    for variables in allowed(settings) {
        isolated(variables, || {
            body(&queue()).unwrap();
            if cuheap_support::on_simulator() {
                assert_eq!(cuheap_support::sim::violations(), 0);
            }
        });
    }
}

/// Runs `body` in a forked child, which then exits as a program does.
pub fn in_forked_child(body: impl FnOnce()) {
    // SAFETY: the child never returns to the test harness.
    let child = unsafe { libc::fork() };
    if child == 0 {
        std::process::exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
    }
    let mut status = 0;
    // SAFETY: `status` is valid for writing.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child failed");
}

/// A queue whose kernels are loaded, so that no later launch waits for that.
pub fn queue() -> Queue {
    let queue = Queue::open(0).unwrap();
    kernels::load(queue.context(), "spin");
    queue
}

/// `data`, entered with an upload.
#[track_caller]
pub fn entered<T: Pod>(queue: &Queue, data: Vec<T>) -> Result<Vec<T>> {
    queue.enter(copy_in(&data)).map(|()| data)
}

/// `data`, after an exit with a download.
#[track_caller]
pub fn exited<T: Pod>(queue: &Queue, mut data: Vec<T>) -> Result<Vec<T>> {
    queue.exit(copy_out(&mut data)).map(|()| data)
}

pub const GRID: LaunchConfig = LaunchConfig {
    grid_dim: (32, 1, 1),
    block_dim: (128, 1, 1),
    shared_mem_bytes: 0,
};

/// Long enough that the host is sure to get ahead of the stream.
pub const A_WHILE: Duration = Duration::from_millis(100);
/// Outlasts the test, whose process then exits.
pub const FOR_EVER: Duration = Duration::from_secs(5);

pub fn stall(queue: &Queue, time: Duration) {
    kernels::stall(queue.stream(), time);
}

/// `data[..len] += value`.
#[track_caller]
pub fn add(queue: &Queue, data: &mut (impl Output + ?Sized), len: usize, value: u32) -> Result<()> {
    let kernel = kernels::load(queue.context(), "add_u32");
    // SAFETY: the tests pass at least `len` of `u32`.
    unsafe {
        queue
            .launch(&kernel)
            .arg(len)
            .arg(value)
            .read_write(data)
            .run(GRID)
    }
}

/// `data[..len] = value`, where `len` is all of it.
#[track_caller]
pub fn fill(
    queue: &Queue,
    data: &mut (impl Output + ?Sized),
    len: usize,
    value: u32,
) -> Result<()> {
    let kernel = kernels::load(queue.context(), "fill_u32");
    // SAFETY: the tests pass `len` of `u32`.
    unsafe {
        queue
            .launch(&kernel)
            .arg(len)
            .arg(value)
            .write(data)
            .run(GRID)
    }
}

/// Queues `total[0] =` the sum of `data[..len]`, as the GPU sees it.
#[track_caller]
pub fn sum_into(
    queue: &Queue,
    data: &(impl Input + ?Sized),
    len: usize,
    total: &mut impl Output,
) -> Result<()> {
    let kernel = kernels::load(queue.context(), "sum_powers_i32");
    // SAFETY: the tests pass at least `len` of `u32`, and one `u64`.
    unsafe {
        queue
            .launch(&kernel)
            .arg(len)
            .arg(1u32)
            .read(data)
            .write(total)
            .run(GRID)
    }
}

/// The sum of `data`, as the GPU sees it.
#[track_caller]
pub fn sum(queue: &Queue, data: &[u32]) -> Result<u64> {
    let mut total = [0u64];
    sum_into(queue, data, data.len(), &mut total).map(|()| total[0])
}

/// The structured and dynamic counts of the mapping that holds `data`.
pub fn counts<T>(queue: &Queue, data: &[T]) -> Option<(usize, usize)> {
    let mut mappings = queue.mappings().into_iter();
    let mapping = mappings.find(|mapping| mapping.host.contains(&data.as_ptr().addr()))?;
    Some((mapping.structured, mapping.dynamic))
}

/// Checks that `outcome` is an error of `kind` whose message has all of `words`.
#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, Error>, kind: ErrorKind, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}

/// A range as errors show it.
pub fn shown<T>(data: &[T]) -> String {
    let range = data.as_ptr_range();
    format!("{:p}..{:p}", range.start, range.end)
}

pub const LITTLE_MANAGED: Variables = &[MANAGED[0], ("CUHEAP_MANAGED_LIMIT", "64M")];
/// More elements of four bytes than `LITTLE_MANAGED` has room for.
pub const OVER_THE_LIMIT: usize = 17 << 20;

/// `sums[i] =` the sum of the `Vec<f32>` at `rows[i]`.
#[track_caller]
pub fn sum_rows(queue: &Queue, rows: &(impl Linked + ?Sized), sums: &mut [f32]) -> Result<()> {
    let kernel = kernels::load(queue.context(), "sum_rows_f32");
    let mut launch = queue.launch(&kernel);
    launch.arg(sums.len()).arg(kernels::vec_layout());
    // SAFETY: the tests pass a `Vec<f32>` for each sum, and the launch refuses those out of reach.
    unsafe { launch.read_linked(rows).write(sums).run(GRID) }
}

/// Row `i` has `i` twos.
pub fn triangle() -> Vec<Vec<f32>> {
    (0..100).map(|len| vec![2.0; len]).collect()
}
