//! Scores image tiles as a video encoder does: decode on CPU threads, upload, a Hadamard transform
//! by cuBLAS, download, and a sum of magnitudes on CPU threads. The transfers are most of the work.

mod plain;
mod queued;
mod stages;

use anyhow::{Result, ensure};
use clap::Parser;
use cuheap::Queue;
use cuheap_programs::Race;
use rayon::prelude::*;

use stages::TILE;

/// Runs batches through decoding, cuBLAS and scoring, with cudarc alone and with cuheap.
#[derive(Parser)]
struct Options {
    /// The number of batches
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    batches: u32,
    /// Tiles in a batch. Each is a KiB up and a KiB down
    #[arg(long, default_value_t = 32768, value_parser = clap::value_parser!(i32).range(1..))]
    tiles: i32,
    #[command(flatten)]
    race: Race,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let context = options.race.open_gpu()?;
    let batch_len = options.tiles as usize * TILE;
    let mut pixels = vec![0; options.batches as usize * batch_len];
    pixels.par_chunks_mut(1 << 20).for_each(fastrand::fill);
    let batches: Vec<_> = pixels.chunks(batch_len).collect();

    let mut plain = plain::Pipeline::new(context.new_stream()?, batch_len)?;
    let mut queued = queued::Pipeline::new(Queue::from(context.new_stream()?), batch_len)?;
    options.race.run(
        &format!("{} batches of {} tiles", options.batches, options.tiles),
        2 * pixels.len() * size_of::<f32>(),
        || plain.run(&batches),
        || queued.run(&batches),
        |plain, with_cuheap| {
            ensure!(plain == with_cuheap, "the two versions' scores differ");
            let tiles = pixels.chunks(TILE).zip(plain).enumerate();
            for (index, (tile, &score)) in tiles.step_by(plain.len().div_ceil(500)) {
                let expected = stages::score_on_cpu(tile);
                ensure!(score == expected, "tile {index}: {score}, not {expected}");
            }
            Ok(())
        },
    )
}
