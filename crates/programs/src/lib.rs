//! What the programs share: timing a plain version beside a cuheap version, and a stack of layers.

pub mod stack;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cudarc::driver::{CudaContext, sys};

/// The options of a program that races two versions.
#[derive(clap::Args)]
pub struct Race {
    /// The GPU to use
    #[arg(long, default_value_t = 0)]
    pub gpu: usize,
    /// Timed runs of each version, after a first one that is shown apart
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

impl Race {
    /// Opens the GPU and prints its name.
    pub fn open_gpu(&self) -> Result<Arc<CudaContext>> {
        open_gpu(self.gpu)
    }

    /// Runs the two versions in turns and prints their times. Each moves `bytes`, and must have
    /// finished when it returns. `compare` gets the results of the first round and the last.
    pub fn run<P, C>(
        &self,
        title: &str,
        bytes: usize,
        mut plain: impl FnMut() -> Result<P>,
        mut with_cuheap: impl FnMut() -> Result<C>,
        mut compare: impl FnMut(&P, &C) -> Result<()>,
    ) -> Result<()> {
        let (mut plain_times, mut cuheap_times) = (Vec::new(), Vec::new());
        for round in 0..=self.rounds {
            let expected = timed(&mut plain_times, &mut plain).context("the plain version")?;
            let found = timed(&mut cuheap_times, &mut with_cuheap).context("the cuheap version")?;
            if round == 0 || round == self.rounds {
                compare(&expected, &found).context("comparing the results")?;
            }
        }
        println!("{title}: {} MiB moved, results equal", bytes >> 20);
        report("first run", bytes, plain_times[0], cuheap_times[0]);
        let (plain, with_cuheap) = (&mut plain_times[1..], &mut cuheap_times[1..]);
        let label = format!("median of {}", self.rounds);
        report(&label, bytes, median(plain), median(with_cuheap));
        Ok(())
    }
}

/// Opens a GPU and prints its name.
pub fn open_gpu(ordinal: usize) -> Result<Arc<CudaContext>> {
    // cudarc panics where there is no driver, and cuheap explains.
    cuheap::Queue::open(ordinal)?;
    let context = CudaContext::new(ordinal)?;
    println!("GPU {ordinal}: {}", context.name()?);
    keep_freed_memory(&context)?;
    Ok(context)
}

/// cuheap's pool keeps freed device memory between rounds. This has cudarc's do the same.
fn keep_freed_memory(context: &CudaContext) -> Result<()> {
    if context.has_async_alloc() {
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let (mut pool, mut all) = (std::ptr::null_mut(), u64::MAX);
        // SAFETY: the pointers are valid, and this attribute is a 64-bit integer.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut all).cast()).result()?;
        }
    }
    Ok(())
}

fn timed<T>(times: &mut Vec<Duration>, run: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = run();
    times.push(start.elapsed());
    result
}

fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}

fn report(label: &str, bytes: usize, plain: Duration, with_cuheap: Duration) {
    let show = |time: Duration| {
        let (ms, speed) = (time.as_secs_f64() * 1e3, bytes as f64 / time.as_secs_f64());
        format!("{ms:7.1} ms ({:4.1} GB/s)", speed / 1e9)
    };
    println!(
        "  {label:<12} plain {}   cuheap {}   ratio {:.2}",
        show(plain),
        show(with_cuheap),
        plain.div_duration_f64(with_cuheap)
    );
}
