//! `Device<T>`. Its constructors copy, so they are with the queue.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;
use cudarc::driver::CudaSlice;

use super::region::KernelAddress;
use super::{Contents, DeviceMemory, DeviceView, DeviceViewMut, HasRegion, Region};
use crate::order::Access;
use crate::{Kind, Result};

/// A `T` or `[T]` in a GPU's memory.
///
/// It remembers the queued work that uses each part of it, so work on any queue waits for just
/// what it conflicts with. Dropping it never blocks. The memory comes from a pool, which
/// [`trim`](crate::trim) empties.
pub struct Device<T: ?Sized> {
    memory: DeviceMemory,
    len: usize,
    pub(super) kernel_address: KernelAddress,
    _contents: PhantomData<T>,
}

impl<T: ?Sized + Contents> Device<T> {
    /// `memory` must have room for `len` elements.
    pub(crate) fn from_memory(memory: DeviceMemory, len: usize) -> Self {
        Self {
            memory,
            len,
            kernel_address: KernelAddress::default(),
            _contents: PhantomData,
        }
    }

    /// Always [`Kind::Device`].
    pub fn kind(&self) -> Kind {
        Kind::Device
    }

    /// The GPU that holds it.
    pub fn ordinal(&self) -> usize {
        self.memory.home().gpu().ordinal()
    }

    /// Its device address, which the host must not dereference. The box does not know of work
    /// that is queued on the bare address.
    pub fn as_ptr(&self) -> *const T::Elem {
        self.memory.bytes().start as *const T::Elem
    }

    /// Waits for all the queued work that uses the box.
    pub fn wait(&mut self) -> Result<()> {
        self.region().uses.wait(self.memory.bytes(), Access::Write)
    }

    /// Hands the memory to cudarc with no copy, once the queued work that uses it has ended.
    pub fn into_cuda_slice(self) -> Result<CudaSlice<T::Elem>> {
        self.memory.into_slice(self.len)
    }
}

impl<T: Pod> Device<[T]> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part of the box.
    ///
    /// # Panics
    /// If `range` does not lie within the box.
    #[track_caller]
    pub fn view(&self, range: impl RangeBounds<usize>) -> DeviceView<'_, T> {
        DeviceView::new(self.region().part(range))
    }

    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceViewMut<'_, T> {
        DeviceViewMut::new(self.region().part(range))
    }
}

impl<T: ?Sized + Contents> HasRegion for Device<T> {
    fn region(&self) -> Region<'_> {
        self.memory.region::<T::Elem>(0, self.len)
    }
}

impl<T: ?Sized + Contents> fmt::Debug for Device<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, address, ordinal) = (self.len, self.as_ptr(), self.ordinal());
        write!(f, "Device({len} elements at {address:p} on GPU {ordinal})")
    }
}
