//! Loads every tensor of a safetensors file to the GPU, with cudarc alone and with cuheap.

mod sample;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cudarc::driver::{CudaSlice, CudaStream};
use cuheap::Queue;
use cuheap_programs::Race;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use memmap2::Mmap;
use safetensors::SafeTensors;

/// Loads a safetensors file to the GPU, with cudarc alone and with cuheap.
#[derive(Parser)]
struct Options {
    /// The file. Without one, a made-up model is written to a temporary folder
    path: Option<PathBuf>,
    /// The size of the made-up model
    #[arg(long, default_value_t = 3072, conflicts_with = "path")]
    mib: u32,
    #[command(flatten)]
    race: Race,
}

/// Each tensor's name and bytes, in file order.
type Weights = Vec<(String, CudaSlice<u8>)>;

fn main() -> Result<()> {
    let Options { path, mib, race } = Options::parse();
    let stream = race.open_gpu()?.default_stream();
    let queue = Queue::from(&stream);
    let file = match path {
        Some(path) => File::open(&path).with_context(|| format!("opening {}", path.display()))?,
        None => sample::write((mib as usize) << 20).context("writing the model")?,
    };
    let mapping = map(&file)?;
    let tensors = SafeTensors::deserialize(&mapping).context("this is not a safetensors file")?;
    race.run(
        &format!("Loading {} tensors", tensors.len()),
        tensors.iter().map(|(_, view)| view.data().len()).sum(),
        || load_plainly(&stream, &file, &progress_bar("plain")?),
        || load(&queue, &file, &progress_bar("cuheap")?),
        |plain, with_cuheap| {
            check(plain, &tensors).context("the plain version")?;
            check(with_cuheap, &tensors).context("the cuheap version")
        },
    )
}

fn load_plainly(stream: &Arc<CudaStream>, file: &File, bar: &ProgressBar) -> Result<Weights> {
    let mapping = map(file)?;
    let (header_len, header) = SafeTensors::read_metadata(&mapping)?;
    let (data, infos) = (&mapping[8 + header_len..], header.tensors());
    bar.set_length(data.len() as u64);
    let mut weights = Vec::new();
    for name in header.offset_keys() {
        let (start, end) = infos[&name].data_offsets;
        weights.push((name, stream.clone_htod(&data[start..end])?));
        bar.set_position(end as u64);
    }
    stream.synchronize()?;
    Ok(weights)
}

fn load(queue: &Queue, file: &File, bar: &ProgressBar) -> Result<Weights> {
    let (header_len, header) = SafeTensors::read_metadata(&map(file)?)?;
    let infos = header.tensors();
    let mut tensors = Vec::new();
    for name in header.offset_keys() {
        let (start, end) = infos[&name].data_offsets;
        let on_gpu = queue.unwritten::<u8>(end - start)?;
        tensors.push((name, 8 + header_len + start, on_gpu));
    }
    let mut load = queue.load_file(file);
    for (_, offset, on_gpu) in &mut tensors {
        load.range(*offset as u64, on_gpu);
    }
    bar.set_length(header.data_len() as u64);
    load.run_with_progress(|done, _| bar.set_position(done))?;
    queue.synchronize()?;
    let weights = tensors.into_iter().map(|(name, _, on_gpu)| (name, on_gpu));
    Ok(weights.collect())
}

fn map(file: &File) -> Result<Mmap> {
    // SAFETY: as with any loader that maps, the file must not change while the program runs.
    unsafe { Mmap::map(file) }.context("mapping the file")
}

fn progress_bar(version: &'static str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{prefix:6} {wide_bar} {bytes}/{total_bytes}")?;
    let bar = ProgressBar::no_length().with_style(style);
    Ok(bar
        .with_prefix(version)
        .with_finish(ProgressFinish::AndClear))
}

/// Reads the weights back with cudarc alone, and compares them with the file.
fn check(weights: &Weights, file: &SafeTensors) -> Result<()> {
    ensure!(weights.len() == file.len(), "tensors are missing");
    let mut found = Vec::new();
    for (name, on_gpu) in weights {
        found.resize(on_gpu.len(), 0);
        on_gpu.stream().memcpy_dtoh(on_gpu, &mut found)?;
        ensure!(found == file.tensor(name)?.data(), "{name:?} differs");
    }
    Ok(())
}
