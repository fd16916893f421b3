//! Tensors between a file and a CUDA device, all in one pipeline.

use std::collections::HashMap;
use std::fs::File;
use std::ptr;

use bytemuck::Pod;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaView};
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, Result, Storage, Tensor};
use cuheap::Queue;

use super::{cuda_error, queue, size_of_storage};
use crate::safetensors::Entry;
use crate::storage::span;

/// The tensors of `entries`, whose bytes in `file` are those that candle keeps.
pub(crate) fn load(file: &File, entries: &[Entry], gpu: &CudaDevice) -> Result<Vec<Tensor>> {
    let queue = queue(gpu);
    let allocate = |entry: &Entry| -> Result<_> {
        Ok(match_dtype!(entry.dtype, DType => in CudaStorageSlice: {
            unwritten(&queue, entry.size)?
        }))
    };
    let mut slices = entries.iter().map(allocate).collect::<Result<Vec<_>>>()?;
    let mut load = queue.load_file(file);
    for (entry, slice) in entries.iter().zip(&mut slices) {
        match_dtype!(slice, CudaStorageSlice(slice) => load.range(entry.offset, slice));
    }
    load.run().map_err(cuda_error)?;

    let tensors = entries.iter().zip(slices).map(|(entry, slice)| {
        let device = gpu.clone();
        let storage = Storage::Cuda(CudaStorage { slice, device });
        Tensor::from_storage(storage, &entry.shape[..], BackpropOp::none(), false)
    });
    Ok(tensors.collect())
}

fn unwritten<T: Pod>(queue: &Queue, bytes: usize) -> Result<CudaSlice<T>> {
    queue.unwritten(bytes / size_of::<T>()).map_err(cuda_error)
}

/// Writes contiguous tensors of `gpu` to `file`, each at its offset.
pub(crate) fn save(file: &File, tensors: &[(u64, &Tensor)], gpu: &CudaDevice) -> Result<()> {
    // Tied weights share their storage, and taking its lock twice would deadlock with a waiting writer.
    let identity = |tensor: &Tensor| ptr::from_ref(&*tensor.storage_and_layout().0);
    let identities: Vec<_> = tensors.iter().map(|(_, tensor)| identity(tensor)).collect();
    let mut locked = HashMap::new();
    for (identity, (_, tensor)) in identities.iter().zip(tensors) {
        (locked.entry(identity)).or_insert_with(|| tensor.storage_and_layout().0);
    }

    let mut views = Vec::new();
    for (identity, (_, tensor)) in identities.iter().zip(tensors) {
        let Storage::Cuda(storage) = &*locked[identity] else {
            unreachable!("the tensor is on a CUDA device");
        };
        let all = as_bytes(storage);
        views.push(all.slice(span(tensor.layout(), tensor.dtype(), all.len())?));
    }
    let queue = queue(gpu);
    let mut save = queue.save_file(file);
    for ((offset, _), view) in tensors.iter().zip(&views) {
        save.range(*offset, view);
    }
    save.run().map_err(cuda_error)
}

fn as_bytes(storage: &CudaStorage) -> CudaView<'_, u8> {
    let size = size_of_storage(storage);
    // SAFETY: any memory can be viewed as bytes.
    let view =
        unsafe { match_dtype!(&storage.slice, CudaStorageSlice(all) => all.transmute(size)) };
    view.expect("that is the slice's size")
}
