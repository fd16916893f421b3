//! All that needs CUDA.

mod file;
mod strides;
mod transfer;

use std::sync::{Arc, Mutex, PoisonError, Weak};

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::cublas::CudaBlas;
use candle_core::{CudaDevice, CudaStorage, Error};
use cuheap::Queue;

pub(crate) use file::{load, save};
pub(crate) use transfer::transfer;

/// The queue on `device`'s stream that this crate uses, for copies of your own. Every call gives the
/// same one.
#[must_use]
pub fn queue(device: &CudaDevice) -> Queue {
    // A queue keeps its stream alive, so it is the cuBLAS handle that shows when a device has gone.
    static QUEUES: Mutex<Vec<(Weak<CudaBlas>, Queue)>> = Mutex::new(Vec::new());

    let handle = Arc::downgrade(&device.cublas_handle());
    let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, queue)) = queues.iter().find(|(known, _)| known.ptr_eq(&handle)) {
        return queue.clone();
    }
    queues.retain(|(known, _)| known.strong_count() > 0);
    let queue = Queue::from(device.cuda_stream());
    queues.push((handle, queue.clone()));
    queue
}

fn size_of_storage(storage: &CudaStorage) -> usize {
    match_dtype!(&storage.slice, CudaStorageSlice(slice) => slice.num_bytes())
}

fn cuda_error(error: cuheap::Error) -> Error {
    Error::Cuda(Box::new(error)).bt()
}
