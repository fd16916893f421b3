//! Captures one step of a decode loop as a CUDA graph, and replays it for each token.
//!
//! A step copies the latest tokens to the GPU, runs two kernels, and copies a score back. The
//! kernels stand in for a model: they shift the tokens and hash them.

use std::error::Error;

use cuheap::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cuheap::cudarc::driver::{LaunchConfig, PushKernelArg};
use cuheap::{Device, Pinned, Queue, bytemuck};
use cuheap_support::kernels;

cuheap_support::init!();

const STEPS: usize = 1000;
/// How many of the latest tokens the model sees.
const WINDOW: usize = 16;
const VOCABULARY: u64 = 50_000;
const BIAS: u32 = 7;

/// Slides the window over the token that `score` picks, and returns that token.
fn sample(window: &mut [u32], score: u64) -> u32 {
    window.rotate_left(1);
    window[WINDOW - 1] = (score % VOCABULARY) as u32;
    window[WINDOW - 1]
}

fn decode_on_cpu() -> Vec<u32> {
    let mut window = [0u32; WINDOW];
    let step = |_| {
        let hidden = window.map(|token| token + BIAS);
        sample(
            &mut window,
            kernels::checksum(bytemuck::cast_slice(&hidden)),
        )
    };
    (0..STEPS).map(step).collect()
}

fn decode_on_gpu(queue: &Queue) -> Result<Vec<u32>, Box<dyn Error>> {
    let stream = queue.stream();
    let embed = kernels::load(queue.context(), "add_u32");
    let project = kernels::load(queue.context(), "checksum_u8");

    // A graph holds addresses, so every buffer is made before the capture and outlives the graph.
    let mut window = Pinned::<[u32]>::try_zeroed(WINDOW)?;
    let mut score = Pinned::try_new(0u64)?;
    let mut hidden = Device::<[u32]>::zeroed(queue, WINDOW)?;
    let score_on_gpu = Device::new(queue, 0u64)?;
    // The kernels get bare addresses: a box would wait for its earlier work, which a capture forbids.
    let (hidden_address, score_address) = (hidden.as_ptr() as u64, score_on_gpu.as_ptr() as u64);
    let (words, bytes) = (WINDOW as u64, size_of::<[u32; WINDOW]>() as u64);
    let shape = LaunchConfig::for_num_elems(WINDOW as u32);

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    // SAFETY: the arguments are the kernels', and the host touches the buffers only between replays.
    unsafe {
        queue.enqueue_copy(&window, &mut hidden)?;
        stream
            .launch_builder(&embed)
            .arg(&words)
            .arg(&BIAS)
            .arg(&hidden_address)
            .launch(shape)?;
        stream
            .launch_builder(&project)
            .arg(&bytes)
            .arg(&hidden_address)
            .arg(&score_address)
            .launch(shape)?;
        queue.enqueue_copy(&score_on_gpu, &mut score)?;
    }
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    let step = |_| {
        graph.launch()?;
        queue.synchronize()?;
        Ok(sample(&mut window, *score))
    };
    (0..STEPS).map(step).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let tokens = decode_on_gpu(&Queue::open(0)?)?;
    if tokens != decode_on_cpu() {
        return Err("the tokens differ from the CPU's".into());
    }
    println!(
        "{STEPS} tokens from one graph on {} match the CPU; the first are {:?}",
        cuheap_support::platform(),
        &tokens[..4]
    );
    Ok(())
}
