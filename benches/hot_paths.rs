//! The hot paths of every layer, for comparing one revision with another. The comparisons with peers
//! are in `crates/bench`.

use std::hint::black_box;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, Throughput};
use cuheap::clause::{copy_in, delete};
use cuheap::cudarc::driver::LaunchConfig;
use cuheap::{Device, Heap, Kind, Piece, Pinned, Pool, Queue, Result, Unified, profile};
use cuheap_support::{kernels, on_simulator};

cuheap_support::init!();

#[global_allocator]
static HEAP: Heap = Heap::new();

type Group<'a> = BenchmarkGroup<'a, WallTime>;
type Layer = fn(&mut Group, &Queue) -> Result<()>;

const ONE_BLOCK: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};

fn main() -> Result<()> {
    let layers: [(&str, Layer); 9] = [
        ("registry", registry),
        ("heap", heap),
        ("gpu", gpu),
        ("buffer", buffer),
        ("copy", copy),
        ("queue", queue),
        ("unified", unified),
        ("offload", offload),
        // Last, because the profile cannot be turned off.
        ("profile", profiled),
    ];
    let (mut criterion, queue) = (Criterion::default().configure_from_args(), Queue::open(0)?);
    // The simulator's times say nothing about a GPU's, so they have baselines of their own.
    let prefix = if on_simulator() { "simulated " } else { "" };
    for (name, layer) in layers {
        layer(
            &mut criterion.benchmark_group(format!("{prefix}{name}")),
            &queue,
        )?;
        queue.synchronize()?;
    }
    criterion.final_summary();
    Ok(())
}

fn time<T>(group: &mut Group, name: &str, mut work: impl FnMut() -> Result<T>) {
    group.bench_function(name, |bencher| bencher.iter(|| work().expect(name)));
}

fn time_size<T>(group: &mut Group, name: &str, size: usize, mut work: impl FnMut() -> Result<T>) {
    let id = BenchmarkId::new(name, size);
    group.bench_function(id, |bencher| bencher.iter(|| work().expect(name)));
}

fn registry(group: &mut Group, queue: &Queue) -> Result<()> {
    let (plain, pinned) = (vec![0u8; 1000], Pinned::<[u8]>::try_zeroed(1000)?);
    let device = Device::<[u8]>::zeroed(queue, 1000)?;
    for (name, start) in [
        ("lookup plain", plain.as_ptr()),
        ("lookup pinned", pinned.as_ptr()),
        ("lookup device", device.as_ptr()),
    ] {
        let interior = start.wrapping_add(500);
        assert!(cuheap::lookup(interior).is_some());
        time(group, name, || Ok(cuheap::lookup(black_box(interior))));
    }
    Ok(())
}

fn heap(group: &mut Group, _: &Queue) -> Result<()> {
    for size in [16, 256, 4096, 1 << 20] {
        let allocate = || Ok(Vec::<u8>::with_capacity(black_box(size)));
        time_size(group, "pair", size, allocate);
    }
    time(group, "grow to 64 KiB", || {
        let mut grown = Vec::<u8>::new();
        (4..=16).for_each(|bits| black_box(&mut grown).reserve_exact(1 << bits));
        Ok(grown)
    });
    time(group, "stats", || Ok(cuheap::stats()));
    Ok(())
}

fn gpu(group: &mut Group, queue: &Queue) -> Result<()> {
    let other = queue.sibling()?;
    time(group, "fence and wait", || queue.fence()?.wait());
    time(group, "wait for a queue", || other.wait_for(queue));
    Ok(())
}

fn buffer(group: &mut Group, queue: &Queue) -> Result<()> {
    let pool = Pool::new(Kind::Pinned, usize::MAX)?;
    for size in [4 << 10, 1 << 20, 16 << 20] {
        let len = || black_box(size);
        time_size(group, "Pinned pair", size, || {
            Pinned::<[u8]>::try_uninit(len())
        });
        time_size(group, "pooled pair", size, || {
            Pinned::<[u8]>::try_uninit_in(len(), &pool)
        });
        time_size(group, "Device pair", size, || {
            Device::<[u8]>::unwritten(queue, len())
        });
    }
    Ok(())
}

fn copy(group: &mut Group, queue: &Queue) -> Result<()> {
    for size in [1 << 10, 256 << 10, 16 << 20] {
        let (mut plain, mut pinned) = (vec![1u8; size], Pinned::<[u8]>::try_zeroed(size)?);
        let mut device = Device::<[u8]>::zeroed(queue, size)?;
        group.throughput(Throughput::Bytes(size as u64));
        time_size(group, "pageable up", size, || {
            queue.copy(&plain, &mut device).and_then(|()| device.wait())
        });
        time_size(group, "pinned up", size, || {
            queue
                .copy(&pinned, &mut device)
                .and_then(|()| device.wait())
        });
        time_size(group, "pageable down", size, || {
            queue.copy(&device, &mut plain)
        });
        time_size(group, "pinned down", size, || {
            queue.copy(&device, &mut pinned)
        });
    }
    Ok(())
}

fn queue(group: &mut Group, queue: &Queue) -> Result<()> {
    const PAGE: usize = 4096;
    let pinned = Pinned::<[u8]>::try_zeroed(1024 * PAGE)?;
    let mut device = Device::<[u8]>::zeroed(queue, 2 * pinned.len())?;
    let spread = |index| Piece {
        src: index * PAGE,
        dst: 2 * index * PAGE,
        len: PAGE,
    };
    let pieces: Vec<_> = (0..1024).map(spread).collect();
    time(group, "upload a slice", || queue.upload(&[1u8; 1024]));
    time(group, "copy a view", || {
        let transfer = queue.copy_async(&pinned.view(..PAGE), &mut device.view_mut(..PAGE))?;
        Ok(transfer.wait()?)
    });
    time(group, "batch of 1,024 pages", || {
        let mut batch = queue.batch();
        batch.copy_pieces(&pinned, &mut device, &pieces);
        Ok(batch.submit()?.wait()?)
    });
    Ok(())
}

/// Adds 1 to the first element of `data`.
fn launcher<D>(queue: &Queue) -> impl Fn(&mut D) -> Result<()>
where
    D: ?Sized + cuheap::traits::Destination<Elem = u32>,
{
    let add = kernels::load(queue.context(), "add_u32");
    move |data| {
        let mut launch = queue.launch(&add);
        launch.arg(1u64).arg(1u32).read_write(data);
        // SAFETY: these are the kernel's parameters, and no buffer here is empty.
        unsafe { launch.run(ONE_BLOCK) }
    }
}

fn unified(group: &mut Group, queue: &Queue) -> Result<()> {
    let (add, mut data) = (launcher(queue), Unified::<[u32]>::zeroed(1 << 20));
    time(group, "launch", || add(&mut data));
    time(group, "launch and read", || {
        add(&mut data).map(|()| data[0])
    });
    time(group, "index 1,000 elements", || {
        Ok((0..1000).fold(0, |sum, index| sum ^ black_box(&data)[index]))
    });
    Ok(())
}

fn offload(group: &mut Group, queue: &Queue) -> Result<()> {
    let (add, mut data) = (launcher(queue), vec![0u32; 1024]);
    time(group, "launch with copies", || add(&mut data));
    time(group, "enter and exit", || {
        queue.enter(copy_in(&data))?;
        queue.exit(delete(&data))
    });
    queue.enter(copy_in(&data))?;
    time(group, "launch on present data", || add(&mut data));
    queue.exit(delete(&data))?;

    let add_to_rows = kernels::load(queue.context(), "add_three_levels_u32");
    let mut planes = vec![vec![vec![0u32; 64]; 16]; 16];
    time(group, "launch on 256 nested rows", || {
        let mut launch = queue.launch(&add_to_rows);
        launch.arg(1u32).read_write_deep(&mut planes);
        // SAFETY: the kernel takes three levels of slices, and stays within their lengths.
        unsafe { launch.run(ONE_BLOCK) }
    });
    Ok(())
}

fn profiled(group: &mut Group, queue: &Queue) -> Result<()> {
    let (add, mut data) = (launcher(queue), Device::<[u32]>::zeroed(queue, 1)?);
    time(group, "launch, off", || add(&mut data));
    profile::start();
    time(group, "launch, on", || add(&mut data));
    Ok(())
}
