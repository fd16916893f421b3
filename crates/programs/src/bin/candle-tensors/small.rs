//! Small tensors, timed call by call.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use cuheap_candle::TransferTo;
use cuheap_support::Gate;

use crate::{Transfer, random, require_equal};

/// The last two lie just above the size from which cuheap takes over, and at the largest whose upload
/// does not wait for the stream.
const SIZES: [(&str, usize); 5] = [
    ("4 KiB", 4 << 10),
    ("64 KiB", 64 << 10),
    ("600 kB", 600_000),
    ("1.1 MB", 1_100_000),
    ("2 MiB", 2 << 20),
];

#[derive(Clone, Copy)]
enum Stream {
    /// The time runs until the copy has ended.
    Idle,
    /// A kernel holds the stream, and the time runs until the call returns.
    Busy,
}

pub fn run(gpu: &Device, calls: u32) -> Result<()> {
    println!("Small tensors, median of {calls} calls, each result checked");
    for (size, bytes) in SIZES {
        let on_cpu = random(&[bytes / size_of::<f32>()])?;
        let on_gpu = on_cpu.to_device(gpu)?;
        for (what, from, to, stream) in [
            ("to the GPU", &on_cpu, gpu, Stream::Idle),
            ("to a busy GPU", &on_cpu, gpu, Stream::Busy),
            ("to the CPU", &on_gpu, &Device::Cpu, Stream::Idle),
        ] {
            let label = format!("{size} {what}");
            let versions: [Transfer; 2] = [Tensor::to_device, Tensor::transfer_to];
            let mut times = [Vec::new(), Vec::new()];
            for _ in 0..calls {
                for (transfer, times) in versions.iter().zip(&mut times) {
                    let timed = time(gpu, stream, || transfer(from, to));
                    let (time, copy) = timed.with_context(|| label.clone())?;
                    require_equal(&on_cpu, &copy).with_context(|| label.clone())?;
                    times.push(time);
                }
            }
            let [plain, with_cuheap] = times.map(|mut times| {
                times.sort_unstable();
                times[times.len() / 2].as_secs_f64() * 1e6
            });
            println!(
                "  {label:<21} plain {plain:7.1} µs   cuheap {with_cuheap:7.1} µs   ratio {:.2}",
                plain / with_cuheap
            );
        }
    }
    Ok(())
}

fn time(
    gpu: &Device,
    stream: Stream,
    transfer: impl FnOnce() -> candle_core::Result<Tensor>,
) -> Result<(Duration, Tensor)> {
    gpu.synchronize()?;
    let gate = match stream {
        Stream::Idle => None,
        Stream::Busy => Some(Gate::on(&gpu.as_cuda_device()?.cuda_stream())),
    };
    let start = Instant::now();
    let copy = transfer()?;
    match &gate {
        Some(gate) => ensure!(gate.is_shut(), "the call waited for the stream"),
        None if copy.device().is_cuda() => gpu.synchronize()?,
        None => {}
    }
    Ok((start.elapsed(), copy))
}
