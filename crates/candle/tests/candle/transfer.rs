//! `transfer_to` gives what `to_device` gives.

use std::sync::Arc;

use candle_core::{DType, Device, IndexOp, Tensor, Var};
use cuheap_candle::{TransferTo, queue};
use cuheap_support::{isolated, on_simulator, sim, skip};

use crate::{PACKED_TYPES, WHOLE_BYTE_TYPES, assert_same, gpus, noise, storage_bytes, views};

fn check_views(dtype: DType, shape: &[usize], gpu: &Device) {
    let (on_cpu, on_gpu) = (
        noise(1, dtype, shape, &Device::Cpu),
        noise(1, dtype, shape, gpu),
    );
    for (name, view) in views() {
        // This layout is left to candle, which cannot move this type.
        if (name, dtype) == ("unfolded", DType::F8E8M0) {
            continue;
        }
        let expected = view(&on_cpu).unwrap();
        let up = expected.transfer_to(gpu).expect(name);
        let down = view(&on_gpu)
            .unwrap()
            .transfer_to(&Device::Cpu)
            .expect(name);
        assert!(up.device().same_device(gpu) && down.device().is_cpu());
        for found in [up, down] {
            assert_same(&found, &expected, (name, dtype, shape));
            for axis in (0..found.rank()).filter(|&axis| found.dims()[axis] > 1) {
                let is_kept = found.stride()[axis] == expected.stride()[axis];
                assert!(is_kept || found.elem_count() == 0, "{name}");
            }
        }
    }
}

#[test]
fn every_view_of_every_type_arrives() {
    for gpu in gpus() {
        for dtype in WHOLE_BYTE_TYPES {
            check_views(dtype, &[5, 7, 9], &gpu);
        }
        check_views(DType::F64, &[5, 131, 517], &gpu);
    }
}

#[test]
fn every_type_arrives_at_every_size() {
    for gpu in gpus() {
        for dtype in WHOLE_BYTE_TYPES.into_iter().chain(PACKED_TYPES) {
            for len in [0, 4, (3 << 20) + 4] {
                let expected = noise(2, dtype, &[len], &Device::Cpu);
                let up = expected.transfer_to(&gpu).unwrap();
                let down = up.transfer_to(&Device::Cpu).unwrap();
                for found in [up, down] {
                    assert_eq!((found.dtype(), found.dims()), (dtype, &[len][..]));
                    assert!(
                        storage_bytes(&found) == storage_bytes(&expected),
                        "{dtype:?} {len}"
                    );
                }
            }
        }
    }
}

#[test]
fn every_view_passes_between_cuda_devices() {
    let [from, to] = &gpus()[..] else {
        unreachable!()
    };
    let tensor = noise(3, DType::I16, &[5, 7, 9], from);
    for (name, view) in views() {
        let expected = view(&tensor).unwrap();
        let there = expected.transfer_to(to).unwrap();
        assert!(there.device().same_device(to));
        assert_same(&there, &expected, name);
        assert_same(&there.transfer_to(from).unwrap(), &expected, name);
    }
}

#[test]
fn a_view_takes_only_its_part_of_the_storage() {
    let gpu = gpus().remove(0);
    let view = noise(4, DType::U8, &[100, 100], &Device::Cpu)
        .i((10..12, 5..8))
        .unwrap();
    let copy = view.t().unwrap().transfer_to(&gpu).unwrap();
    assert_eq!(copy.stride(), [1, 100]);
    assert_eq!(storage_bytes(&copy).len(), 103);
}

#[test]
fn packed_elements_move_from_whole_bytes_only() {
    let gpu = gpus().remove(0);
    let tensor = Tensor::from_raw_buffer(&[1, 2, 3, 4], DType::F4, &[8], &Device::Cpu).unwrap();
    let copy = tensor.i(2..6).unwrap().transfer_to(&gpu).unwrap();
    assert_eq!(storage_bytes(&copy), [2, 3]);
    let error = tensor.i(1..5).unwrap().transfer_to(&gpu).unwrap_err();
    assert!(error.to_string().contains("middle of a byte"), "{error}");
}

#[test]
fn a_tensor_that_is_there_already_is_not_copied() {
    for gpu in gpus() {
        let tensor = noise(5, DType::F32, &[3], &gpu);
        assert_eq!(tensor.transfer_to(&gpu).unwrap().id(), tensor.id());
    }
}

#[test]
fn gradients_are_still_tracked() {
    let gpu = gpus().remove(0);
    let variable = Var::from_tensor(&noise(6, DType::F32, &[1 << 19], &Device::Cpu)).unwrap();
    let back = variable
        .transfer_to(&gpu)
        .unwrap()
        .transfer_to(&Device::Cpu)
        .unwrap();
    assert_same(&back, &variable, "the variable");
    assert!(
        back.sorted_nodes()
            .iter()
            .any(|node| node.id() == variable.id())
    );
}

#[test]
fn a_device_has_one_queue_which_does_not_outlive_it_for_long() {
    let [second, first] = gpus().try_into().unwrap();
    noise(7, DType::U8, &[2 << 20], &Device::Cpu)
        .transfer_to(&first)
        .unwrap();
    let last_path = |device: &Device| queue(device.as_cuda_device().unwrap()).last_path();
    assert!(last_path(&first.clone()).is_some());

    let stream = Arc::downgrade(&first.as_cuda_device().unwrap().cuda_stream());
    drop(first);
    assert_eq!(last_path(&second), None);
    assert_eq!(stream.strong_count(), 0);
}

#[test]
fn small_tensors_take_no_more_driver_calls_than_to_device() {
    if !on_simulator() {
        return skip("only the simulator counts calls");
    }
    isolated(&[], || {
        let calls = |transfer: &dyn Fn() -> candle_core::Result<Tensor>| {
            let before = sim::total_calls();
            transfer().unwrap();
            sim::total_calls() - before
        };
        for gpu in gpus() {
            for len in [4 << 10, 64 << 10, 600_000] {
                for (from, to) in [(&Device::Cpu, &gpu), (&gpu, &Device::Cpu)] {
                    let tensor = noise(8, DType::U8, &[len], from);
                    let theirs = calls(&|| tensor.to_device(to));
                    let ours = calls(&|| tensor.transfer_to(to));
                    assert!(
                        (1..=theirs).contains(&ours),
                        "{ours} and {theirs} for {len}"
                    );
                }
            }
        }
    });
}

#[test]
fn a_full_gpu_is_an_error_that_can_be_told_apart() {
    isolated(&[("CUHEAP_SIM_DEVICE_BYTES", "4194304")], || {
        let gpu = gpus().remove(0);
        let outcome = noise(9, DType::U8, &[8 << 20], &Device::Cpu).transfer_to(&gpu);
        let mut error = outcome.unwrap_err();
        if let candle_core::Error::WithBacktrace { inner, .. } = error {
            error = *inner;
        }
        let candle_core::Error::Cuda(error) = error else {
            panic!("{error}")
        };
        let kind = error.downcast_ref().map(cuheap::Error::kind);
        assert_eq!(kind, Some(cuheap::ErrorKind::OutOfMemory));
    });
}
