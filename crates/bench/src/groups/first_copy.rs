//! A process's first copy, with all that it has to set up.

use anyhow::Result;
use cuheap::Queue;
use cuheap::cudarc::driver::CudaContext;
use cuheap_support::random;
use serde::{Deserialize, Serialize};

use super::Task;
use crate::gpu::{Gpu, arrived};
use crate::harness::timing::{median, timed};
use crate::harness::{Allocator, Job, Row, Runner, Table, Target, Unit, Worker, size_name};

const SIZE: usize = 9_000_000;
const SAMPLES: usize = 7;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Entrant {
    Cuheap,
    Cudarc,
}

pub fn run(runner: &mut Runner) -> Table {
    let name = format!("first copy: upload {}, with its queue", size_name(SIZE));
    let (mut ours, mut peer) = (Vec::<f64>::new(), Vec::<f64>::new());
    if runner.filter.admits(&name) {
        let job = |entrant| Job::new(Allocator::System, Task::FirstCopy(entrant));
        for _ in 0..SAMPLES {
            ours.extend(runner.run::<_, f64>(job(Entrant::Cuheap)));
            peer.extend(runner.run::<_, f64>(job(Entrant::Cudarc)));
        }
    }
    let row = (!ours.is_empty() && !peer.is_empty()).then(|| {
        let peer = ("clone_htod", median(peer));
        Row::new(name, Unit::Seconds, median(ours), peer, Target::Times(0.8))
    });
    Row::table("A new process for each copy", &row)
}

/// Sends the seconds from having a context to having the bytes on the GPU.
pub fn measure(worker: &Worker, entrant: Entrant) -> Result<()> {
    let bytes = random::bytes(1, SIZE);
    let stream = CudaContext::new(0)?.default_stream();
    let ((on_gpu, _queue), time) = timed(|| -> Result<_> {
        Ok(match entrant {
            Entrant::Cuheap => {
                let queue = Queue::open(0)?;
                (arrived(&queue, queue.upload(&bytes))?, Some(queue))
            }
            Entrant::Cudarc => {
                let on_gpu = stream.clone_htod(&bytes)?;
                stream.synchronize()?;
                (on_gpu, None)
            }
        })
    })?;
    Gpu::open()?.check(&on_gpu, &bytes[..])?;
    worker.send(&time.as_secs_f64());
    Ok(())
}
