//! The boxes and their views as ends of copies.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::{
    Contents, Device, DeviceView, DeviceViewMut, HostBox, HostMemory, PinnedInPlace, View, ViewMut,
};
use crate::copy::{Destination, Element, Owned, Source, Tracked};
use crate::gpu::{ByteRange, Inspector};

macro_rules! tracked {
    ($([$($generics:tt)*] $type:ty => $elem:ty;)*) => {$(
        impl<$($generics)*> Source for $type {
            type Elem = $elem;

            #[inline]
            fn byte_range(&self, _: &'static Inspector) -> ByteRange<'_> {
                self.tracked()
            }
        }

        impl<$($generics)*> Tracked for $type {}
    )*};
}

tracked! {
    [T: ?Sized + Contents, M: HostMemory] HostBox<T, M> => T::Elem;
    [T: ?Sized + Contents, M: HostMemory] Arc<HostBox<T, M>> => T::Elem;
    [T: ?Sized + Contents] Device<T> => T::Elem;
    [T: ?Sized + Contents] Arc<Device<T>> => T::Elem;
    [T: Element] View<'_, T> => T;
    [T: Element] ViewMut<'_, T> => T;
    [T: Element] DeviceView<'_, T> => T;
    [T: Element] DeviceViewMut<'_, T> => T;
}

impl<T: ?Sized + Contents, M: HostMemory> Destination for HostBox<T, M> {}
impl<T: ?Sized + Contents> Destination for Device<T> {}
impl<T: Element> Destination for ViewMut<'_, T> {}
impl<T: Element> Destination for DeviceViewMut<'_, T> {}

impl<T: ?Sized + Contents + Send + 'static, M: HostMemory> Owned for HostBox<T, M> {}
impl<T: ?Sized + Contents + Send + Sync + 'static, M: HostMemory> Owned for Arc<HostBox<T, M>> {}

impl<T: Element, B: Deref<Target = [T]> + Send, const W: bool> Source for PinnedInPlace<B, W> {
    type Elem = T;

    fn byte_range(&self, _: &'static Inspector) -> ByteRange<'_> {
        ByteRange::borrowed(self.elements())
    }
}

impl<T: Element, B: DerefMut<Target = [T]> + Send> Destination for PinnedInPlace<B> {}

impl<T: Element + Send + Sync, B: Deref<Target = [T]> + Send, const W: bool> Owned
    for PinnedInPlace<B, W>
{
}
