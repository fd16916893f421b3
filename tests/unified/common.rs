//! The kernels and counters that these tests share.

use std::ops::Range;

use cuheap::cudarc::driver::LaunchConfig;
use cuheap::info::{TransferStats, UnifiedStats};
use cuheap::{Input, Output, Queue, Result, Unified};
use cuheap_support::{isolated, kernels, on_simulator, sim};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub const GRID: LaunchConfig = LaunchConfig {
    grid_dim: (32, 1, 1),
    block_dim: (128, 1, 1),
    shared_mem_bytes: 0,
};

/// A queue whose kernels are loaded, so that no later launch waits for that.
pub fn queue(ordinal: usize) -> Queue {
    let queue = Queue::open(ordinal).unwrap();
    kernels::load(queue.context(), "spin");
    queue
}

/// Runs `body` in a process of its own, since the counters and the limit are the process's.
#[track_caller]
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce(&Queue) -> Result<()>) {
    isolated(variables, || {
        body(&queue(0)).unwrap();
        if on_simulator() {
            assert_eq!(sim::violations(), 0);
        }
    });
}

/// As [`alone`], under this device limit.
#[track_caller]
pub fn limited(limit: &str, body: impl FnOnce(&Queue) -> Result<()>) {
    alone(&[("CUHEAP_DEVICE_LIMIT", limit)], body);
}

/// What the counters gained during `body`, and what is resident after it.
pub fn moved(body: impl FnOnce() -> Result<()>) -> UnifiedStats {
    let before = cuheap::stats().unified();
    body().unwrap();
    let mut gain = cuheap::stats().unified();
    let subtract = |now: &mut TransferStats, then: TransferStats| {
        now.calls -= then.calls;
        now.bytes -= then.bytes;
    };
    subtract(&mut gain.uploaded, before.uploaded);
    subtract(&mut gain.fetched_ahead, before.fetched_ahead);
    subtract(&mut gain.downloaded, before.downloaded);
    subtract(&mut gain.written_back, before.written_back);
    subtract(&mut gain.evicted, before.evicted);
    gain
}

/// The bytes that went up and down during `body`.
pub fn bytes_moved(body: impl FnOnce() -> Result<()>) -> (usize, usize) {
    let moved = moved(body);
    (
        moved.uploaded.bytes as usize,
        moved.downloaded.bytes as usize,
    )
}

/// As [`bytes_moved`], for host accesses.
pub fn host_moves(body: impl FnOnce()) -> (usize, usize) {
    bytes_moved(|| {
        body();
        Ok(())
    })
}

/// The numbers of `range`.
pub fn counting(range: Range<usize>) -> Vec<u32> {
    range.map(|number| number as u32).collect()
}

/// `data[..len] += value`.
#[track_caller]
pub fn add(queue: &Queue, data: &mut impl Output, len: usize, value: u32) -> Result<()> {
    let kernel = kernels::load(queue.context(), "add_u32");
    // SAFETY: the tests pass at least `len` of `u32`.
    unsafe {
        (queue.launch(&kernel).arg(len).arg(value))
            .read_write(data)
            .run(GRID)
    }
}

/// `data[..len] = value`, where `len` is all of it.
#[track_caller]
pub fn fill(queue: &Queue, data: &mut impl Output, len: usize, value: u32) -> Result<()> {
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

/// `y[..len] += x[..len]`.
#[track_caller]
pub fn accumulate(queue: &Queue, x: &impl Input, y: &mut impl Output, len: usize) -> Result<()> {
    let kernel = kernels::load(queue.context(), "accumulate_u32");
    // SAFETY: the tests pass at least `len` of `u32` in each.
    unsafe {
        queue
            .launch(&kernel)
            .arg(len)
            .read(x)
            .read_write(y)
            .run(GRID)
    }
}

/// `len` elements of `value` that only the GPU has.
pub fn on_gpu(queue: &Queue, len: usize, value: u32) -> Result<Unified<[u32]>> {
    let mut data = Unified::zeroed(len);
    fill(queue, &mut data, len, value).map(|()| data)
}
