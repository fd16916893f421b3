//! The memory manager of an inference server. A task for each sequence swaps its pages of a paged KV cache
//! out to the host and back in, under a budget of pinned memory, while a thread decodes other sequences.

mod batched;
mod cache;
mod decode;
mod plain;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use tokio::runtime::Runtime;

use batched::Batched;
use cache::{Cache, Sequence, TENSORS};
use decode::Decoder;
use plain::Plain;

const LEAST_SPEEDUP: f64 = 2.0;
const MOST_SLOWDOWN: f64 = 1.1;

/// Swaps sequences of a paged KV cache beside a cuBLAS decode loop, with cudarc alone and with cuheap.
#[derive(Parser)]
struct Options {
    /// The sequences, each of which has a task
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u16).range(1..))]
    sequences: u16,
    /// The pages of the longest sequence. The shortest has a quarter as many
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..))]
    pages: u16,
    /// The size of a page in each of the 64 tensors
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    page_kib: u16,
    /// The pinned memory that swapped sequences may take
    #[arg(long, default_value_t = 1024)]
    budget_mib: u32,
    /// How long each measurement lasts
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(1..))]
    millis: u32,
    /// Only swap, which needs no cuBLAS
    #[arg(long)]
    no_decode: bool,
    /// The GPU to use
    #[arg(long, default_value_t = 0)]
    gpu: usize,
}

/// What the two versions differ in. The caller owns the pages until a swap has ended.
trait Swapper: Send + Sync + 'static {
    type Saved: Send;

    /// Copies `pages` of every tensor to the host, once the budget has room for them.
    fn swap_out(&self, pages: &[usize]) -> impl Future<Output = Result<Self::Saved>> + Send;

    /// Copies what was saved to as many other pages, and gives its memory back to the budget.
    fn swap_in(
        &self,
        saved: Self::Saved,
        pages: &[usize],
    ) -> impl Future<Output = Result<()>> + Send;
}

struct Server {
    runtime: Runtime,
    cache: Arc<Cache>,
    sequences: Vec<Sequence>,
    /// The decode loop, and the time of its steps when nothing else runs.
    decoder: Option<(Decoder, Duration)>,
    spell: Duration,
}

/// How a version did, beside the decode loop if there is one.
struct Outcome {
    /// The bytes a second, out and in together.
    rate: f64,
    slowdown: Option<f64>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (count, longest) = (usize::from(options.sequences), usize::from(options.pages));
    let (page_size, budget) = (
        usize::from(options.page_kib) << 10,
        (options.budget_mib as usize) << 20,
    );
    let needed = longest * page_size * TENSORS;
    ensure!(
        budget >= needed,
        "the longest sequence needs a budget of {} MiB; raise --budget-mib or lower --pages",
        needed.div_ceil(1 << 20)
    );

    let context = cuheap_programs::open_gpu(options.gpu)?;
    let cache = Cache::new(&context.new_stream()?, count * longest, page_size);
    let cache = Arc::new(cache.context("making the cache")?);
    let pages = |index| longest - longest * 3 / 4 * index / (count - 1).max(1);
    let sequences = (0..count).map(|index| cache.new_sequence(pages(index)));
    println!(
        "{count} sequences of {} to {longest} pages of {} KiB in each of {TENSORS} tensors; a host budget of {} MiB",
        pages(count - 1),
        options.page_kib,
        options.budget_mib
    );
    let mut server = Server {
        runtime: Runtime::new()?,
        sequences: sequences.collect(),
        cache: cache.clone(),
        decoder: None,
        spell: Duration::from_millis(options.millis.into()),
    };
    if !options.no_decode {
        let decoder = Decoder::new(context.new_stream()?).context("making the decode loop")?;
        let start = Instant::now();
        let step = decoder.run_while(|| start.elapsed() < server.spell)?;
        println!("a decode step alone takes {step:.2?}");
        server.decoder = Some((decoder, step));
    }

    let plain = Plain::new(cache.clone(), &context, budget)?;
    let plain = (server.measure("plain", plain)).context("the plain version")?;
    let batched = Batched::new(cache, options.gpu, budget)?;
    let batched = (server.measure("cuheap", batched)).context("the cuheap version")?;

    let verdict = |is_met| if is_met { "met" } else { "NOT met" };
    let speedup = batched.rate / plain.rate;
    println!("cuheap swaps {speedup:.2} times as fast");
    if let Some(slowdown) = batched.slowdown {
        println!(
            "  the target of {LEAST_SPEEDUP} times, with steps at most {MOST_SLOWDOWN} times as long, is {}",
            verdict(speedup >= LEAST_SPEEDUP && slowdown <= MOST_SLOWDOWN)
        );
    }
    Ok(())
}

impl Server {
    fn measure(&mut self, name: &str, swapper: impl Swapper) -> Result<Outcome> {
        let (swapper, spell) = (Arc::new(swapper), self.spell);
        let (runtime, cache, sequences) = (&self.runtime, &self.cache, &mut self.sequences);
        let mut swap_until = |end| runtime.block_on(swap_all(&swapper, cache, sequences, end));
        // The first spell pins memory and starts threads.
        swap_until(Instant::now() + spell / 4)?;
        let mut outcome = Outcome {
            rate: swap_until(Instant::now() + spell)?,
            slowdown: None,
        };
        println!(
            "{name}:\n  swaps alone      {:5.1} GB/s",
            outcome.rate / 1e9
        );

        if let Some((decoder, alone)) = &self.decoder {
            // The swaps that are under way at the end count too, so decoding lasts as long as they do.
            let is_swapping = AtomicBool::new(true);
            let (rate, step) = thread::scope(|scope| {
                let decoding = scope.spawn(|| decoder.run_while(|| is_swapping.load(Relaxed)));
                let rate = swap_until(Instant::now() + spell);
                is_swapping.store(false, Relaxed);
                (rate, decoding.join().expect("it does not panic"))
            });
            let (rate, step) = (rate?, step?);
            let slowdown = step.div_duration_f64(*alone);
            println!(
                "  beside decoding  {:5.1} GB/s; a step takes {step:.2?}, {slowdown:.2} times as long",
                rate / 1e9
            );
            (outcome.rate, outcome.slowdown) = (rate, Some(slowdown));
        }
        self.cache.check(&self.sequences)?;
        println!("  every byte of every sequence is right");
        Ok(outcome)
    }
}

/// Swaps each sequence out and in until `end`, and at least once. It gives the bytes a second.
async fn swap_all(
    swapper: &Arc<impl Swapper>,
    cache: &Arc<Cache>,
    sequences: &mut Vec<Sequence>,
    end: Instant,
) -> Result<f64> {
    let start = Instant::now();
    let spawn = |mut sequence: Sequence| {
        let (swapper, cache) = (swapper.clone(), cache.clone());
        tokio::spawn(async move {
            let (count, mut moved) = (sequence.pages.len(), 0);
            while moved == 0 || Instant::now() < end {
                let saved = swapper.swap_out(&sequence.pages).await?;
                cache.free_pages(std::mem::take(&mut sequence.pages));
                sequence.pages = cache.take_pages(count);
                swapper.swap_in(saved, &sequence.pages).await?;
                moved += 2 * cache.size_of(count);
            }
            anyhow::Ok((sequence, moved))
        })
    };
    let tasks: Vec<_> = sequences.drain(..).map(spawn).collect();
    let mut moved = 0;
    for task in tasks {
        let (sequence, its_bytes) = task.await??;
        sequences.push(sequence);
        moved += its_bytes;
    }
    Ok(moved as f64 / start.elapsed().as_secs_f64())
}
