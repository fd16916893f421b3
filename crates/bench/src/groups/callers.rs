//! Several threads copying pageable memory at once, each on its own stream.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use cuheap::Queue;
use cuheap::cudarc::driver::{CudaContext, CudaSlice, CudaStream};

use crate::gpu::{Gpu, arrived, chunks, randomize, system_bytes};
use crate::harness::timing::on_threads;
use crate::harness::{MIB, Row, Target, Unit, Worker, scaled, size_name};

/// The bytes that all the callers together move in a round.
const TOTAL: usize = 512 * MIB;

pub fn measure(worker: &Worker, gpu: &Gpu) {
    for (callers, size) in [(4, 32 * MIB), (16, 4 * MIB)] {
        for (direction, upward) in [("up", true), ("down", false)] {
            worker.case(
                &format!("{callers} callers, {} {direction}", size_name(size)),
                |name| {
                    let (total, size) = (scaled(TOTAL), scaled(size));
                    let load = Load {
                        gpu,
                        callers,
                        size,
                        upward,
                    };
                    let ours = load.time(&mut vec![0; total], gpu.queue.context(), true)?;
                    let peer = load.time(&mut system_bytes(total), &CudaContext::new(0)?, false)?;
                    Ok([Row::new(
                        name,
                        Unit::Moving(total),
                        ours,
                        ("cudarc", peer),
                        Target::Level,
                    )])
                },
            );
        }
    }
}

struct Load<'a> {
    gpu: &'a Gpu,
    callers: usize,
    size: usize,
    upward: bool,
}

struct Caller<'a> {
    stream: Arc<CudaStream>,
    queue: Option<Queue>,
    host: &'a mut [u8],
    device: CudaSlice<u8>,
}

impl Load<'_> {
    fn time(&self, host: &mut [u8], context: &Arc<CudaContext>, by_cuheap: bool) -> Result<f64> {
        randomize(host);
        let mut callers = Vec::new();
        for host in host.chunks_mut(host.len() / self.callers) {
            let stream = context.new_stream()?;
            let mut device = stream.alloc_zeros(host.len())?;
            self.gpu.randomize(&mut device)?;
            let queue = by_cuheap.then(|| Queue::from(&stream));
            callers.push(Mutex::new(Caller {
                stream,
                queue,
                host,
                device,
            }));
        }
        let (size, upward) = (self.size, self.upward);
        let round = on_threads(self.callers, |thread| {
            let mut caller = callers[thread].lock().unwrap();
            move || caller.copy_all(size, upward)
        })?;
        for caller in callers {
            let caller = caller.into_inner().unwrap();
            self.gpu.check(&caller.device, &caller.host[..])?;
        }
        Ok(round.all)
    }
}

impl Caller<'_> {
    fn copy_all(&mut self, size: usize, upward: bool) -> Result<()> {
        for part in chunks(self.host.len(), size) {
            let (host, mut device) = (&mut self.host[part.clone()], self.device.slice_mut(part));
            match (&self.queue, upward) {
                (Some(queue), true) => arrived(queue, queue.copy(host, &mut device))?,
                (Some(queue), false) => queue.copy(&device, host)?,
                (None, true) => self
                    .stream
                    .memcpy_htod(host, &mut device)
                    .and(self.stream.synchronize())?,
                (None, false) => self
                    .stream
                    .memcpy_dtoh(&device, host)
                    .and(self.stream.synchronize())?,
            }
        }
        Ok(())
    }
}
