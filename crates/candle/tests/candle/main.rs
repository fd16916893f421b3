//! cuheap-candle beside candle's own calls: on the CPU, and with the `cuda` feature on a GPU too.

mod files;
mod malformed;
mod manual;
#[cfg(feature = "cuda")]
mod ordering;
mod shards;
#[cfg(feature = "cuda")]
mod transfer;

use std::collections::HashMap;
use std::fmt::Debug;
use std::path::Path;

use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use cuheap_support::random;

cuheap_support::init!();

type Model = HashMap<String, Tensor>;

const WHOLE_BYTE_TYPES: [DType; 11] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3, F8E8M0]
};
const PACKED_TYPES: [DType; 3] = [DType::F4, DType::F6E2M3, DType::F6E3M2];

/// A GPU on candle's usual per-thread stream, and one on a stream of its own.
#[cfg(feature = "cuda")]
fn gpus() -> Vec<Device> {
    // Driver 580 can hang when a thread exits with work on its own stream, unless a queue has been made.
    cuheap::Queue::open(0).unwrap();
    let gpus = [Device::new_cuda(0), Device::new_cuda_with_stream(0)];
    gpus.map(Result::unwrap).into()
}

#[cfg(not(feature = "cuda"))]
fn gpus() -> Vec<Device> {
    Vec::new()
}

fn devices() -> Vec<Device> {
    [vec![Device::Cpu], gpus()].concat()
}

/// A tensor of random bits, NaNs among them, that candle has put on `device`.
fn noise(seed: u64, dtype: DType, shape: &[usize], device: &Device) -> Tensor {
    let bits = shape.iter().product::<usize>() * safetensors::Dtype::from(dtype).bitsize();
    Tensor::from_raw_buffer(&random::bytes(seed, bits.div_ceil(8)), dtype, shape, device).unwrap()
}

/// The elements in row-major order, read without cuheap.
fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    let (all, bits) = (
        storage_bytes(tensor),
        safetensors::Dtype::from(tensor.dtype()).bitsize(),
    );
    if tensor.elem_count() == 0 {
        return Vec::new();
    }
    if tensor.is_contiguous() {
        let start = tensor.layout().start_offset();
        return all[start * bits / 8..][..tensor.elem_count() * bits / 8].to_vec();
    }
    let elements = tensor
        .strided_index()
        .map(|index| &all[index * bits / 8..][..bits / 8]);
    elements.collect::<Vec<_>>().concat()
}

fn storage_bytes(tensor: &Tensor) -> Vec<u8> {
    macro_rules! of {
        ($($dtype:ident)*) => {
            match &*tensor.storage_and_layout().0 {
                $(Storage::Cpu(CpuStorage::$dtype(all)) => bytemuck::cast_slice(all).to_vec(),)*
                #[cfg(feature = "cuda")]
                Storage::Cuda(storage) => match &storage.slice {
                    $(candle_core::cuda::CudaStorageSlice::$dtype(all) => {
                        bytemuck::cast_slice(&storage.device.clone_dtoh(all).unwrap()).to_vec()
                    })*
                },
                _ => unreachable!(),
            }
        };
    }
    of!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
}

#[track_caller]
fn assert_same(found: &Tensor, expected: &Tensor, case: impl Debug) {
    let describe = |tensor: &Tensor| (tensor.dtype(), tensor.shape().clone());
    assert_eq!(describe(found), describe(expected), "{case:?}");
    assert!(bytes_of(found) == bytes_of(expected), "{case:?} differs");
}

#[track_caller]
fn assert_same_model(found: &Model, expected: &Model, device: &Device) {
    assert_eq!(found.len(), expected.len());
    for (name, expected) in expected {
        assert!(found[name].device().same_device(device), "{name}");
        assert_same(&found[name], expected, name);
    }
}

/// Checks that the error names `path` and says each of `words`.
#[track_caller]
fn assert_fails<T>(outcome: candle_core::Result<T>, path: &Path, words: &[&str]) {
    let message = outcome.err().expect("it should fail").to_string();
    for word in [&format!("{path:?}")[..]].iter().chain(words) {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}

/// Every file of `folder`, with its contents.
fn contents(folder: &Path) -> std::collections::BTreeMap<String, Vec<u8>> {
    let entries = std::fs::read_dir(folder).unwrap().map(Result::unwrap);
    let read = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap();
        (name, std::fs::read(entry.path()).unwrap())
    };
    entries.map(read).collect()
}

/// Every element type, with odd, empty and scalar shapes, and a tensor of several megabytes.
fn sample_model(device: &Device) -> Model {
    let mut model = Model::new();
    for (seed, dtype) in (0..).zip(WHOLE_BYTE_TYPES) {
        for shape in [&[3, 7][..], &[], &[0, 5]] {
            model.insert(
                format!("{dtype:?} {shape:?}"),
                noise(seed, dtype, shape, device),
            );
        }
    }
    model.insert(
        "lärge \"one\"".into(),
        noise(99, DType::F32, &[1201, 1021], device),
    );
    model
}

type View = fn(&Tensor) -> candle_core::Result<Tensor>;

/// Views of a tensor of three axes, each of at least five.
fn views() -> [(&'static str, View); 13] {
    use candle_core::IndexOp;
    [
        ("whole", |it| Ok(it.clone())),
        ("offset", |it| it.narrow(0, 1, 3)),
        ("scalar", |it| {
            it.narrow(0, 2, 1)?
                .narrow(1, 3, 1)?
                .narrow(2, 4, 1)?
                .reshape(())
        }),
        ("empty", |it| it.narrow(1, 2, 0)),
        ("empty at the end", |it| it.narrow(0, it.dim(0)?, 0)),
        ("transposed", |it| it.transpose(0, 2)),
        ("narrowed", |it| it.i((1.., 2..4, 3..))),
        ("column", |it| it.i((.., .., 4))),
        ("narrowed and permuted", |it| {
            it.i((1.., .., 1..3))?.permute((1, 2, 0))
        }),
        ("broadcast", |it| it.i(4)?.broadcast_left(2)),
        ("broadcast within", |it| {
            it.i((.., 1..2, 2..))?
                .broadcast_as((it.dim(0)?, 3, it.dim(2)? - 2))
        }),
        ("broadcast scalar", |it| {
            it.i((1, 2, 3))?.broadcast_as((2, 3))
        }),
        ("unfolded", |it| it.i((.., 0))?.unfold(1, 3, 2)),
    ]
}
