//! Making and dropping `Device` boxes, beside cudarc's slices.

use anyhow::Result;
use cuheap::cudarc::driver::sys;
use cuheap::{Device, Kind};

use crate::gpu::{Gpu, raw};
use crate::harness::timing::{Effort, medians, per_pair, timed};
use crate::harness::{KIB, MIB, Row, Target, Unit, Worker, scaled, size_name};

/// How many boxes of mixed sizes are alive at once.
const LIVE: usize = 256;
const STEPS: usize = 20_000;

pub fn measure(worker: &Worker, gpu: &Gpu) {
    one_size(worker, gpu);
    for (name, shapes) in [("64 sizes", 64), ("ever new sizes", usize::MAX)] {
        let name = format!("Device, {name} from 256 B to 16 MiB");
        worker.case(&name, |name| mixed(name, gpu, shapes));
    }
}

fn one_size(worker: &Worker, gpu: &Gpu) {
    let (queue, stream) = (&gpu.queue, &gpu.stream);
    for (size, waits) in [
        (4 * KIB, false),
        (MIB, false),
        (MIB, true),
        (256 * MIB, true),
    ] {
        let then = if waits { ", then a wait" } else { "" };
        worker.case(&format!("warm Device {}{then}", size_name(size)), |name| {
            let size = scaled(size);
            let ours = per_pair(1, || {
                drop(Device::<[u8]>::unwritten(queue, size)?);
                Ok(waits.then(|| queue.synchronize()).transpose()?)
            })?;
            let cudarc = per_pair(1, || {
                // SAFETY: the memory is never read.
                drop(unsafe { stream.alloc::<u8>(size) }?);
                Ok(waits.then(|| stream.synchronize()).transpose()?)
            })?;
            Ok([Row::new(
                name,
                Unit::Seconds,
                ours,
                ("cudarc alloc", cudarc),
                None,
            )])
        });
    }
}

/// Replaces live boxes at random. The peer's pool keeps what is freed, as cuheap's does.
fn mixed(name: &str, gpu: &Gpu, shapes: usize) -> Result<[Row; 2]> {
    let (queue, stream) = (&gpu.queue, &gpu.stream);
    let doublings = (scaled(16 * MIB) as f64 / 256.0).log2();
    // A shape's number is the seed of its size.
    let size_of =
        |shape| (256.0 * (fastrand::Rng::with_seed(shape).f64() * doublings).exp2()) as usize;
    raw::keep_freed_memory(stream.context())?;
    // What earlier rows left in the pool must not count.
    cuheap::trim();
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    ours.resize_with(LIVE, || None);
    theirs.resize_with(LIVE, || None);
    let mut randoms = [0; 2].map(fastrand::Rng::with_seed);
    let [time, peer] = medians(Effort::THOROUGH, |run| {
        let random = &mut randoms[run.entrant];
        let mut step = || (random.usize(..LIVE), size_of(random.u64(..shapes as u64)));
        let steps: Vec<_> = (0..STEPS).map(|_| step()).collect();
        let play = || {
            for &(slot, size) in &steps {
                if run.entrant == 0 {
                    ours[slot] = None;
                    ours[slot] = Some(Device::<[u8]>::unwritten(queue, size)?);
                } else {
                    theirs[slot] = None;
                    // SAFETY: the memory is never read.
                    theirs[slot] = Some(unsafe { stream.alloc::<u8>(size) }?);
                }
            }
            anyhow::Ok(())
        };
        Ok(timed(play)?.1)
    })?;
    let held = cuheap::stats().kind(Kind::Device).reserved as f64;
    let peer_held = ("cudarc alloc", take_default_pool(gpu, theirs)? as f64);
    let (time, peer) = (time / STEPS as f64, ("cudarc alloc", peer / STEPS as f64));
    Ok([
        Row::new(name, Unit::Seconds, time, peer, Target::Times(5.0)),
        Row::new(
            format!("{name}, held"),
            Unit::Bytes,
            held,
            peer_held,
            Target::Within(1.1),
        ),
    ])
}

/// Gives the bytes that cudarc's pool holds, and empties it for the next row.
fn take_default_pool(gpu: &Gpu, slices: impl Sized) -> Result<u64> {
    let (mut pool, mut bytes) = (std::ptr::null_mut(), 0u64);
    let reserved = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
    drop(slices);
    gpu.stream.synchronize()?;
    // SAFETY: the results can be written, and a device's default pool is never destroyed.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, gpu.stream.context().cu_device()).result()?;
        sys::cuMemPoolGetAttribute(pool, reserved, (&raw mut bytes).cast()).result()?;
        sys::cuMemPoolTrimTo(pool, 0).result()?;
    }
    Ok(bytes)
}
