//! Copies beside candle's own queued work. `Var::set` and `copy` are work that needs no kernel.

use std::time::Duration;

use candle_core::{DType, Device, Tensor, Var};
use cuheap_candle::{TransferTo, safetensors};
use cuheap_support::{Gate, isolated, kernels};

use crate::{assert_same, gpus, noise};

const SIZES: [usize; 5] = [4 << 10, 64 << 10, 600_000, 2 << 20, 5 << 20];

fn stall(gpu: &Device) {
    let stream = gpu.as_cuda_device().unwrap().cuda_stream();
    kernels::stall(&stream, Duration::from_millis(50));
}

/// A tensor that has the elements of `expected` only once the stream has passed a stall.
fn written_late(expected: &Tensor, gpu: &Device) -> Tensor {
    let late = Var::from_tensor(&noise(0, DType::U8, expected.dims(), gpu)).unwrap();
    let source = expected.to_device(gpu).unwrap();
    stall(gpu);
    late.set(&source).unwrap();
    late.as_detached_tensor()
}

#[test]
fn an_upload_of_up_to_two_mebibytes_does_not_wait_for_the_stream() {
    isolated(&[], || {
        for gpu in gpus() {
            for len in SIZES.into_iter().filter(|&len| len <= 2 << 20) {
                let tensor = noise(1, DType::U8, &[len], &Device::Cpu);
                let gate = Gate::on(&gpu.as_cuda_device().unwrap().cuda_stream());
                let used = tensor.transfer_to(&gpu).unwrap().copy().unwrap();
                assert!(gate.is_shut(), "the upload of {len} bytes waited");
                // The source is free at once, though the GPU has not had its bytes yet.
                tensor
                    .slice_set(&tensor.zeros_like().unwrap(), 0, 0)
                    .unwrap();
                drop(gate);
                assert_same(&used, &noise(1, DType::U8, &[len], &Device::Cpu), len);
            }
        }
    });
}

#[test]
fn a_download_comes_after_earlier_work() {
    for gpu in gpus() {
        for len in SIZES {
            let expected = noise(2, DType::U8, &[len], &Device::Cpu);
            let found = written_late(&expected, &gpu)
                .transfer_to(&Device::Cpu)
                .unwrap();
            assert_same(&found, &expected, len);
        }
    }
}

#[test]
fn a_copy_between_devices_comes_after_earlier_work_and_before_the_free() {
    let gpus = gpus();
    for (from, to) in [(&gpus[0], &gpus[1]), (&gpus[1], &gpus[0])] {
        let expected = noise(3, DType::U8, &[4096], &Device::Cpu);
        let found = written_late(&expected, from).transfer_to(to).unwrap();
        assert_same(&found, &expected, "behind a stall of the source");

        let source = expected.to_device(from).unwrap();
        stall(to);
        let found = source.transfer_to(to).unwrap();
        drop(source);
        assert_same(&found, &expected, "behind a stall of the destination");
    }
}

#[test]
fn a_save_comes_after_earlier_work() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("late.safetensors");
    for (seed, gpu) in (4..).zip(gpus()) {
        let expected = noise(seed, DType::U8, &[100_000], &Device::Cpu);
        safetensors::save([("late", written_late(&expected, &gpu))], &path).unwrap();
        let found = candle_core::safetensors::load(&path, &Device::Cpu).unwrap();
        assert_same(&found["late"], &expected, seed);
    }
}

#[test]
fn threads_share_a_device() {
    for gpu in &gpus() {
        std::thread::scope(|scope| {
            for seed in 0..4 {
                scope.spawn(move || {
                    for len in SIZES {
                        let expected = noise(seed, DType::U8, &[len], &Device::Cpu);
                        let used = expected.transfer_to(gpu).unwrap().copy().unwrap();
                        assert_same(&used.transfer_to(&Device::Cpu).unwrap(), &expected, len);
                    }
                });
            }
        });
    }
}
