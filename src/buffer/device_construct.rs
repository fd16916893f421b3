//! Making `Device<T>`.

use std::slice;

use bytemuck::Pod;

use super::{Contents, Device};
use crate::copy::{Element, Queue, Source};
use crate::gpu::{Access, DeviceMemory, size_of_block};
use crate::heap::{Charge, Pool, Scope};
use crate::{Kind, Result};

/// `size` bytes that nothing has written. A recycled block needs no driver call, not even one to make
/// the context current.
#[inline]
fn allocate(queue: &Queue, size: usize) -> Result<DeviceMemory> {
    let _own = Scope::for_own_state();
    DeviceMemory::recycled(queue.home(), size).map_or_else(
        || (queue.call()).and_then(|_call| DeviceMemory::fresh(queue.home(), size)),
        Ok,
    )
}

impl<T: ?Sized + Contents> Device<T> {
    /// `len` elements that nothing has written. The queue's context must be current.
    fn allocate(queue: &Queue, len: usize) -> Result<Self> {
        let memory = DeviceMemory::new::<T::Elem>(queue.home(), len)?;
        Ok(Self::owning(memory, len))
    }

    #[track_caller]
    fn copy_of<S: ?Sized + Source<Elem = T::Elem>>(queue: &Queue, src: &S) -> Result<Self> {
        let call = queue.call()?;
        let src = src.byte_range(queue.inspector()?);
        let this = Self::allocate(queue, src.len)?;
        queue.copy_whole(&call, src, this.tracked().with(Access::Write))?;
        Ok(this)
    }
}

impl<T: Element> Device<T> {
    /// Copies `value` to the GPU of `queue`. It does not wait for the queue.
    #[track_caller]
    pub fn new(queue: &Queue, value: T) -> Result<Self> {
        Self::copy_of(queue, slice::from_ref(&value))
    }
}

impl<T: Element> Device<[T]> {
    /// Copies `src` to the GPU of `queue`, and returns when [`Queue::upload`] would.
    #[track_caller]
    pub fn from_slice<S: ?Sized + Source<Elem = T>>(queue: &Queue, src: &S) -> Result<Self> {
        Self::copy_of(queue, src)
    }

    /// `len` zeros on the GPU of `queue`. It does not wait.
    pub fn zeroed(queue: &Queue, len: usize) -> Result<Self> {
        let call = queue.call()?;
        let zeros = Self::allocate(queue, len)?;
        call.fill_with_zeros(zeros.tracked().with(Access::Write))?;
        Ok(zeros)
    }

    /// As [`zeroed`](Self::zeroed), counted against a [`Pool`] of device memory until the box is
    /// dropped or handed to cudarc.
    ///
    /// # Errors
    /// [`LimitReached`](crate::ErrorKind::LimitReached) if the pool is full, and
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if it is of another kind.
    pub fn try_zeroed_in(queue: &Queue, len: usize, pool: &Pool) -> Result<Self> {
        Self::try_in_pool(queue, len, pool)?.filled_with_zeros(queue)
    }

    /// As [`try_zeroed_in`](Self::try_zeroed_in), but a full pool makes the task wait for room, as
    /// [`Pinned::uninit_in`](crate::Pinned::uninit_in) does.
    pub async fn zeroed_in(queue: &Queue, len: usize, pool: &Pool) -> Result<Self> {
        (Self::in_pool(queue, len, pool).await?).filled_with_zeros(queue)
    }

    fn try_in_pool(queue: &Queue, len: usize, pool: &Pool) -> Result<Self> {
        let size = pool.require(Kind::Device).and(size_of_block::<T>(len))?;
        let block = pool.try_charge(size, || allocate(queue, size))?;
        Ok(Self::charged(block, len))
    }

    async fn in_pool(queue: &Queue, len: usize, pool: &Pool) -> Result<Self> {
        let size = pool.require(Kind::Device).and(size_of_block::<T>(len))?;
        let block = pool.charge(size, || allocate(queue, size)).await?;
        Ok(Self::charged(block, len))
    }

    fn charged((memory, charge): (DeviceMemory, Charge), len: usize) -> Self {
        let _own = Scope::for_own_state();
        Self::owning(memory.charged(charge), len)
    }

    fn filled_with_zeros(self, queue: &Queue) -> Result<Self> {
        (queue.call()?).fill_with_zeros(self.tracked().with(Access::Write))?;
        Ok(self)
    }
}

impl<T: Pod> Device<[T]> {
    /// `len` elements with whatever values the GPU's memory held. It does not wait.
    ///
    /// This is safe, because the host sees device memory only through copies, and any bytes are a
    /// `T`.
    pub fn unwritten(queue: &Queue, len: usize) -> Result<Self> {
        let _own = Scope::for_own_state();
        Ok(Self::owning(
            allocate(queue, size_of_block::<T>(len)?)?,
            len,
        ))
    }

    /// As [`try_zeroed_in`](Self::try_zeroed_in), for [`unwritten`](Self::unwritten) elements.
    pub fn try_unwritten_in(queue: &Queue, len: usize, pool: &Pool) -> Result<Self> {
        Self::try_in_pool(queue, len, pool)
    }

    /// As [`zeroed_in`](Self::zeroed_in), for [`unwritten`](Self::unwritten) elements.
    pub async fn unwritten_in(queue: &Queue, len: usize, pool: &Pool) -> Result<Self> {
        Self::in_pool(queue, len, pool).await
    }
}
