//! Device memory to and from a file in the page cache.

use std::fs::File;
use std::io::Write;

use anyhow::Result;
use cuheap::Device;

use crate::gpu::{Gpu, arrived, randomize};
use crate::harness::timing::{Effort, median, medians, timed, timed_with_drop};
use crate::harness::{GIB, Row, Target, Unit, Worker, scaled};

pub fn measure(worker: &Worker, gpu: &Gpu) {
    worker.case("4 GiB file, load", |name| load(gpu, name));
    worker.case("4 GiB file, save", |name| save(gpu, name));
}

/// A file in the page cache to new device memory.
fn load(gpu: &Gpu, name: &str) -> Result<[Row; 1]> {
    let (queue, stream, size) = (&gpu.queue, &gpu.stream, scaled(4 * GIB));
    let (mut file, mut part) = (tempfile::tempfile()?, vec![0; size / 32]);
    for _ in 0..32 {
        randomize(&mut part);
        file.write_all(&part)?;
    }
    // SAFETY: the file has no name, so nothing else can change it.
    let map = || unsafe { memmap2::Mmap::map(&file) };
    let expected = map()?;
    let [ours, peer] = medians(Effort::THOROUGH, |run| {
        // Pooled device memory may hold the right bytes from the run before, so a checked run
        // starts from zeros.
        let load = || -> Result<_> {
            if run.entrant == 1 {
                let slice = stream.clone_htod(&map()?[..])?;
                return Ok(stream.synchronize().map(|()| slice)?);
            }
            let new = if run.checked {
                Device::<[u8]>::zeroed
            } else {
                Device::unwritten
            };
            let mut loaded = new(queue, size)?;
            let mut load = queue.load_file(&file);
            load.range(0, &mut loaded);
            load.run()?;
            Ok(arrived(queue, loaded.into_cuda_slice())?)
        };
        timed_with_drop(load, |loaded| {
            if run.checked {
                gpu.check(loaded, &expected[..])
            } else {
                Ok(())
            }
        })
    })?;
    Ok([Row::new(
        name,
        Unit::Moving(size),
        ours,
        ("mmap, clone_htod", peer),
        Target::Times(4.0),
    )])
}

/// Device memory to a new file. A run takes seconds, so each is both timed and checked.
fn save(gpu: &Gpu, name: &str) -> Result<[Row; 1]> {
    let size = scaled(4 * GIB);
    let mut on_gpu = gpu.queue.zeros(size)?;
    gpu.randomize(&mut on_gpu)?;
    let run = |write: &dyn Fn(&File) -> Result<()>| {
        let file = tempfile::tempfile()?;
        let ((), time) = timed(|| write(&file))?;
        // SAFETY: the file has no name, so nothing else can change it.
        gpu.check(&unsafe { memmap2::Mmap::map(&file) }?[..], &on_gpu)?;
        anyhow::Ok(time.as_secs_f64())
    };
    let save = |file: &File| {
        let mut save = gpu.queue.save_file(file);
        save.range(0, &on_gpu);
        Ok(save.run()?)
    };
    let ours = median([run(&save)?, run(&save)?, run(&save)?]);
    let peer = run(&|mut file| Ok(file.write_all(&gpu.clone_dtoh(&on_gpu)?)?))?;
    Ok([Row::new(
        name,
        Unit::Moving(size),
        ours,
        ("clone_dtoh, write_all", peer),
        Target::Times(8.0),
    )])
}
