//! What the host's accesses to a buffer cost, after a kernel and once the buffer is current.

use std::arch::asm;
use std::hint::black_box;
use std::ops::{Index, IndexMut, Range};
use std::time::Instant;

use anyhow::{Result, ensure};
use cuheap::Unified;
use cuheap::bytemuck::cast_slice_mut;
use cuheap::cudarc::driver::{CudaFunction, CudaSlice, PushKernelArg};
use cuheap_support::kernels;
use rayon::prelude::*;

use super::GRID;
use crate::gpu::raw::HostAlloc;
use crate::gpu::{Gpu, system_bytes};
use crate::harness::timing::{Effort, medians, timed};
use crate::harness::{GIB, MIB, Row, Target, Unit, Worker, scaled};

const HALF_AS_LONG_AGAIN: Target = Target::Within(1.5);

pub fn measure(worker: &Worker, gpu: &Gpu) {
    worker.case("first read of 256 MiB", |name| first_read(gpu, name));
    worker.case("one element of 1 GiB", |name| one_element(gpu, name));
    worker.case("halo exchange on 1 GiB", |name| halos(gpu, name));
    worker.case("every element of 4 MiB", |name| every_element(gpu, name));
}

/// The kernel has finished before the clock starts.
fn first_read(gpu: &Gpu, name: &str) -> Result<Vec<Row>> {
    const BUFFERS: [&str; 3] = ["read before", "new from zeroed", "new from a Vec"];
    let (queue, stream, size) = (&gpu.queue, &gpu.stream, scaled(256 * MIB));
    let len = size / size_of::<u32>();
    let fill = kernels::load(queue.context(), "fill_u32");
    let (mut kept, mut vec) = (Unified::<[u32]>::zeroed(len), vec![1u32; len]);
    let (mut source, mut pinned) = (stream.alloc_zeros(size)?, HostAlloc::new(size)?);
    gpu.randomize(&mut source)?;
    let [ours @ .., raw] = medians::<4>(Effort::THOROUGH, |run| {
        let read = |buffer: &mut Unified<[u32]>| {
            let value = fastrand::u32(..);
            let mut launch = queue.launch(&fill);
            // SAFETY: the kernel takes these, and writes all `len` elements.
            unsafe { launch.arg(len).arg(value).write(buffer).run(GRID) }?;
            queue.synchronize()?;
            let (all, time) = timed(|| buffer.try_read())?;
            ensure!(
                !run.checked || all.par_iter().all(|&element| element == value),
                "WRONG RESULT"
            );
            Ok(time)
        };
        match run.entrant {
            0 => read(&mut kept),
            1 => read(&mut Unified::zeroed(len)),
            2 => {
                let mut buffer = Unified::from(std::mem::take(&mut vec));
                let time = read(&mut buffer);
                vec = buffer.into_vec();
                time
            }
            _ => {
                let ((), time) = timed(|| {
                    stream.memcpy_dtoh(&source, &mut pinned[..])?;
                    stream.synchronize()
                })?;
                if run.checked {
                    gpu.check(&pinned[..], &source)?;
                }
                Ok(time)
            }
        }
    })?;
    let row = |(buffer, ours)| {
        Row::new(
            format!("{name}, {buffer}"),
            Unit::Moving(size),
            ours,
            ("raw pinned", raw),
            Target::Times(0.9),
        )
    };
    Ok(BUFFERS.into_iter().zip(ours).map(row).collect())
}

/// 1 GiB of counters as a `Unified` buffer, and the same as a cudarc slice.
struct Counters<'a> {
    gpu: &'a Gpu,
    add: CudaFunction,
    ours: Unified<[u32]>,
    peers: CudaSlice<u32>,
}

impl<'a> Counters<'a> {
    fn new(gpu: &'a Gpu) -> Result<Self> {
        let len = scaled(GIB) / size_of::<u32>();
        Ok(Self {
            gpu,
            add: kernels::load(gpu.queue.context(), "add_u32"),
            ours: Unified::zeroed(len),
            peers: gpu.stream.alloc_zeros(len)?,
        })
    }

    /// Gives one side's counters to a kernel that adds 1 to the first `count`, and waits for it.
    fn step(&mut self, is_ours: bool, count: usize) -> Result<()> {
        assert!(count <= self.ours.len());
        let Gpu { queue, stream, .. } = self.gpu;
        if is_ours {
            let mut launch = queue.launch(&self.add);
            launch.arg(count).arg(1u32).read_write(&mut self.ours);
            // SAFETY: the kernel takes these, and the buffer has `count` elements.
            unsafe { launch.run(GRID) }?;
            return Ok(queue.synchronize()?);
        }
        let mut launch = stream.launch_builder(&self.add);
        // SAFETY: the kernel takes these, and the slice has `count` elements.
        unsafe { (launch.arg(&count).arg(&1u32).arg(&mut self.peers)).launch(GRID) }?;
        Ok(stream.synchronize()?)
    }

    fn download_peers(&self, part: Range<usize>, to: &mut [u32]) -> Result<()> {
        self.gpu.stream.memcpy_dtoh(&self.peers.slice(part), to)?;
        Ok(self.gpu.stream.synchronize()?)
    }
}

/// The kernel has finished before the clock starts.
fn one_element(gpu: &Gpu, name: &str) -> Result<[Row; 1]> {
    let mut counters = Counters::new(gpu)?;
    let (len, mut steps) = (counters.ours.len(), [0; 2]);
    let [ours, peer] = medians(Effort::THOROUGH, |run| {
        counters.step(run.entrant == 0, len)?;
        steps[run.entrant] += 1;
        let (middle, mut element) = (len / 2, [0]);
        let start = Instant::now();
        match run.entrant {
            0 => element[0] = counters.ours[middle],
            _ => counters.download_peers(middle..middle + 1, &mut element)?,
        }
        let time = start.elapsed();
        ensure!(element[0] == steps[run.entrant], "WRONG RESULT");
        Ok(time)
    })?;
    let peer = ("memcpy_dtoh", peer);
    Ok([Row::new(
        name,
        Unit::Seconds,
        ours,
        peer,
        HALF_AS_LONG_AGAIN,
    )])
}

/// Two edge rows of 64 KiB come down, and go up as the opposite halos. A buffer uploads at its next launch,
/// so every entrant's time ends with a kernel that does nothing.
fn halos(gpu: &Gpu, name: &str) -> Result<[Row; 2]> {
    const WIDTH: usize = 16 << 10;
    let mut counters = Counters::new(gpu)?;
    let len = counters.ours.len();
    let (row, rows) = (|row| row * WIDTH..(row + 1) * WIDTH, len / WIDTH);
    let exchanges = [(row(rows - 2), row(0)), (row(1), row(rows - 1))];
    let (mut message, mut steps) = (system_bytes(WIDTH * size_of::<u32>()), [0u32; 2]);
    let message: &mut [u32] = cast_slice_mut(&mut message);
    let [indexed, copied, peer] = medians(Effort::THOROUGH, |run| {
        let is_ours = run.entrant < 2;
        // The first halo gains a step that its edge lacks, and the last halo misses one.
        counters.step(is_ours, len - WIDTH)?;
        counters.step(is_ours, WIDTH)?;
        steps[usize::from(is_ours)] += 1;
        let ((), time) = timed(|| {
            for (edge, halo) in exchanges.clone() {
                if is_ours {
                    message.copy_from_slice(&counters.ours[edge]);
                } else {
                    counters.download_peers(edge, message)?;
                }
                match run.entrant {
                    0 => counters.ours[halo].copy_from_slice(message),
                    1 => (gpu.queue).copy(&*message, &mut counters.ours.view_mut(halo))?,
                    _ => {
                        (gpu.stream).memcpy_htod(&*message, &mut counters.peers.slice_mut(halo))?
                    }
                }
            }
            counters.step(is_ours, 0)
        })?;
        for (_, halo) in exchanges.clone().into_iter().filter(|_| run.checked) {
            // That kernel may have written anything, so these come from the GPU.
            if is_ours {
                message.copy_from_slice(&counters.ours[halo]);
            } else {
                counters.download_peers(halo, message)?;
            }
            let due = steps[usize::from(is_ours)];
            ensure!(message.iter().all(|&cell| cell == due), "WRONG RESULT");
        }
        Ok(time)
    })?;
    let row = |way, ours| {
        Row::new(
            format!("{name}, written by {way}"),
            Unit::Seconds,
            ours,
            ("cudarc's copies", peer),
            HALF_AS_LONG_AGAIN,
        )
    };
    Ok([row("indexing", indexed), row("copy to a view", copied)])
}

/// Keeps a loop from being vectorised. Unlike `black_box`, it costs no instruction.
#[inline(always)]
fn scalar(mut value: usize) -> usize {
    // SAFETY: it is only a comment.
    unsafe { asm!("/* {0} */", inout(reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

#[inline(never)]
fn sum_by_index(elements: &impl Index<usize, Output = usize>, len: usize) -> usize {
    (0..len).fold(0, |sum, index| sum + scalar(elements[index]))
}

#[inline(never)]
fn add_by_index(elements: &mut impl IndexMut<usize, Output = usize>, len: usize) {
    (0..len).for_each(|index| elements[index] = scalar(elements[index] + 1));
}

#[inline(never)]
fn sum_of_slice(elements: &[usize]) -> usize {
    elements.iter().sum()
}

/// The buffer has been on the GPU, and the first run brings it back.
fn every_element(gpu: &Gpu, name: &str) -> Result<[Row; 3]> {
    let len = scaled(4 * MIB) / size_of::<usize>();
    let (mut ours, mut vec) = (Unified::<[usize]>::zeroed(len), Vec::from_iter(0..len));
    gpu.queue.prefetch(&ours)?;
    gpu.queue.copy(&vec, &mut ours)?;
    let mut sums = [vec.iter().sum::<usize>(); 2];
    let times: [f64; 6] = medians(Effort::NORMAL, |run| {
        let (ours, vec, start) = (black_box(&mut ours), black_box(&mut vec), Instant::now());
        let sum = match run.entrant {
            0 => Some(sum_by_index(ours, len)),
            1 => Some(sum_by_index(vec, len)),
            2 => {
                add_by_index(ours, len);
                None
            }
            3 => {
                add_by_index(vec, len);
                None
            }
            4 => Some(sum_of_slice(ours)),
            _ => Some(sum_of_slice(vec)),
        };
        let (time, due) = (start.elapsed(), &mut sums[run.entrant % 2]);
        match sum {
            Some(sum) => ensure!(sum == *due, "WRONG RESULT"),
            None => *due += len,
        }
        Ok(time)
    })?;
    let row = |way, pair: usize, peer, target| {
        let (ours, peer) = (times[2 * pair], (peer, times[2 * pair + 1]));
        Row::new(format!("{name}, {way}"), Unit::Seconds, ours, peer, target)
    };
    const SCALAR: &str = "Vec, not vectorised";
    Ok([
        row("read by index", 0, SCALAR, HALF_AS_LONG_AGAIN),
        row("written by index", 1, SCALAR, HALF_AS_LONG_AGAIN),
        row("read as a slice", 2, "Vec", Target::Level),
    ])
}
