//! The C layouts of the standard library's types, of cuheap's and of cudarc's.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

use super::derive::layout;
use super::image::{POINTER, SLICE, layout_of};
use super::{Deep, Image, Nested, Offload, Plain};
use crate::buffer::{Device, DeviceView, DeviceViewMut, HostBox, HostMemory, View, ViewMut};
use crate::unified::{Unified, UnifiedView, UnifiedViewMut};

#[diagnostic::do_not_recommend]
impl<T: Pod> Deep<Plain> for T {
    const LAYOUT: Layout = layout_of::<T>();

    #[inline]
    fn lay_out<'a>(&'a self, image: &mut Image<'a>, at: usize) {
        image.value(at, self);
    }

    #[inline]
    fn lay_out_mut<'a>(&'a mut self, image: &mut Image<'a>, at: usize) {
        image.value_mut(at, self);
    }

    #[inline]
    fn lay_out_elements<'a>(elements: &'a [T], image: &mut Image<'a>, at: usize) {
        image.elements(at, elements);
    }

    #[inline]
    fn lay_out_elements_mut<'a>(elements: &'a mut [T], image: &mut Image<'a>, at: usize) {
        image.elements_mut(at, elements);
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        impl Offload for $type {
            type Marker = Plain;
        }
    )*};
}

plain!(u8, u16, u32, u64, u128, usize, f32, f64);
plain!(i8, i16, i32, i64, i128, isize, ());

impl<T: ?Sized + 'static> Offload for PhantomData<T> {
    type Marker = Plain;
}

impl<M, T: Deep<M>> Deep<Nested<M>> for [T] {
    const LAYOUT: Layout = SLICE;

    #[inline]
    fn lay_out<'a>(&'a self, image: &mut Image<'a>, at: usize) {
        image.set_len(at, self.len());
        T::lay_out_elements(self, image, at);
    }

    #[inline]
    fn lay_out_mut<'a>(&'a mut self, image: &mut Image<'a>, at: usize) {
        image.set_len(at, self.len());
        T::lay_out_elements_mut(self, image, at);
    }
}

impl<T: Offload> Offload for [T] {
    type Marker = Nested<T::Marker>;
}

/// An array of `Pod` elements is `Pod` itself, so either way an array has its elements' marker.
impl<M, T: Deep<Nested<M>>, const N: usize> Deep<Nested<M>> for [T; N] {
    const LAYOUT: Layout = layout(T::LAYOUT.size() * N, T::LAYOUT.align());

    fn lay_out<'a>(&'a self, image: &mut Image<'a>, mut at: usize) {
        (self.iter()).for_each(|element| image.field(&mut at, element));
    }

    fn lay_out_mut<'a>(&'a mut self, image: &mut Image<'a>, mut at: usize) {
        (self.iter_mut()).for_each(|element| image.field_mut(&mut at, element));
    }
}

impl<T: Offload, const N: usize> Offload for [T; N]
where
    Self: Deep<T::Marker>,
{
    type Marker = T::Marker;
}

/// Types that are laid out as what they dereference to. Each names the method that suits a kernel
/// which writes: what is shared stays read-only.
macro_rules! pointers {
    ($([$($generics:tt)*] $type:ty => $target:ty, $when_writing:ident;)*) => {$(
        impl<M, $($generics)*> Deep<Nested<M>> for $type
        where
            $target: Deep<M>,
        {
            const LAYOUT: Layout = <$target>::LAYOUT;

            #[inline]
            fn lay_out<'a>(&'a self, image: &mut Image<'a>, at: usize) {
                <$target>::lay_out(self, image, at);
            }

            #[inline]
            fn lay_out_mut<'a>(&'a mut self, image: &mut Image<'a>, at: usize) {
                <$target>::$when_writing(self, image, at);
            }
        }

        impl<$($generics)*> Offload for $type
        where
            $target: Offload,
        {
            type Marker = Nested<<$target as Offload>::Marker>;
        }
    )*};
}

pointers! {
    [T] Vec<T> => [T], lay_out_mut;
    [T, A: allocator_api2::alloc::Allocator] allocator_api2::vec::Vec<T, A> => [T], lay_out_mut;
    [T: ?Sized] Box<T> => T, lay_out_mut;
    [T: ?Sized] &mut T => T, lay_out_mut;
    [T: ?Sized] &T => T, lay_out;
    [T: ?Sized] Arc<T> => T, lay_out;
}

/// Buffers that stay where they are, each with its layout and its method for a kernel that writes.
macro_rules! resident {
    ($([$($generics:tt)*] $type:ty => $layout:ident, $when_writing:ident;)*) => {$(
        impl<$($generics)*> Deep<Nested<()>> for $type {
            const LAYOUT: Layout = $layout;

            fn lay_out<'a>(&'a self, image: &mut Image<'a>, at: usize) {
                let len = image.buffer(at, self);
                resident!(@ $layout image, at, len);
            }

            fn lay_out_mut<'a>(&'a mut self, image: &mut Image<'a>, at: usize) {
                let len = image.$when_writing(at, self);
                resident!(@ $layout image, at, len);
            }
        }

        impl<$($generics)*> Offload for $type {
            type Marker = Nested<()>;
        }
    )*};
    (@ SLICE $image:ident, $at:ident, $len:ident) => { $image.set_len($at, $len) };
    (@ POINTER $image:ident, $at:ident, $len:ident) => { debug_assert_eq!($len, 1) };
}

resident! {
    [T: Pod] Unified<[T]> => SLICE, buffer_mut;
    [T: Pod] Unified<T> => POINTER, buffer_mut;
    [T: Pod] UnifiedView<'_, T> => SLICE, buffer;
    [T: Pod] UnifiedViewMut<'_, T> => SLICE, buffer_mut;
    [T: Pod] Device<[T]> => SLICE, buffer_mut;
    [T: Pod] Device<T> => POINTER, buffer_mut;
    [T: Pod] DeviceView<'_, T> => SLICE, buffer;
    [T: Pod] DeviceViewMut<'_, T> => SLICE, buffer_mut;
    [T: Pod, H: HostMemory] HostBox<[T], H> => SLICE, buffer_mut;
    [T: Pod, H: HostMemory] HostBox<T, H> => POINTER, buffer_mut;
    [T: Pod] View<'_, T> => SLICE, buffer;
    [T: Pod] ViewMut<'_, T> => SLICE, buffer_mut;
    [T: Pod] CudaSlice<T> => SLICE, buffer_mut;
    [T: Pod] CudaView<'_, T> => SLICE, buffer;
    [T: Pod] CudaViewMut<'_, T> => SLICE, buffer_mut;
}
