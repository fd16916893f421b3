//! What can be an end of a copy. The boxes implement these traits in their own layer.

use std::sync::{Arc, OnceLock};

use allocator_api2::alloc::Allocator;
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DeviceSlice, HostSlice, PinnedHostSlice};

use super::Element;
use super::{Queue, Shape, Timing};
use crate::gpu::{Access, ByteRange, Call, Fence, Inspector, Tracker};
use crate::{Path, Result};

/// How ends that lie in `Unified` buffers are given a place. Their layer implements it.
pub(crate) trait UnifiedEnds: Sync {
    /// [`Queue::copy_shape`], where one end at least is such.
    ///
    /// # Safety
    /// As for `copy_shape`.
    unsafe fn copy(
        &self,
        queue: &Queue,
        call: &Call,
        ends: [ByteRange; 2],
        shape: Shape,
        timing: Timing,
    ) -> Result<Option<Fence>>;

    /// The path of such a copy's own bytes, as things stand.
    fn path(&self, queue: &Queue, ends: [ByteRange; 2]) -> Result<Path>;

    /// Calls `work` with such ranges placed on the queue's GPU. It overwrites those that it may write.
    fn on_gpu(
        &self,
        queue: &Queue,
        call: &Call,
        ranges: &[ByteRange],
        work: &mut dyn FnMut(&[ByteRange]) -> Result<()>,
    ) -> Result<()>;

    /// Starts a move of such a range to the queue's GPU, or else to the host.
    fn prefetch(&self, queue: &Queue, call: &Call, range: ByteRange, to_gpu: bool) -> Result<()>;
}

/// Set before the first `Unified` buffer is made.
pub(crate) static UNIFIED_ENDS: OnceLock<&dyn UnifiedEnds> = OnceLock::new();

/// The layer that must place some of `ranges`, if any lies in a `Unified` buffer.
#[inline]
pub(crate) fn unified_among(ranges: &[ByteRange]) -> Option<&'static dyn UnifiedEnds> {
    let layer = || *UNIFIED_ENDS.get().expect("a buffer exists");
    ranges.iter().any(ByteRange::is_unified).then(layer)
}

/// Elements that a copy can read: slices, arrays, vectors, cuheap's boxes, `Unified` buffers and views,
/// and cudarc's slices and views. Other crates cannot implement it; pass a slice instead.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the source of a copy",
    note = "a source is a slice, array, `Vec`, box or view, or a cudarc slice; of any other \
            buffer, pass a slice: `&buffer[..]`",
    note = "its elements must be `bytemuck::Pod` or `bool`; `f16` and `bf16` need half's `bytemuck` feature"
)]
pub trait Source {
    /// The type of one element.
    type Elem: Element;

    #[doc(hidden)]
    fn byte_range(&self, inspector: &'static Inspector) -> ByteRange<'_>;

    /// Its range if it is `Unified`, for calls that take anything else as a slice.
    #[doc(hidden)]
    #[inline]
    fn unified_range(&self) -> Option<ByteRange<'_>> {
        None
    }
}

/// Elements that a copy can write.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the destination of a copy",
    note = "a destination is a writable slice, array, `Vec`, box or cudarc slice of \
            `bytemuck::Pod` elements; for a part of a box, use `view_mut`, not `view`"
)]
pub trait Destination: Source {
    /// Borrowed host memory overrides this, since its address must come from an exclusive borrow.
    #[doc(hidden)]
    #[inline]
    fn byte_range_mut(&mut self, inspector: &'static Inspector) -> ByteRange<'_> {
        Self::byte_range(self, inspector).with(Access::Write)
    }
}

/// An end that remembers queued work, so that an asynchronous copy borrows it only for the call:
/// cuheap's boxes, `Unified` buffers and views, and cudarc's device slices and views.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not remember queued work, so it cannot be borrowed only for the call",
    note = "give the buffer to `upload_async` or `download_async`, borrow it in `Queue::scope`, \
            or use a `Pinned` or `Device` box"
)]
pub trait Tracked: Source {}

/// A host buffer that stays in place when it is moved, so that a [`Transfer`](crate::Transfer) can
/// own it: a `Vec`, a boxed or shared slice, a file mapping, or a pinned or managed box.
#[diagnostic::on_unimplemented(
    message = "a `Transfer` cannot own a `{Self}`",
    note = "pass a `Vec`, `Box<[T]>`, `Arc<[T]>`, file mapping or `Pinned` box by value, or \
            borrow the data in `Queue::scope`"
)]
pub trait Owned: Source + Send + 'static {
    /// Whether dropping it waits for running kernels.
    #[doc(hidden)]
    const DROP_WAITS: bool = false;
}

macro_rules! borrowed {
    ($([$($generics:tt)*] $type:ty => $elem:ty $(, $writable:ident)?;)*) => {$(
        impl<$($generics)*> Source for $type {
            type Elem = $elem;

            #[inline]
            fn byte_range(&self, _: &'static Inspector) -> ByteRange<'_> {
                ByteRange::borrowed(&raw const self[..])
            }
        }
        borrowed!(@ [$($generics)*] $type $(, $writable)?);
    )*};
    (@ $generics:tt $type:ty) => {};
    (@ [$($generics:tt)*] $type:ty, writable) => {
        impl<$($generics)*> Destination for $type {
            #[inline]
            fn byte_range_mut(&mut self, _: &'static Inspector) -> ByteRange<'_> {
                ByteRange::borrowed(&raw mut self[..]).with(Access::Write)
            }
        }
    };
}

borrowed! {
    [T: Element] [T] => T, writable;
    [T: Element, const N: usize] [T; N] => T, writable;
    [T: Element] Vec<T> => T, writable;
    [T: Element] Box<[T]> => T, writable;
    [T: Element, A: Allocator] allocator_api2::vec::Vec<T, A> => T, writable;
    [] memmap2::MmapMut => u8, writable;
    [T: Element] Arc<[T]> => T;
    [T: Element] Arc<Vec<T>> => T;
    [T: Element] std::borrow::Cow<'_, [T]> => T;
    [] memmap2::Mmap => u8;
}

macro_rules! cudarc_slices {
    ($($type:ty),*) => {$(
        impl<T: Element> Source for $type {
            type Elem = T;

            #[inline]
            fn byte_range(&self, inspector: &'static Inspector) -> ByteRange<'_> {
                // SAFETY: any memory can be viewed as bytes.
                let view = unsafe { self.transmute(DeviceSlice::num_bytes(self)) };
                let view = view.expect("that is the slice's size");
                let (address, uses) = inspector.inspect(view, DeviceSlice::stream(self));
                ByteRange::new::<T>(address, self.len(), Tracker::Cudarc(uses))
            }
        }

        impl<T: Element> Tracked for $type {}
    )*};
}

cudarc_slices!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
impl<T: Element> Destination for CudaSlice<T> {}
impl<T: Element> Destination for CudaViewMut<'_, T> {}

impl<T: Element> Source for PinnedHostSlice<T> {
    type Elem = T;

    fn byte_range(&self, inspector: &'static Inspector) -> ByteRange<'_> {
        // SAFETY: only the address is kept, and the range's tracker orders every access to it.
        let (elements, event) =
            inspector.event_of(|stream| unsafe { self.stream_synced_slice(stream) });
        ByteRange::of_pinned_slice(elements, self.context(), event)
    }
}

impl<T: Element> Destination for PinnedHostSlice<T> {}

impl<S: ?Sized + Source> Source for &S {
    type Elem = S::Elem;

    #[inline]
    fn byte_range(&self, inspector: &'static Inspector) -> ByteRange<'_> {
        S::byte_range(self, inspector)
    }

    #[inline]
    fn unified_range(&self) -> Option<ByteRange<'_>> {
        S::unified_range(self)
    }
}

impl<D: ?Sized + Destination> Source for &mut D {
    type Elem = D::Elem;

    #[inline]
    fn byte_range(&self, inspector: &'static Inspector) -> ByteRange<'_> {
        D::byte_range(self, inspector)
    }

    #[inline]
    fn unified_range(&self) -> Option<ByteRange<'_>> {
        D::unified_range(self)
    }
}

impl<D: ?Sized + Destination> Destination for &mut D {
    #[inline]
    fn byte_range_mut(&mut self, inspector: &'static Inspector) -> ByteRange<'_> {
        D::byte_range_mut(self, inspector)
    }
}

impl<S: ?Sized + Tracked> Tracked for &S {}
impl<D: ?Sized + Tracked + Destination> Tracked for &mut D {}

impl<T: Element + Send> Owned for Vec<T> {}
impl<T: Element + Send> Owned for Box<[T]> {}
impl<T: Element + Send + Sync> Owned for Arc<[T]> {}
impl<T: Element + Send + Sync> Owned for Arc<Vec<T>> {}
impl<T: Element + Sync> Owned for &'static [T] {}
impl<T: Element + Send, A: Allocator + Send + 'static> Owned for allocator_api2::vec::Vec<T, A> {}
impl Owned for memmap2::Mmap {}
impl Owned for memmap2::MmapMut {}
impl<T: Element> Owned for PinnedHostSlice<T> {
    const DROP_WAITS: bool = true;
}
