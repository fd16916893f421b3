//! Device memory to and from a file in the page cache, and from one on the disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use cuheap::Device;
use memmap2::{Advice, Mmap, MmapMut};

use super::copies::COPY_UP;
use crate::gpu::{Gpu, Rig, arrived, randomize};
use crate::harness::timing::{Effort, median, medians, timed, timed_with_drop};
use crate::harness::{GIB, MIB, Row, Target, Unit, Worker, scaled};

/// What the rows that wait for the disk may add to their worker's time.
pub const DISK_TIME: Duration = Duration::from_secs(90);

pub fn measure(worker: &Worker, gpu: &Gpu) {
    worker.case("8 GiB file, load", |name| load(worker, gpu, name));
    worker.case("2 GiB file, cold load", |name| load_cold(gpu, name));
    worker.case("4 GiB file, save", |name| save(gpu, name));
}

fn write_random(mut file: &File, size: usize) -> Result<()> {
    let mut part = vec![0; size / 32];
    for _ in 0..32 {
        randomize(&mut part);
        file.write_all(&part)?;
    }
    Ok(())
}

/// A file in the page cache to new device memory.
fn load(worker: &Worker, gpu: &Gpu, name: &str) -> Result<[Row; 3]> {
    let (queue, stream, size) = (&gpu.queue, &gpu.stream, scaled(8 * GIB));
    let file = Arc::new(tempfile::tempfile()?);
    write_random(&file, size)?;
    // SAFETY: the file has no name, so nothing else can change it.
    let map = || unsafe { Mmap::map(&*file) };
    let expected = map()?;
    let [blocking, peer, batched] = medians(Effort::THOROUGH, |run| {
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
            if run.entrant == 0 {
                let mut load = queue.load_file(&file);
                load.range(0, &mut loaded);
                load.run()?;
            } else {
                let mut batch = queue.batch();
                batch.load(&file, 0, &mut loaded);
                batch.submit()?.wait().map_err(|failed| failed.error)?;
            }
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
    let (mut rig, part) = (Rig::new(gpu, worker.allocator), scaled(256 * MIB));
    let link = rig.race(Effort::NORMAL, part, &[COPY_UP.1.raw()])?[0].median;
    let link = ("raw pinned", link * (size / part) as f64);
    let row = |name: &str, ours, peer, times| {
        Row::new(name, Unit::Moving(size), ours, peer, Target::Times(times))
    };
    Ok([
        row(name, blocking, ("mmap, clone_htod", peer), 4.0),
        row(name, blocking, link, 0.9),
        row(&format!("{name} in a batch"), batched, link, 0.9),
    ])
}

/// A way to read a file into host memory, and do nothing with it.
struct PlainRead {
    name: &'static str,
    flags: i32,
    threads: usize,
    piece: usize,
}

const PLAIN_READS: [PlainRead; 4] = [
    PlainRead::new("read, 1 thread", 0, 1, 4 * MIB),
    PlainRead::new("read, 12 threads", 0, 12, MIB),
    PlainRead::new("O_DIRECT, 4 threads", libc::O_DIRECT, 4, 8 * MIB),
    PlainRead::new("O_DIRECT, 12 threads", libc::O_DIRECT, 12, MIB),
];

impl PlainRead {
    const fn new(name: &'static str, flags: i32, threads: usize, piece: usize) -> Self {
        Self {
            name,
            flags,
            threads,
            piece,
        }
    }

    /// The seconds for `size` bytes, or None if the file system refuses this way.
    fn time(&self, path: &Path, size: usize) -> Result<Option<f64>> {
        let file = match File::options()
            .read(true)
            .custom_flags(self.flags)
            .open(path)
        {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Ok(None),
            file => file?,
        };
        advise(&file, libc::POSIX_FADV_SEQUENTIAL)?;
        let mut memory = MmapMut::map_anon(self.threads * self.piece)?;
        let _ = memory.advise(Advice::HugePage);
        memory.fill(1);
        let next = AtomicUsize::new(0);
        let read = &|buffer: &mut [u8]| {
            while let offset = next.fetch_add(self.piece, Relaxed)
                && offset < size
            {
                file.read_exact_at(buffer, offset as u64)?;
            }
            io::Result::Ok(())
        };
        let ((), time) = timed(|| {
            thread::scope(|scope| {
                let start = |buffer| scope.spawn(move || read(buffer));
                let threads: Vec<_> = memory.chunks_mut(self.piece).map(start).collect();
                (threads.into_iter()).try_for_each(|thread| thread.join().expect("a panic aborts"))
            })
        })?;
        Ok(Some(time.as_secs_f64()))
    }
}

fn advise(file: &File, advice: i32) -> Result<()> {
    // SAFETY: the call touches no memory.
    let code = unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, advice) };
    ensure!(code == 0, io::Error::from_raw_os_error(code));
    Ok(())
}

/// The bytes that this process has had read from disks.
fn read_from_disks() -> usize {
    // SAFETY: all zeros are a valid `rusage`, which the call only writes.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_inblock as usize * 512
    }
}

/// A file that has been dropped from the page cache, from an odd offset as a model's tensors are.
fn load_cold(gpu: &Gpu, name: &str) -> Result<[Row; 1]> {
    const HEADER: usize = 1000;
    const ROUNDS: usize = 3;
    let (named, size) = (tempfile::NamedTempFile::new()?, scaled(2 * GIB));
    let file = named.as_file();
    write_random(file, size)?;
    file.sync_data()?;
    let evict = || advise(file, libc::POSIX_FADV_DONTNEED);
    let (mut ours, mut plain) = (Vec::new(), PLAIN_READS.map(|_| Vec::new()));
    let (mut loaded, mut is_cold) = (Vec::new(), true);
    for _ in 0..ROUNDS {
        let mut on_gpu = arrived(&gpu.queue, gpu.queue.zeros(size - HEADER))?;
        let mut load = gpu.queue.load_file(file);
        load.range(HEADER as u64, &mut on_gpu);
        let before = evict().map(|()| read_from_disks())?;
        ours.push(timed(|| load.run())?.1.as_secs_f64());
        is_cold &= read_from_disks() - before >= size / 100 * 99;
        loaded.push(on_gpu);
        for (way, times) in PLAIN_READS.iter().zip(&mut plain) {
            evict()?;
            times.extend(way.time(named.path(), size)?);
        }
    }
    // SAFETY: nothing else knows the file's name.
    let expected = unsafe { Mmap::map(file) }?;
    (loaded.iter()).try_for_each(|loaded| gpu.check(loaded, &expected[HEADER..]))?;
    let best = (PLAIN_READS.iter().zip(plain))
        .filter(|(_, times)| !times.is_empty())
        .map(|(way, times)| (way.name, median(times)))
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .expect("every file system has buffered reads");
    let (name, target) = match is_cold {
        true => (name.into(), Some(Target::Times(0.95))),
        false => (format!("{name}, but no disk was read"), None),
    };
    Ok([Row::new(
        name,
        Unit::Moving(size),
        median(ours),
        best,
        target,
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
        gpu.check(&unsafe { Mmap::map(&file) }?[..], &on_gpu)?;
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
