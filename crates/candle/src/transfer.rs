//! Tensors from one device to another.

use candle_core::{Device, Result, Tensor};

use crate::gpu;

/// Gives tensors a quicker [`to_device`](Tensor::to_device).
pub trait TransferTo {
    /// The same tensor on `device`, for any element type and any layout.
    ///
    /// - Of a view, it copies only the stretch of storage from the first element to the last, and the
    ///   result has the same strides.
    /// - The copy comes after the device's earlier work and before its later work. An upload of up to
    ///   2 MiB returns without waiting for that earlier work.
    /// - Gradients flow back through it. Only candle's own copy can arrange that, so a tensor that
    ///   tracks them moves at the speed of `to_device`, unless you [`detach`](Tensor::detach) it.
    ///
    /// # Errors
    /// If either device has no room, or the GPU has failed. A [`Cuda`](candle_core::Error::Cuda) error
    /// holds cuheap's or candle's own.
    fn transfer_to(&self, device: &Device) -> Result<Tensor>;
}

impl TransferTo for Tensor {
    #[track_caller]
    fn transfer_to(&self, device: &Device) -> Result<Tensor> {
        let has_cuda_end = device.is_cuda() || self.device().is_cuda();
        match has_cuda_end && !self.device().same_device(device) && !self.track_op() {
            true => gpu::transfer(self, device),
            false => self.to_device(device),
        }
    }
}
