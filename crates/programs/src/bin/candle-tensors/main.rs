//! Moves candle tensors to the GPU and back, with `to_device` and with cuheap.

mod transfer;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use candle_core::cuda::CudaDType;
use candle_core::{Device, IndexOp, Tensor, WithDType};
use clap::Parser;
use cuheap_programs::Race;
use rayon::prelude::*;

use transfer::{to_cpu, to_gpu};

/// Moves candle tensors to the GPU and back, with `to_device` and with cuheap.
#[derive(Parser)]
struct Options {
    /// The number of tensors
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    tensors: u32,
    /// The size of each
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
    mib: u32,
    #[command(flatten)]
    race: Race,
}

fn main() -> Result<()> {
    let Options { tensors, mib, race } = Options::parse();
    race.open_gpu()?;
    let device = Device::new_cuda(race.gpu)?;
    let gpu = device.as_cuda_device()?;
    let on_cpu = (0..tensors).map(|_| random::<f32>([mib as usize, 512, 512]));
    let on_cpu = on_cpu.collect::<Result<Vec<_>>>()?;
    let bytes = (tensors as usize * mib as usize) << 20;

    let move_all = |tensors: &[Tensor], move_one: &dyn Fn(&Tensor) -> _| -> Result<Vec<Tensor>> {
        let moved: candle_core::Result<_> = tensors.iter().map(move_one).collect();
        device.synchronize()?;
        Ok(moved?)
    };
    let compare = |plain: &Vec<Tensor>, with_cuheap: &Vec<Tensor>| {
        let mut pairs = on_cpu
            .iter()
            .zip(plain)
            .chain(on_cpu.iter().zip(with_cuheap));
        pairs.try_for_each(|(expected, found)| require_equal::<f32>(expected, found))
    };
    race.run(
        &format!("{tensors} tensors to the GPU"),
        bytes,
        || move_all(&on_cpu, &|tensor| tensor.to_device(&device)),
        || move_all(&on_cpu, &|tensor| to_gpu::<f32>(tensor, gpu)),
        compare,
    )?;
    let on_gpu = move_all(&on_cpu, &|tensor| tensor.to_device(&device))?;
    race.run(
        &format!("{tensors} tensors to the CPU"),
        bytes,
        || move_all(&on_gpu, &|tensor| tensor.to_device(&Device::Cpu)),
        || move_all(&on_gpu, &|tensor| to_cpu::<f32>(tensor)),
        compare,
    )?;

    check_layouts::<f32>(&device)?;
    check_layouts::<half::bf16>(&device)?;
    check_layouts::<u8>(&device)?;
    check_between_kernels(&on_cpu[0], &device)?;
    println!("Offset, strided and empty layouts, and copies between kernels: results equal");
    Ok(())
}

/// Whole numbers that every element type holds.
fn random<T: WithDType>(shape: [usize; 3]) -> Result<Tensor> {
    let indices = (0..shape.iter().product()).into_par_iter();
    let elements = indices.map(|_: usize| T::from_f64(fastrand::u8(..).into()));
    Ok(Tensor::from_vec(elements.collect(), &shape, &Device::Cpu)?)
}

/// Reads both with candle alone.
fn require_equal<T: WithDType>(expected: &Tensor, found: &Tensor) -> Result<()> {
    let elements = |tensor: &Tensor| {
        tensor
            .to_device(&Device::Cpu)?
            .flatten_all()?
            .to_vec1::<T>()
    };
    ensure!(expected.shape() == found.shape(), "the shapes differ");
    ensure!(elements(expected)? == elements(found)?, "elements differ");
    Ok(())
}

fn check_layouts<T: WithDType + CudaDType + Pod>(device: &Device) -> Result<()> {
    type Layout = fn(&Tensor) -> candle_core::Result<Tensor>;
    let layouts: [(&str, Layout); 7] = [
        ("whole", |tensor| Ok(tensor.clone())),
        ("offset", |tensor| tensor.i(1..4)),
        ("scalar", |tensor| tensor.i((2, 3, 5))),
        ("empty", |tensor| tensor.i(2..2)),
        ("transposed", |tensor| tensor.transpose(0, 2)),
        ("narrowed", |tensor| tensor.i((1.., 7..200, 3..))),
        ("broadcast", |tensor| tensor.i(4)?.broadcast_left(3)),
    ];
    let on_cpu = random::<T>([5, 301, 517])?;
    let on_gpu = on_cpu.to_device(device)?;
    for (name, view) in layouts {
        let check = || {
            let expected = view(&on_cpu)?;
            let uploaded = to_gpu::<T>(&expected, device.as_cuda_device()?)?;
            require_equal::<T>(&expected, &uploaded)?;
            require_equal::<T>(&expected, &to_cpu::<T>(&view(&on_gpu)?)?)
        };
        check().with_context(|| format!("the {name} tensor of {:?}", T::DTYPE))?;
    }
    Ok(())
}

/// The copies must be in order with candle's kernels, with no wait by the caller.
fn check_between_kernels(on_cpu: &Tensor, device: &Device) -> Result<()> {
    let on_gpu = to_gpu::<f32>(on_cpu, device.as_cuda_device()?)?;
    let squares = to_cpu::<f32>(&on_gpu.sqr()?)?;
    require_equal::<f32>(&on_cpu.sqr()?, &squares).context("a tensor squared on the GPU")
}
