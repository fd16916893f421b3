//! candle tensors to and from the GPU through cuheap.

use candle_core::cuda::CudaDType;
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, Device, Error, Result, Storage, Tensor, WithDType};
use cuheap::{Queue, bytemuck::Pod};

/// Stands in for `tensor.to_device(gpu)`, where `tensor` holds `T`s.
pub fn to_gpu<T: WithDType + CudaDType + Pod>(tensor: &Tensor, gpu: &CudaDevice) -> Result<Tensor> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        candle_core::bail!("the tensor is not on the CPU")
    };
    let elements = &storage.as_slice::<T>()?[layout.start_offset()..][..tensor.elem_count()];
    let queue = Queue::from(gpu.cuda_stream());
    let on_gpu = queue.upload(elements).map_err(Error::wrap)?;
    let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(on_gpu, gpu.clone()));
    let no_gradient = BackpropOp::none();
    Ok(Tensor::from_storage(
        storage,
        tensor.shape(),
        no_gradient,
        false,
    ))
}

/// Stands in for `tensor.to_device(&Device::Cpu)`, where `tensor` holds `T`s.
pub fn to_cpu<T: WithDType + CudaDType + Pod>(tensor: &Tensor) -> Result<Tensor> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        candle_core::bail!("the tensor is not on a CUDA device")
    };
    let range = layout.start_offset()..layout.start_offset() + tensor.elem_count();
    let on_gpu = storage.as_cuda_slice::<T>()?.slice(range);
    let queue = Queue::from(storage.device.cuda_stream());
    let elements = queue.download(&on_gpu).map_err(Error::wrap)?;
    Tensor::from_vec(elements, tensor.shape(), &Device::Cpu)
}
