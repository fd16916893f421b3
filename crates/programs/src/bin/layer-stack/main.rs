//! Runs a stack of cuBLAS layers whose weights are 1.5 times the device limit, written as if they fitted.
//!
//! No way of paging can beat the greater of two times: that of the layers with every weight resident,
//! and that of uploading the weights which do not fit. The program measures both.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cudarc::cublas::CudaBlas;
use cudarc::driver::{CudaSlice, CudaStream};
use cuheap::{Config, Queue, Unified};
use cuheap_programs::stack::{Stack, random_signs};
use half::f16;
use rayon::prelude::*;

const UNTIMED_PASSES: u32 = 2;
const TIMED_PASSES: u32 = 5;
/// Batches are multiples of this, which suits cuBLAS's tiles.
const SMALLEST_BATCH: usize = 256;
const TARGET: f64 = 1.25;

/// Runs layers whose weights are 1.5 times CUHEAP_DEVICE_LIMIT (8G unless it is set), and the same
/// layers resident. The GPU needs room for both.
#[derive(Parser)]
struct Options {
    /// The inputs and outputs of each layer
    #[arg(long, default_value_t = 8192, value_parser = clap::value_parser!(u16).range(64..))]
    width: u16,
    /// The GPU to use
    #[arg(long, default_value_t = 0)]
    gpu: usize,
}

struct Model {
    queue: Queue,
    blas: CudaBlas,
    width: usize,
    paged: Vec<Unified<[f16]>>,
    /// The same weights. cudarc allocates these, so the limit does not count them.
    resident: Vec<CudaSlice<f16>>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    cuheap::configure(Config::new().device_limit(8 << 30))?;
    let stream = cuheap_programs::open_gpu(options.gpu)?.new_stream()?;
    let limit = cuheap::settings().device_limit();
    let limit = limit.context("CUHEAP_DEVICE_LIMIT must be a size")?;
    let width = usize::from(options.width);
    let layer_size = width * width * size_of::<f16>();
    ensure!(
        limit >= 8 * layer_size,
        "the limit must hold 8 layers; raise CUHEAP_DEVICE_LIMIT or lower --width"
    );
    let layers = (limit + limit / 2).div_ceil(layer_size);
    let model = Model::new(&stream, layers, width)?;

    let (excess, speed) = (layers * layer_size - limit, link_speed(&stream)?);
    let link = excess as f64 / speed;
    println!(
        "{layers} layers of {} MiB under a limit of {} MiB; the other {} MiB take {:.1} ms at {:.1} GB/s",
        layer_size >> 20,
        limit >> 20,
        excess >> 20,
        link * 1e3,
        speed / 1e9
    );

    // Large batches take time in proportion to their size.
    let trial = width / 2;
    let (compute, _) = model.run_resident(&model.input(trial))?;
    let even = ((trial as f64 * link / compute) as usize).next_multiple_of(SMALLEST_BATCH);
    model.compare("compute and link about equal", even, link)?;
    model.compare("bound by the link", SMALLEST_BATCH, link)
}

impl Model {
    fn new(stream: &Arc<CudaStream>, layers: usize, width: usize) -> Result<Self> {
        let layer = |_| {
            let mut weights = Unified::zeroed(width * width);
            random_signs(&mut weights);
            weights
        };
        let paged: Vec<_> = (0..layers).into_par_iter().map(layer).collect();
        let resident = paged.iter().map(|weights| stream.clone_htod(&weights[..]));
        Ok(Self {
            queue: Queue::from(stream),
            blas: CudaBlas::new(stream.clone())?,
            width,
            resident: (resident.collect::<Result<_, _>>()).context("the resident weights")?,
            paged,
        })
    }

    fn input(&self, batch: usize) -> Vec<f16> {
        let mut input = vec![f16::ZERO; batch * self.width];
        random_signs(&mut input);
        input
    }

    /// The seconds that a pass takes, and the last one's output.
    fn run_resident(&self, input: &[f16]) -> Result<(f64, Vec<f16>)> {
        let stream = self.queue.stream();
        let mut stack = Stack {
            width: self.width,
            weights: &self.resident,
            values: stream.clone_htod(input)?,
            spare: stream.alloc_zeros(input.len())?,
        };
        self.time(UNTIMED_PASSES, || stack.pass(&self.blas))?;
        let seconds = self.time(TIMED_PASSES, || stack.pass(&self.blas))?;
        let output = stream.clone_dtoh(&stack.values)?;
        stream.synchronize()?;
        Ok((seconds, output))
    }

    fn compare(&self, title: &str, batch: usize, link: f64) -> Result<()> {
        let input = self.input(batch);
        let (compute, expected) = self.run_resident(&input)?;
        let mut stack = Stack {
            width: self.width,
            weights: &self.paged,
            spare: Unified::zeroed(input.len()),
            values: Unified::from(input),
        };
        self.time(UNTIMED_PASSES, || stack.pass(&self.blas))?;
        let before = cuheap::stats().unified();
        let seconds = self.time(TIMED_PASSES, || stack.pass(&self.blas))?;
        let after = cuheap::stats().unified();

        // Zeros or infinities would be equal whatever the weights were.
        let is_telling = expected.par_iter().all(|value| value.is_finite())
            && expected.iter().any(|value| value.is_normal());
        ensure!(is_telling, "the values have vanished or overflowed");
        let found = stack.values.try_read()?;
        ensure!(*found == expected, "the two versions' outputs differ");

        let mib = |bytes: u64| (bytes / u64::from(TIMED_PASSES)) >> 20;
        let ratio = seconds / compute.max(link);
        println!("batch of {batch}, {title}: results equal");
        println!(
            "  each pass {:.1} ms, with {} MiB up and {} MiB down; compute {:.1} ms, link {:.1} ms",
            seconds * 1e3,
            mib(after.uploaded.bytes - before.uploaded.bytes),
            mib(after.downloaded.bytes - before.downloaded.bytes),
            compute * 1e3,
            link * 1e3
        );
        let verdict = if ratio <= TARGET { "met" } else { "NOT met" };
        println!("  {ratio:.2} times the greater; the target of {TARGET} is {verdict}");
        Ok(())
    }

    /// The mean seconds of `passes`, from an idle GPU to an idle GPU. The host waits for each pass, as it
    /// would to use the output.
    fn time(&self, passes: u32, mut pass: impl FnMut() -> Result<()>) -> Result<f64> {
        self.queue.context().synchronize()?;
        let start = Instant::now();
        for _ in 0..passes {
            pass()?;
            self.queue.synchronize()?;
        }
        self.queue.context().synchronize()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(passes))
    }
}

/// The bytes a second of cudarc's quickest upload from pinned memory.
fn link_speed(stream: &Arc<CudaStream>) -> Result<f64> {
    const SIZE: usize = 256 << 20;
    // SAFETY: it is filled before anything reads it.
    let mut pinned = unsafe { stream.context().alloc_pinned::<u8>(SIZE) }?;
    pinned.as_mut_slice()?.fill(1);
    let (mut on_gpu, mut least) = (stream.alloc_zeros::<u8>(SIZE)?, f64::INFINITY);
    for _ in 0..8 {
        stream.synchronize()?;
        let start = Instant::now();
        stream.memcpy_htod(&pinned, &mut on_gpu)?;
        stream.synchronize()?;
        least = least.min(start.elapsed().as_secs_f64());
    }
    Ok(SIZE as f64 / least)
}
