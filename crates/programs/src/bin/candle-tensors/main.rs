//! Moves, loads and saves candle tensors, with candle's own calls and with cuheap-candle.

mod files;
mod small;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, IndexOp, Tensor};
use clap::Parser;
use cuheap_candle::TransferTo;
use cuheap_programs::Race;
use rayon::prelude::*;

cuheap_support::init!();

/// Moves, loads and saves candle tensors, with candle's own calls and with cuheap-candle. The files
/// go to a temporary folder, which TMPDIR chooses.
#[derive(Parser)]
struct Options {
    /// The number of large tensors
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    tensors: u32,
    /// The size of each
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
    mib: u32,
    /// Timed calls of each version, for each small tensor
    #[arg(long, default_value_t = 501, value_parser = clap::value_parser!(u32).range(1..))]
    calls: u32,
    #[command(flatten)]
    race: Race,
}

/// candle's way to move a tensor, or cuheap's.
type Transfer = fn(&Tensor, &Device) -> candle_core::Result<Tensor>;

fn main() -> Result<()> {
    let Options {
        tensors,
        mib,
        calls,
        race,
    } = Options::parse();
    race.open_gpu()?;
    let gpu = Device::new_cuda(race.gpu)?;
    small::run(&gpu, calls)?;

    let on_cpu = (0..tensors).map(|_| random(&[mib as usize, 512, 512]));
    let on_cpu = on_cpu.collect::<Result<Vec<_>>>()?;
    let transfer_all = |tensors: &[Tensor], transfer: Transfer, to: &Device| -> Result<Vec<_>> {
        let moved: candle_core::Result<_> = tensors.iter().map(|it| transfer(it, to)).collect();
        gpu.synchronize()?;
        Ok(moved?)
    };
    let on_gpu = transfer_all(&on_cpu, Tensor::to_device, &gpu)?;
    let cut = |tensors: &[Tensor]| -> candle_core::Result<Vec<_>> {
        tensors.iter().map(|it| it.i((.., 1.., 3..))?.t()).collect()
    };
    for (what, from, to) in [
        ("tensors to the GPU", &on_cpu, &gpu),
        ("tensors to the CPU", &on_gpu, &Device::Cpu),
        ("strided views to the GPU", &cut(&on_cpu)?, &gpu),
        ("strided views to the CPU", &cut(&on_gpu)?, &Device::Cpu),
    ] {
        race.run(
            &format!("{tensors} {what}"),
            from.iter().map(size_of_tensor).sum(),
            || transfer_all(from, Tensor::to_device, to),
            || transfer_all(from, Tensor::transfer_to, to),
            |plain, with_cuheap| {
                let mut pairs = plain.iter().zip(with_cuheap);
                pairs.try_for_each(|(expected, found)| require_equal(expected, found))
            },
        )?;
    }
    files::run(&race, &on_gpu)?;
    check_between_kernels(&on_cpu[0], &gpu)
}

/// Whole numbers, whose squares are exact.
fn random(shape: &[usize]) -> Result<Tensor> {
    let indices = (0..shape.iter().product()).into_par_iter();
    let elements = indices.map(|_: usize| f32::from(fastrand::u8(..)));
    Ok(Tensor::from_vec(elements.collect(), shape, &Device::Cpu)?)
}

fn size_of_tensor(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// Reads both with candle alone.
fn require_equal(expected: &Tensor, found: &Tensor) -> Result<()> {
    let elements = |it: &Tensor| it.to_device(&Device::Cpu)?.flatten_all()?.to_vec1::<f32>();
    ensure!(expected.shape() == found.shape(), "the shapes differ");
    ensure!(elements(expected)? == elements(found)?, "elements differ");
    Ok(())
}

/// The copies must be in order with candle's kernels, with no wait by the caller, and those kernels
/// must read a view's copy rightly.
fn check_between_kernels(on_cpu: &Tensor, gpu: &Device) -> Result<()> {
    if cuheap_support::on_simulator() {
        println!("SKIPPED copies between kernels: the simulator cannot run candle's");
        return Ok(());
    }
    for tensor in [
        on_cpu.clone(),
        on_cpu.i((.., 1.., 3..))?.t()?,
        on_cpu.i((0, 7))?,
    ] {
        let squares = tensor.transfer_to(gpu)?.sqr()?.transfer_to(&Device::Cpu)?;
        require_equal(&tensor.sqr()?, &squares).context("a tensor squared on the GPU")?;
    }
    println!("Copies between kernels: results equal");
    Ok(())
}
