//! The constructors of `Device<T>`.

use std::slice;

use bytemuck::Pod;

use crate::Result;
use crate::buffer::{Contents, Device, DeviceMemory};
use crate::transfer::call::Call;
use crate::transfer::end::{Destination, Source};
use crate::transfer::path::Timing;
use crate::transfer::queue::Queue;

impl<T: ?Sized + Contents> Device<T> {
    #[track_caller]
    fn copy_of<S: ?Sized + Source<Elem = T::Elem>>(queue: &Queue, src: &S) -> Result<Self> {
        let (call, len) = (Call::begin(queue)?, src.element_count());
        let mut this = Self::from_memory(DeviceMemory::new::<T::Elem>(call.stream(), len)?, len);
        call.copy_whole(
            &src.as_end(queue.stream()),
            &this.as_end_mut(queue.stream()),
        )?;
        Ok(this)
    }
}

impl<T: Pod> Device<T> {
    /// Copies `value` to the GPU of `queue`.
    #[track_caller]
    pub fn new(queue: &Queue, value: T) -> Result<Self> {
        Self::copy_of(queue, slice::from_ref(&value))
    }

    /// Copies the value to the host.
    #[track_caller]
    pub fn get(&self, queue: &Queue) -> Result<T> {
        let mut value = T::zeroed();
        queue.copy(self, slice::from_mut(&mut value))?;
        Ok(value)
    }
}

impl<T: Pod> Device<[T]> {
    /// Copies `src` to the GPU of `queue`.
    #[track_caller]
    pub fn from_slice<S: ?Sized + Source<Elem = T>>(queue: &Queue, src: &S) -> Result<Self> {
        Self::copy_of(queue, src)
    }

    /// `len` zeros on the GPU of `queue`. It does not wait.
    pub fn zeroed(queue: &Queue, len: usize) -> Result<Self> {
        let call = Call::begin(queue)?;
        let mut zeros = Self::from_memory(DeviceMemory::new::<T>(call.stream(), len)?, len);
        call.fill_with_zeros(&zeros.as_end_mut(queue.stream()), Timing::Queued)?;
        Ok(zeros)
    }

    /// `len` elements with whatever values the GPU's memory held. It does not wait.
    ///
    /// This is safe, because the host sees device memory only through copies, and any bytes are a
    /// `T`.
    pub fn unwritten(queue: &Queue, len: usize) -> Result<Self> {
        let call = Call::begin(queue)?;
        Ok(Self::from_memory(
            DeviceMemory::new::<T>(call.stream(), len)?,
            len,
        ))
    }
}
