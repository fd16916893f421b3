//! `Device<T>`.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::{fmt, slice};

use bytemuck::Pod;
use cudarc::driver::CudaSlice;

use super::{Contents, DeviceView, DeviceViewMut};
use crate::copy::{Element, Queue};
use crate::gpu::{Access, ByteRange, DeviceMemory, new_slice};
use crate::{Failed, Kind, Result};

/// A `T` or `[T]` in a GPU's memory.
///
/// It remembers the queued work that uses each part of it, so work on any queue waits for just
/// what it conflicts with. Dropping it never blocks. Its memory is kept for the next box, until it has
/// gone unused for a while or [`trim`](crate::trim) is called.
///
/// # Errors
/// The constructors return [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the GPU has no room,
/// and the errors of [`Queue`]. None waits for other boxes' work.
pub struct Device<T: ?Sized> {
    /// Shared by the pieces of a box that has been split, each of which has its own bytes of it.
    memory: Arc<DeviceMemory>,
    /// In bytes.
    offset: usize,
    len: usize,
    _contents: PhantomData<T>,
}

impl<T: ?Sized + Contents> Device<T> {
    /// A box of `len` elements, which fill `memory`.
    #[inline]
    pub(super) fn owning(memory: DeviceMemory, len: usize) -> Self {
        Self::within(Arc::new(memory), 0, len)
    }

    fn within(memory: Arc<DeviceMemory>, offset: usize, len: usize) -> Self {
        Self {
            memory,
            offset,
            len,
            _contents: PhantomData,
        }
    }

    #[inline]
    pub(super) fn tracked(&self) -> ByteRange<'_> {
        self.memory.range::<T::Elem>(self.offset, self.len)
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
        self.tracked().address as *const T::Elem
    }

    /// Waits for all the queued work that uses the box.
    ///
    /// # Errors
    /// That of the work, if it failed.
    pub fn wait(&mut self) -> Result<()> {
        self.tracked().with(Access::Write).wait()
    }

    /// Hands the memory to cudarc, with no copy and no wait. The slice's uses come after the work that
    /// is queued on the box. A piece of a box that has been split is copied, since cudarc frees only
    /// whole blocks.
    ///
    /// # Errors
    /// Those of [`Queue`], for the queue that made the box.
    #[track_caller]
    pub fn into_cuda_slice(self) -> Result<CudaSlice<T::Elem>> {
        let Self {
            memory,
            offset,
            len,
            ..
        } = self;
        let memory = match Arc::try_unwrap(memory) {
            Ok(memory) if offset == 0 => return memory.into_slice(len),
            memory => memory.map_or_else(|shared| shared, Arc::new),
        };
        let (queue, src) = (
            Queue::new(memory.home().cudarc().clone()),
            memory.range::<T::Elem>(offset, len),
        );
        let call = queue.call()?;
        new_slice(&call, queue.home(), len, |dst| {
            queue.copy_whole(&call, src, dst)
        })
    }
}

impl<T: Element> Device<T> {
    /// Copies the value to the host.
    ///
    /// # Errors
    /// Those of [`Queue::copy`].
    #[track_caller]
    pub fn get(&self, queue: &Queue) -> Result<T> {
        let mut value = T::zeroed();
        let dst = ByteRange::borrowed(slice::from_mut(&mut value) as *mut [T]);
        queue.copy_whole(&queue.call()?, self.tracked(), dst.with(Access::Write))?;
        Ok(value)
    }
}

impl<T: Element> Device<[T]> {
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
        DeviceView::new(self.tracked().slice(range))
    }

    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceViewMut<'_, T> {
        DeviceViewMut::new(self.tracked().slice(range))
    }

    /// Views of the elements before `mid` and from it on.
    ///
    /// # Panics
    /// If `mid` is greater than the length.
    #[track_caller]
    pub fn split_at_mut(&mut self, mid: usize) -> (DeviceViewMut<'_, T>, DeviceViewMut<'_, T>) {
        self.view_mut(..).into_split(mid)
    }

    /// Splits the box into the first `mid` elements and the rest. The memory is freed with the last
    /// of them.
    ///
    /// # Panics
    /// If `mid` is greater than the length.
    #[track_caller]
    pub fn split(self, mid: usize) -> (Self, Self) {
        let (head, tail) = self.view(..).into_split(mid);
        (self.piece(head), self.piece(tail))
    }

    /// Splits the box into pieces of `len` elements, as [`split`](Self::split) does. The last may be
    /// shorter.
    ///
    /// # Panics
    /// If `len` is 0.
    #[track_caller]
    pub fn into_chunks(self, len: usize) -> Vec<Self> {
        (self.view(..).into_chunks(len).map(|view| self.piece(view))).collect()
    }

    /// An owner for `view`, a part of this box. The caller gives the box up.
    fn piece(&self, view: DeviceView<T>) -> Self {
        let offset = view.tracked().address - self.memory.bytes().start;
        Self::within(self.memory.clone(), offset as usize, view.len())
    }

    /// Shortens the box to `len` elements, if it is longer. The rest of its memory is freed with it.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The same bytes as elements of another type, with no copy and no wait.
    ///
    /// # Errors
    /// Those of [`DeviceView::cast`], with the box.
    pub fn cast<U: Pod>(self) -> Result<Device<[U]>, Failed<Self>>
    where
        T: Pod,
    {
        match self.tracked().cast::<U>().map(|range| range.len) {
            Ok(len) => Ok(Device::within(self.memory, self.offset, len)),
            Err(error) => Err(Failed {
                error,
                buffer: self,
            }),
        }
    }

    /// Queues a copy of the elements at `src` to those from `dest` on, which may overlap them. It does
    /// not wait.
    ///
    /// # Errors
    /// Those of [`Queue::copy`]. Ranges that overlap need room for a temporary.
    ///
    /// # Panics
    /// If either range does not lie within the box.
    #[track_caller]
    pub fn copy_within(
        &mut self,
        queue: &Queue,
        src: impl RangeBounds<usize>,
        dest: usize,
    ) -> Result<()> {
        let src = self.tracked().slice(src);
        let dst = (self.tracked().slice(dest..).slice(..src.len)).with(Access::Write);
        let overlaps = src.address.abs_diff(dst.address) < src.size as u64;
        let apart =
            (overlaps.then(|| Self::from_slice(queue, &DeviceView::<T>::new(src)))).transpose()?;
        queue.copy_whole(
            &queue.call()?,
            apart.as_ref().map_or(src, Self::tracked),
            dst,
        )
    }
}

impl<T: ?Sized + Contents> fmt::Debug for Device<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, address, ordinal) = (self.len, self.as_ptr(), self.ordinal());
        write!(f, "Device({len} elements at {address:p} on GPU {ordinal})")
    }
}
