//! The CPU time, over all threads, of waiting for a small download behind a long kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuheap::cudarc::driver::CudaStream;
use cuheap::cudarc::driver::sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
use cuheap::{Pinned, Queue, Transfer};
use cuheap_support::kernels;

use super::WAYS;
use crate::gpu::{Gpu, HostBuffer, Place, Store, randomize};
use crate::harness::timing::cpu_time;
use crate::harness::{KIB, Row, Unit, Worker};

const KERNEL: Duration = Duration::from_millis(200);
const SIZE: usize = KIB;

/// A way to download a store to a box, and to wait for it.
type Download = fn(&Queue, &Store, &mut Pinned<[u8]>) -> Result<()>;

pub fn measure(worker: &Worker, gpu: &Gpu) {
    // This comes first, since awaiting must be cheap whatever the context's flags.
    worker.case("await", |name| {
        let peer: Download = |queue, src, dst| {
            let event =
                start_by_cudarc(queue, src, dst)?.record_event(Some(CU_EVENT_BLOCKING_SYNC))?;
            Ok(event.synchronize()?)
        };
        rows(gpu, name, ("blocking event", peer), |queue, src, dst| {
            Ok(pollster::block_on(start(queue, src, dst)?).map_err(|failed| failed.error)?)
        })
    });
    let waits: [(&str, Download); 2] = [
        ("Transfer::wait", |queue, src, dst| {
            Ok(start(queue, src, dst)?
                .wait()
                .map_err(|failed| failed.error)?)
        }),
        ("copy", |queue, src, dst| {
            Ok(queue.copy(&*src.source(0..SIZE), dst)?)
        }),
    ];
    for (call, ours) in waits {
        worker.case(&format!("blocking sync, {call}"), |name| {
            gpu.stream.context().set_blocking_synchronize()?;
            let peer: Download =
                |queue, src, dst| Ok(start_by_cudarc(queue, src, dst)?.synchronize()?);
            rows(gpu, name, ("synchronize", peer), ours)
        });
    }
}

fn start(queue: &Queue, src: &Store, dst: &mut Pinned<[u8]>) -> Result<Transfer<()>> {
    Ok(match src {
        Store::Device(slice) => queue.copy_async(slice, dst)?,
        Store::DeviceBox(boxed) => queue.copy_async(boxed, dst)?,
        _ => unreachable!("it is a device store"),
    })
}

/// Gives the stream, which the caller must wait for.
fn start_by_cudarc<'a>(
    queue: &'a Queue,
    src: &Store,
    dst: &mut Pinned<[u8]>,
) -> Result<&'a Arc<CudaStream>> {
    let Store::Device(slice) = src else {
        unreachable!("the peer copies its own slices");
    };
    queue.stream().memcpy_dtoh(slice, dst.for_driver_mut())?;
    Ok(queue.stream())
}

fn rows(
    gpu: &Gpu,
    name: &str,
    (peer, theirs): (&str, Download),
    ours: Download,
) -> Result<Vec<Row>> {
    let peer = (
        peer,
        cpu(gpu, &Queue::from(&gpu.stream), Place::Device, theirs)?,
    );
    let mut rows = Vec::new();
    for way in WAYS {
        let seconds = cpu(gpu, &way.queue(gpu), way.place, ours)?;
        rows.push(Row::new(
            format!("{name}, {way}"),
            Unit::Seconds,
            seconds,
            peer,
            None,
        ));
    }
    Ok(rows)
}

/// The CPU seconds of one download, after one behind a short kernel that starts any threads.
fn cpu(gpu: &Gpu, queue: &Queue, place: Place, download: Download) -> Result<f64> {
    let (src, mut dst) = (Store::new(gpu, queue, place, SIZE)?, gpu.pinned(SIZE)?);
    let mut behind = |kernel: Duration| {
        randomize(&mut dst);
        let launched = Instant::now();
        kernels::stall(queue.stream(), kernel);
        let before = cpu_time();
        download(queue, &src, &mut dst)?;
        let used = cpu_time() - before;
        // The margin is for the GPU's clock, which is not the host's.
        ensure!(
            launched.elapsed() > kernel / 2,
            "the wait ended before the kernel did"
        );
        gpu.check(&dst[..], src.bytes(0..SIZE))?;
        Ok(used.as_secs_f64())
    };
    behind(KERNEL / 50)?;
    behind(KERNEL)
}
