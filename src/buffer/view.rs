//! Borrowed parts of boxes, which share their fences.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::{fmt, slice};

use bytemuck::Pod;

use super::host::{driver_view, settle};
use crate::Result;
use crate::copy::Element;
use crate::copy::Queue;
use crate::gpu::{Access, ByteRange, Tracker};

macro_rules! view {
    ($(#[$doc:meta])* $name:ident, $borrow:ty, $shared:ident) => {
        $(#[$doc])*
        pub struct $name<'a, T> {
            range: ByteRange<'a>,
            _borrow: PhantomData<$borrow>,
        }

        impl<'a, T: Element> $name<'a, T> {
            /// `range` must hold `T`s, and be borrowed as this type says.
            pub(crate) fn new(range: ByteRange<'a>) -> Self {
                Self {
                    range,
                    _borrow: PhantomData,
                }
            }

            #[inline]
            pub(super) fn tracked(&self) -> ByteRange<'_> {
                self.range
            }

            /// The number of elements. It does not wait for queued work.
            pub fn len(&self) -> usize {
                self.range.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// A part of this view.
            ///
            /// # Panics
            /// If `range` does not lie within the view.
            #[track_caller]
            pub fn view(&self, range: impl RangeBounds<usize>) -> $shared<'_, T> {
                $shared::new(self.range.slice(range))
            }

            /// The same bytes as elements of another type.
            ///
            /// # Errors
            /// [`LengthMismatch`](crate::ErrorKind::LengthMismatch) if they are not whole elements of it,
            /// and [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if they are not aligned for it.
            pub fn cast<U: Pod>(self) -> Result<$name<'a, U>>
            where
                T: Pod,
            {
                self.range.cast::<U>().map($name::new)
            }

            /// The parts before `mid` and from it on.
            ///
            /// # Panics
            /// If `mid` is past the end.
            #[track_caller]
            pub fn into_split(self, mid: usize) -> (Self, Self) {
                (Self::new(self.range.slice(..mid)), Self::new(self.range.slice(mid..)))
            }

            /// Parts of `len` elements each. The last may be shorter.
            ///
            /// # Panics
            /// If `len` is 0.
            #[track_caller]
            pub fn into_chunks(self, len: usize) -> impl ExactSizeIterator<Item = Self> {
                assert!(len > 0, "a chunk cannot have 0 elements");
                let (range, end) = (self.range, self.range.len);
                let chunk = move |at: usize| Self::new(range.slice(at..at + len.min(end - at)));
                (0..end).step_by(len).map(chunk)
            }
        }

        impl<T> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let ByteRange { address, len, .. } = self.range;
                write!(f, "{}({len} elements at {address:#x})", stringify!($name))
            }
        }
    };
}

view! {
    /// A part of a [`Pinned`](super::Pinned) or [`Managed`](super::Managed) slice.
    /// Dereferencing waits for the queued work that writes this part.
    View, &'a [T], View
}
view! {
    /// A writable part of a [`Pinned`](super::Pinned) or [`Managed`](super::Managed) slice.
    /// Dereferencing waits for the queued work that conflicts in this part.
    ViewMut, &'a mut [T], View
}
view! {
    /// A part of a slice in device memory.
    DeviceView, &'a [T], DeviceView
}
view! {
    /// A writable part of a slice in device memory.
    DeviceViewMut, &'a mut [T], DeviceView
}

macro_rules! raw_parts {
    ($($name:ident, $pointer:ty;)*) => {$(
        impl<T: Element> $name<'_, T> {
            /// A view of `len` elements of any device memory, on the GPU of `queue`. It remembers no work,
            /// so cuheap orders its uses only by the order of each queue.
            ///
            /// # Safety
            /// The elements lie in one allocation, and stay allocated until the work that is queued on
            /// them has ended. The program orders that work with their uses on other streams.
            pub unsafe fn from_raw_parts(queue: &Queue, address: $pointer, len: usize) -> Self {
                let tracker = Tracker::Raw(queue.home().gpu());
                Self::new(ByteRange::new::<T>(address as u64, len, tracker))
            }

            /// Its address, if it was made from one.
            pub(super) fn raw_address(&self) -> Option<&u64> {
                matches!(self.range.tracker, Tracker::Raw(_)).then_some(&self.range.address)
            }
        }
    )*};
}

raw_parts! {
    DeviceView, *const T;
    DeviceViewMut, *mut T;
}

impl<T: Element> ViewMut<'_, T> {
    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> ViewMut<'_, T> {
        ViewMut::new(self.range.slice(range))
    }

    /// As the box's own [`as_ptr`](super::HostBox::as_ptr), for this part.
    #[track_caller]
    pub fn as_ptr(&self) -> *const T {
        driver_view(settle(self.range)) as *const T
    }

    /// As the box's own [`as_mut_ptr`](super::HostBox::as_mut_ptr), for this part.
    #[track_caller]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        driver_view(settle(self.range.with(Access::Write))) as *mut T
    }
}

impl<T: Element> DeviceViewMut<'_, T> {
    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceViewMut<'_, T> {
        DeviceViewMut::new(self.range.slice(range))
    }

    /// The device address, once no queued work reads or writes there: for MPI and other code that
    /// takes no stream. That code must have finished by the end of the view's borrow.
    ///
    /// # Errors
    /// That of the work, if it failed.
    pub fn fenced_mut_ptr(&mut self) -> Result<*mut T> {
        let range = self.range.with(Access::Write);
        range.wait().map(|()| range.address as _)
    }
}

impl<T: Element> View<'_, T> {
    /// As the box's own [`as_ptr`](super::HostBox::as_ptr), for this part.
    #[track_caller]
    pub fn as_ptr(&self) -> *const T {
        driver_view(settle(self.range)) as *const T
    }
}

impl<T: Element> DeviceView<'_, T> {
    /// The device address, once no queued work writes there: for MPI and other code that takes no
    /// stream. That code must have finished by the end of the view's borrow.
    ///
    /// # Errors
    /// That of the work, if it failed.
    pub fn fenced_ptr(&self) -> Result<*const T> {
        self.range.wait().map(|()| self.range.address as _)
    }
}

/// # Safety
/// `range` is host memory that holds `T`s, and nothing queues a write to it while it is borrowed.
unsafe fn settled<T>(range: ByteRange<'_>) -> &[T] {
    // SAFETY: the wait leaves no earlier write queued, and the caller rules out later ones.
    unsafe { slice::from_raw_parts(settle(range).address as *const T, range.len) }
}

impl<T> Deref for View<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the view borrows its box.
        unsafe { settled(self.range) }
    }
}

impl<T> Deref for ViewMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the view borrows its box, and a write would need `&mut self`.
        unsafe { settled(self.range) }
    }
}

impl<T> DerefMut for ViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let range = settle(self.range.with(Access::Write));
        // SAFETY: the view borrows its box exclusively, and no queued work uses this part.
        unsafe { slice::from_raw_parts_mut(range.address as *mut T, range.len) }
    }
}
