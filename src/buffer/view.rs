//! Borrowed parts of boxes, which share their fences.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::{fmt, slice};

use bytemuck::Pod;

use super::host::settle;
use super::region::KernelAddress;
use super::{HasRegion, Region};
use crate::order::Access;

macro_rules! view {
    ($(#[$doc:meta])* $name:ident, $borrow:ty, $shared:ident) => {
        $(#[$doc])*
        pub struct $name<'a, T> {
            region: Region<'a>,
            pub(super) kernel_address: KernelAddress,
            _borrow: PhantomData<$borrow>,
        }

        impl<'a, T: Pod> $name<'a, T> {
            /// `region` must hold `T`s, and be borrowed as this type says.
            pub(crate) fn new(region: Region<'a>) -> Self {
                Self {
                    region,
                    kernel_address: KernelAddress::default(),
                    _borrow: PhantomData,
                }
            }

            /// The number of elements. It does not wait for queued work.
            pub fn len(&self) -> usize {
                self.region.len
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
                $shared::new(self.region.part(range))
            }
        }

        impl<T> HasRegion for $name<'_, T> {
            fn region(&self) -> Region<'_> {
                self.region
            }
        }

        impl<T> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Region { address, len, .. } = self.region;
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

impl<T: Pod> ViewMut<'_, T> {
    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> ViewMut<'_, T> {
        ViewMut::new(self.region.part(range))
    }
}

impl<T: Pod> DeviceViewMut<'_, T> {
    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceViewMut<'_, T> {
        DeviceViewMut::new(self.region.part(range))
    }
}

/// # Safety
/// `region` is host memory that holds `T`s, and nothing queues a write to it while it is borrowed.
unsafe fn settled<T>(region: Region<'_>) -> &[T] {
    settle(region.uses, region.bytes(), Access::Read);
    // SAFETY: by the caller's promise, and no earlier write is still queued.
    unsafe { slice::from_raw_parts(region.address as *const T, region.len) }
}

impl<T> Deref for View<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the view borrows its box.
        unsafe { settled(self.region) }
    }
}

impl<T> Deref for ViewMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the view borrows its box, and a write would need `&mut self`.
        unsafe { settled(self.region) }
    }
}

impl<T> DerefMut for ViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        settle(self.region.uses, self.region.bytes(), Access::Write);
        // SAFETY: the view borrows its box exclusively, and no queued work uses this part.
        unsafe { slice::from_raw_parts_mut(self.region.address as *mut T, self.region.len) }
    }
}
