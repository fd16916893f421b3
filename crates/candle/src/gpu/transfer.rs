//! One tensor to, from or between CUDA devices.

use std::ops::Range;

use bytemuck::Pod;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaView, DeviceRepr};
use candle_core::{CpuStorage, CudaDevice, CudaStorage, Device, Result, Storage, Tensor};

use super::strides::Cut;
use super::{cuda_error, queue, size_of_storage};
use crate::storage::{host_bytes, span};

/// Copies of up to this size are left to candle's own calls, which are then as quick or quicker: a queue
/// orders its work with every thread's stream, and after a pause it must also wake its workers.
const LARGEST_SMALL: usize = 1 << 20;

/// An empty copy goes to the queue, since a GPU without memory pools refuses candle an empty block.
fn is_small(bytes: usize) -> bool {
    (1..=LARGEST_SMALL).contains(&bytes)
}

/// `tensor` is not on `device`, and tracks no gradient.
#[track_caller]
pub(crate) fn transfer(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    let has_metal_end = device.is_metal() || tensor.device().is_metal();
    let Some(cut) = Cut::of(tensor.layout()).filter(|_| !has_metal_end) else {
        return tensor.to_device(device);
    };
    let (storage, layout) = tensor.storage_and_layout();
    let on_gpu = |slice, gpu: &CudaDevice| {
        let device = gpu.clone();
        Storage::Cuda(CudaStorage { slice, device })
    };
    let copy = match (&*storage, device) {
        (Storage::Cpu(from), Device::Cuda(gpu)) => {
            let bytes = span(layout, tensor.dtype(), host_bytes(from).len())?;
            let slice = match_dtype!(from, CpuStorage(all) => in CudaStorageSlice: {
                upload(all, bytes, gpu)?
            });
            on_gpu(slice, gpu)
        }
        (Storage::Cuda(from), Device::Cpu) => {
            let bytes = span(layout, tensor.dtype(), size_of_storage(from))?;
            Storage::Cpu(
                match_dtype!(&from.slice, CudaStorageSlice(all) => in CpuStorage: {
                    download(all, bytes, &from.device)?
                }),
            )
        }
        (Storage::Cuda(from), Device::Cuda(gpu)) => {
            let bytes = span(layout, tensor.dtype(), size_of_storage(from))?;
            let slice = match_dtype!(&from.slice, CudaStorageSlice(all) => in CudaStorageSlice: {
                queue(gpu).upload(&view(all, bytes)).map_err(cuda_error)?
            });
            on_gpu(slice, gpu)
        }
        _ => unreachable!("one end is a CUDA device, and neither is a Metal one"),
    };
    cut.apply(copy, layout.shape())
}

fn indices<T>(bytes: Range<usize>) -> Range<usize> {
    bytes.start / size_of::<T>()..bytes.end / size_of::<T>()
}

fn view<T>(all: &CudaSlice<T>, bytes: Range<usize>) -> CudaView<'_, T> {
    all.slice(indices::<T>(bytes))
}

#[track_caller]
fn upload<T>(all: &[T], bytes: Range<usize>, gpu: &CudaDevice) -> Result<CudaSlice<T>>
where
    T: Pod + DeviceRepr,
{
    let elements = &all[indices::<T>(bytes)];
    match is_small(size_of_val(elements)) {
        true => gpu.clone_htod(elements),
        false => queue(gpu).upload(elements).map_err(cuda_error),
    }
}

#[track_caller]
fn download<T>(all: &CudaSlice<T>, bytes: Range<usize>, gpu: &CudaDevice) -> Result<Vec<T>>
where
    T: Pod + DeviceRepr,
{
    match is_small(bytes.len()) {
        true => gpu.clone_dtoh(&view(all, bytes)),
        false => queue(gpu).download(&view(all, bytes)).map_err(cuda_error),
    }
}
