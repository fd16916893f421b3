//! What can be an end of a copy.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use allocator_api2::alloc::Allocator;
use bytemuck::Pod;
use cudarc::driver::{
    CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
    HostSlice, PinnedHostSlice, SyncOnDrop,
};

use crate::buffer::PinnedInPlace;
use crate::buffer::{
    Contents, Device, DeviceView, DeviceViewMut, HasRegion, HostBox, HostMemory, Region, View,
    ViewMut,
};
use crate::order::{Access, Gpu, Uses};

/// Elements that a copy can read: slices, arrays, vectors, cuheap's boxes and views, and cudarc's
/// slices and views. Other crates cannot implement it; pass a slice instead.
pub trait Source {
    /// The type of one element.
    type Elem: Pod;

    #[doc(hidden)]
    fn element_count(&self) -> usize;

    /// It may make `stream` wait, so it is called only once the copy is sure to be tried.
    #[doc(hidden)]
    fn as_end<'a>(&'a self, stream: &'a CudaStream) -> End<'a>;
}

/// Elements that a copy can write.
pub trait Destination: Source {
    #[doc(hidden)]
    fn as_end_mut<'a>(&'a mut self, stream: &'a CudaStream) -> End<'a>;
}

/// An end that remembers queued work, so that an asynchronous copy borrows it only for the call:
/// cuheap's boxes and views, and cudarc's device slices and views.
pub trait Tracked: Source {}

/// A host buffer that stays in place when it is moved, so that a [`Transfer`](super::Transfer) can
/// own it: a `Vec`, a boxed or shared slice, a file mapping, or a pinned or managed box.
pub trait Owned: Source + Send + 'static {
    /// Whether dropping it waits for running kernels.
    #[doc(hidden)]
    const DROP_WAITS: bool = false;
}

/// One end of a copy or one argument of a kernel, with its type erased.
pub struct End<'a> {
    pub(crate) address: u64,
    pub(crate) size: usize,
    pub(crate) access: Access,
    pub(crate) keeper: Keeper<'a>,
}

/// Who knows of the queued work that uses an end.
pub(crate) enum Keeper<'a> {
    /// Nobody, for there is none: borrowed host memory.
    Nobody,
    /// The queue's stream, which already waits for it: cudarc's pinned slice.
    Stream,
    /// A box, on the host or on a GPU.
    Box(&'a Uses, Option<&'static Gpu>),
    /// cudarc. The slice is freed on `owner`, and `event` is the one for this access.
    Cudarc {
        owner: Arc<CudaStream>,
        event: Option<&'a CudaEvent>,
    },
}

impl<'a> End<'a> {
    /// Borrowed host memory.
    pub(crate) fn host<T>(elements: *const [T], access: Access) -> Self {
        Self {
            address: elements.cast::<T>() as u64,
            size: elements.len() * size_of::<T>(),
            access,
            keeper: Keeper::Nobody,
        }
    }

    pub(crate) fn region(region: Region<'a>, access: Access) -> Self {
        Self {
            address: region.address,
            size: region.len * region.element_size,
            access,
            keeper: Keeper::Box(region.uses, region.home.map(|home| home.gpu())),
        }
    }

    fn cudarc(
        (address, mut guard): (u64, SyncOnDrop<'a>),
        size: usize,
        access: Access,
        owner: Arc<CudaStream>,
    ) -> Self {
        // The guard would record only in some contexts, so `Call` does it instead.
        let event = match &mut guard {
            SyncOnDrop::Record(target) => target.take().map(|(event, _)| event),
            SyncOnDrop::Sync(_) => None,
        };
        let keeper = Keeper::Cudarc { owner, event };
        Self {
            address,
            size,
            access,
            keeper,
        }
    }

    fn pinned_by_cudarc<T>((elements, guard): (*const [T], SyncOnDrop), access: Access) -> Self {
        // The slice stays borrowed or owned until the copy has ended, so there is nothing to record.
        std::mem::forget(guard);
        Self {
            keeper: Keeper::Stream,
            ..Self::host(elements, access)
        }
    }

    pub(crate) fn bytes(&self) -> Range<u64> {
        self.address..self.address + self.size as u64
    }

    /// The context that holds it, if it is device memory.
    pub(crate) fn gpu(&self, likely: &'static Gpu) -> Option<&'static Gpu> {
        match &self.keeper {
            Keeper::Nobody | Keeper::Stream => None,
            Keeper::Box(_, gpu) => *gpu,
            Keeper::Cudarc { owner, .. } if owner.context().cu_ctx() == likely.raw() => {
                Some(likely)
            }
            Keeper::Cudarc { owner, .. } => Some(Gpu::of(owner.context())),
        }
    }
}

/// Implements `Source`, and `Destination` where a second closure is given.
macro_rules! ends {
    ([$(impl[$($generics:tt)*] $type:ty => $elem:ty;)*] $count:tt $read:tt) => {$(
        ends!(@source [$($generics)*] $type, $elem, $count $read);
    )*};
    ([$(impl[$($generics:tt)*] $type:ty => $elem:ty;)*] $count:tt $read:tt $write:tt) => {$(
        ends!(@source [$($generics)*] $type, $elem, $count $read);
        ends!(@destination [$($generics)*] $type, $write);
    )*};
    (@source [$($generics:tt)*] $type:ty, $elem:ty,
        (|$counted:ident| $count:expr) (|$this:ident, $stream:pat_param| $end:expr)) => {
        impl<$($generics)*> Source for $type {
            type Elem = $elem;

            fn element_count(&self) -> usize {
                let $counted = self;
                $count
            }

            fn as_end<'a>(&'a self, $stream: &'a CudaStream) -> End<'a> {
                let $this = self;
                $end
            }
        }
    };
    (@destination [$($generics:tt)*] $type:ty, (|$this:ident, $stream:pat_param| $end:expr)) => {
        impl<$($generics)*> Destination for $type {
            fn as_end_mut<'a>(&'a mut self, $stream: &'a CudaStream) -> End<'a> {
                let $this = self;
                $end
            }
        }
    };
}

ends! {
    [
        impl[T: Pod] [T] => T;
        impl[T: Pod, const N: usize] [T; N] => T;
        impl[T: Pod] Vec<T> => T;
        impl[T: Pod] Box<[T]> => T;
        impl[T: Pod, A: Allocator] allocator_api2::vec::Vec<T, A> => T;
        impl[] memmap2::MmapMut => u8;
    ]
    (|this| this.len())
    (|this, _| End::host(&raw const this[..], Access::Read))
    (|this, _| End::host(&raw mut this[..], Access::Write))
}

ends! {
    [
        impl[T: Pod, B: DerefMut<Target = [T]> + Send] PinnedInPlace<B> => T;
    ]
    (|this| this.len())
    (|this, _| End::host(this.elements().cast_const(), Access::Read))
    (|this, _| End::host(this.elements(), Access::Write))
}

ends! {
    [
        impl[T: Pod] Arc<[T]> => T;
        impl[T: Pod] Arc<Vec<T>> => T;
        impl[T: Pod] std::borrow::Cow<'_, [T]> => T;
        impl[T: Pod, B: Deref<Target = [T]> + Send] PinnedInPlace<B, false> => T;
        impl[] memmap2::Mmap => u8;
    ]
    (|this| this.len())
    (|this, _| End::host(&raw const this[..], Access::Read))
}

ends! {
    [
        impl[T: ?Sized + Contents, M: HostMemory] HostBox<T, M> => T::Elem;
        impl[T: ?Sized + Contents] Device<T> => T::Elem;
        impl[T: Pod] ViewMut<'_, T> => T;
        impl[T: Pod] DeviceViewMut<'_, T> => T;
    ]
    (|this| this.region().len)
    (|this, _| End::region(this.region(), Access::Read))
    (|this, _| End::region(this.region(), Access::Write))
}

ends! {
    [
        impl[T: ?Sized + Contents, M: HostMemory] Arc<HostBox<T, M>> => T::Elem;
        impl[T: ?Sized + Contents] Arc<Device<T>> => T::Elem;
        impl[T: Pod] View<'_, T> => T;
        impl[T: Pod] DeviceView<'_, T> => T;
    ]
    (|this| this.region().len)
    (|this, _| End::region(this.region(), Access::Read))
}

fn read_cudarc<'a, T>(slice: &'a impl DevicePtr<T>, stream: &'a CudaStream) -> End<'a> {
    let (size, owner) = (slice.num_bytes(), slice.stream().clone());
    End::cudarc(slice.device_ptr(stream), size, Access::Read, owner)
}

fn write_cudarc<'a, T>(slice: &'a mut impl DevicePtrMut<T>, stream: &'a CudaStream) -> End<'a> {
    let (size, owner) = (slice.num_bytes(), slice.stream().clone());
    End::cudarc(slice.device_ptr_mut(stream), size, Access::Write, owner)
}

ends! {
    [
        impl[T: Pod] CudaSlice<T> => T;
        impl[T: Pod] CudaViewMut<'_, T> => T;
    ]
    (|this| DeviceSlice::len(this))
    (|this, stream| read_cudarc(this, stream))
    (|this, stream| write_cudarc(this, stream))
}

ends! {
    [impl[T: Pod] CudaView<'_, T> => T;]
    (|this| DeviceSlice::len(this))
    (|this, stream| read_cudarc(this, stream))
}

ends! {
    [impl[T: Pod] PinnedHostSlice<T> => T;]
    (|this| this.len())
    (|this, stream| {
        // SAFETY: `Keeper::Stream` keeps every access behind the stream.
        let (elements, guard) = unsafe { this.stream_synced_slice(stream) };
        End::pinned_by_cudarc((elements, guard), Access::Read)
    })
    (|this, stream| {
        // SAFETY: as above.
        let (elements, guard) = unsafe { this.stream_synced_mut_slice(stream) };
        End::pinned_by_cudarc((&raw mut *elements, guard), Access::Write)
    })
}

ends! {
    [impl[S: ?Sized + Source] &S => S::Elem;]
    (|this| S::element_count(this))
    (|this, stream| S::as_end(this, stream))
}

ends! {
    [impl[D: ?Sized + Destination] &mut D => D::Elem;]
    (|this| D::element_count(this))
    (|this, stream| D::as_end(this, stream))
    (|this, stream| D::as_end_mut(this, stream))
}

impl<T: ?Sized + Contents, M: HostMemory> Tracked for HostBox<T, M> {}
impl<T: ?Sized + Contents, M: HostMemory> Tracked for Arc<HostBox<T, M>> {}
impl<T: ?Sized + Contents> Tracked for Device<T> {}
impl<T: ?Sized + Contents> Tracked for Arc<Device<T>> {}
impl<T: Pod> Tracked for View<'_, T> {}
impl<T: Pod> Tracked for ViewMut<'_, T> {}
impl<T: Pod> Tracked for DeviceView<'_, T> {}
impl<T: Pod> Tracked for DeviceViewMut<'_, T> {}
impl<T: Pod> Tracked for CudaSlice<T> {}
impl<T: Pod> Tracked for CudaView<'_, T> {}
impl<T: Pod> Tracked for CudaViewMut<'_, T> {}
impl<S: ?Sized + Tracked> Tracked for &S {}
impl<D: ?Sized + Tracked + Destination> Tracked for &mut D {}

impl<T: Pod + Send> Owned for Vec<T> {}
impl<T: Pod + Send> Owned for Box<[T]> {}
impl<T: Pod + Send + Sync> Owned for Arc<[T]> {}
impl<T: Pod + Send + Sync> Owned for Arc<Vec<T>> {}
impl<T: Pod + Sync> Owned for &'static [T] {}
impl<T: Pod + Send, A: Allocator + Send + 'static> Owned for allocator_api2::vec::Vec<T, A> {}
impl<T: ?Sized + Contents + Send + 'static, M: HostMemory> Owned for HostBox<T, M> {}
impl<T: Pod> Owned for PinnedHostSlice<T> {
    const DROP_WAITS: bool = true;
}
impl<T: Pod + Send + Sync, B: DerefMut<Target = [T]> + Send> Owned for PinnedInPlace<B> {
    const DROP_WAITS: bool = true;
}
impl<T: Pod + Send + Sync, B: Deref<Target = [T]> + Send> Owned for PinnedInPlace<B, false> {
    const DROP_WAITS: bool = true;
}
impl Owned for memmap2::Mmap {}
impl Owned for memmap2::MmapMut {}
