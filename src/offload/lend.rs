//! How clauses take borrows in, and lend them to a closure.

use std::mem::ManuallyDrop;
use std::slice;

use bytemuck::Pod;

use super::clause::Clause;
use super::erased::{ErasedClause, ErasedClauses};
use super::section::HostRange;
use crate::gpu::ByteRange;
use crate::{DeviceView, DeviceViewMut, Source};

/// A shared or exclusive borrow of host elements: a slice, array, `Vec` or box.
pub trait HostData {
    /// The same borrow, as a slice.
    type Slice: Slice;

    #[doc(hidden)]
    fn into_slice(self) -> Self::Slice;

    #[doc(hidden)]
    fn is_unified(&self) -> bool;
}

impl<'a, S: ?Sized + Source<Elem: Pod> + AsRef<[S::Elem]>> HostData for &'a S {
    type Slice = &'a [S::Elem];

    fn into_slice(self) -> Self::Slice {
        self.as_ref()
    }

    fn is_unified(&self) -> bool {
        S::unified_range(self).is_some()
    }
}

impl<'a, D: ?Sized + Source<Elem: Pod> + AsMut<[D::Elem]>> HostData for &'a mut D {
    type Slice = &'a mut [D::Elem];

    fn into_slice(self) -> Self::Slice {
        self.as_mut()
    }

    fn is_unified(&self) -> bool {
        D::unified_range(self).is_some()
    }
}

/// `&[T]` or `&mut [T]`.
pub trait Slice: Sized {
    /// The type of one element.
    type Elem: Pod;
    /// The same kind of slice, for a shorter time.
    type Host<'l>;
    /// The view of its mirror.
    type Mirror<'l>;

    #[doc(hidden)]
    const IS_WRITABLE: bool;

    #[doc(hidden)]
    fn into_range(self) -> HostRange;

    /// # Safety
    /// `range` came from `into_range`, its borrow lasts for `'l`, and nothing conflicts with it.
    #[doc(hidden)]
    unsafe fn lend<'l>(range: HostRange) -> Self::Host<'l>;

    /// # Safety
    /// `mirror` is the mirror of such a slice, and is borrowed as that is.
    #[doc(hidden)]
    unsafe fn view(mirror: ByteRange<'_>) -> Self::Mirror<'_>;
}

impl<T: Pod> Slice for &[T] {
    type Elem = T;
    type Host<'l> = &'l [T];
    type Mirror<'l> = DeviceView<'l, T>;

    const IS_WRITABLE: bool = false;

    fn into_range(self) -> HostRange {
        ByteRange::borrowed(self)
    }

    unsafe fn lend<'l>(range: HostRange) -> &'l [T] {
        // SAFETY: the range is that of a slice of this type, whose borrow the caller passes on.
        unsafe { slice::from_raw_parts(range.address as *const T, range.len) }
    }

    unsafe fn view(mirror: ByteRange<'_>) -> DeviceView<'_, T> {
        DeviceView::new(mirror)
    }
}

impl<T: Pod> Slice for &mut [T] {
    type Elem = T;
    type Host<'l> = &'l mut [T];
    type Mirror<'l> = DeviceViewMut<'l, T>;

    const IS_WRITABLE: bool = true;

    fn into_range(self) -> HostRange {
        ByteRange::borrowed(&raw mut *self)
    }

    unsafe fn lend<'l>(range: HostRange) -> &'l mut [T] {
        // SAFETY: the range is that of a slice of this type, whose borrow the caller passes on.
        unsafe { slice::from_raw_parts_mut(range.address as *mut T, range.len) }
    }

    unsafe fn view(mirror: ByteRange<'_>) -> DeviceViewMut<'_, T> {
        DeviceViewMut::new(mirror)
    }
}

/// A [`Clause`], or a tuple of up to twelve, an array or a `Vec`. They nest.
pub trait Clauses {
    /// Its slices, as [`Queue::region`](crate::Queue::region) lends them.
    type Host<'l>;
    /// Views of their mirrors, as [`Queue::mirrors`](crate::Queue::mirrors) lends them.
    type Mirrors<'l>;

    /// The lengths of its `Vec`s.
    #[doc(hidden)]
    type Lengths;

    #[doc(hidden)]
    fn list(self, erased: &mut ErasedClauses) -> Self::Lengths;

    /// # Safety
    /// Both arguments are those of `list`, and each clause meets the terms of [`Slice::lend`].
    #[doc(hidden)]
    unsafe fn lend<'l>(
        lengths: Self::Lengths,
        erased: &mut slice::Iter<ErasedClause>,
    ) -> Self::Host<'l>;

    /// # Safety
    /// `lengths` and the order of `mirrors` are those of `list`, and each mirror meets the terms of
    /// [`Slice::view`].
    #[doc(hidden)]
    unsafe fn views<'l>(
        lengths: Self::Lengths,
        mirrors: &mut impl Iterator<Item = ByteRange<'l>>,
    ) -> Self::Mirrors<'l>;
}

impl<S: Slice> Clauses for Clause<S> {
    type Host<'l> = S::Host<'l>;
    type Mirrors<'l> = S::Mirror<'l>;
    type Lengths = ();

    #[inline(always)]
    fn list(self, erased: &mut ErasedClauses) {
        // Only data in flight has a copy, and that is no `Slice`.
        erased.push(ManuallyDrop::new(self).erased);
    }

    unsafe fn lend<'l>((): (), erased: &mut slice::Iter<ErasedClause>) -> S::Host<'l> {
        // SAFETY: the next one is this clause.
        unsafe { S::lend(erased.next().expect("one for each clause").host) }
    }

    unsafe fn views<'l>(
        (): (),
        mirrors: &mut impl Iterator<Item = ByteRange<'l>>,
    ) -> S::Mirror<'l> {
        // SAFETY: the next mirror is this clause's.
        unsafe { S::view(mirrors.next().expect("one for each clause")) }
    }
}

/// Implements `Clauses` for a container of `C`s, given how to map one to another of its sort.
macro_rules! container {
    ([$($generics:tt)*] $type:ty, $host:ty, $mirrors:ty, $lengths:ty, $map:expr) => {
        impl<C: Clauses, $($generics)*> Clauses for $type {
            type Host<'l> = $host;
            type Mirrors<'l> = $mirrors;
            type Lengths = $lengths;

            fn list(self, erased: &mut ErasedClauses) -> Self::Lengths {
                $map(self, |part: C| part.list(erased))
            }

            unsafe fn lend<'l>(
                lengths: Self::Lengths,
                erased: &mut slice::Iter<ErasedClause>,
            ) -> Self::Host<'l> {
                // SAFETY: each part takes its own clauses, in the order of `list`.
                $map(lengths, |part| unsafe { C::lend(part, erased) })
            }

            unsafe fn views<'l>(
                lengths: Self::Lengths,
                mirrors: &mut impl Iterator<Item = ByteRange<'l>>,
            ) -> Self::Mirrors<'l> {
                // SAFETY: each part takes its own mirrors, in the order of `list`.
                $map(lengths, |part| unsafe { C::views(part, mirrors) })
            }
        }
    };
}

fn map_vec<T, U>(parts: Vec<T>, map: impl FnMut(T) -> U) -> Vec<U> {
    parts.into_iter().map(map).collect()
}

container!([] Vec<C>, Vec<C::Host<'l>>, Vec<C::Mirrors<'l>>, Vec<C::Lengths>, map_vec);
container!([const N: usize] [C; N], [C::Host<'l>; N], [C::Mirrors<'l>; N], [C::Lengths; N], <[_; N]>::map);

/// Implements `Clauses` for the tuple of these names, and for each of its tails.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
    (@one $($name:ident)*) => {
        #[allow(non_snake_case)]
        impl<$($name: Clauses),*> Clauses for ($($name,)*) {
            type Host<'l> = ($($name::Host<'l>,)*);
            type Mirrors<'l> = ($($name::Mirrors<'l>,)*);
            type Lengths = ($($name::Lengths,)*);

            fn list(self, erased: &mut ErasedClauses) -> Self::Lengths {
                let ($($name,)*) = self;
                ($($name.list(erased),)*)
            }

            unsafe fn lend<'l>(
                ($($name,)*): Self::Lengths,
                erased: &mut slice::Iter<ErasedClause>,
            ) -> Self::Host<'l> {
                // SAFETY: each part takes its own clauses, in the order of `list`.
                unsafe { ($($name::lend($name, erased),)*) }
            }

            unsafe fn views<'l>(
                ($($name,)*): Self::Lengths,
                mirrors: &mut impl Iterator<Item = ByteRange<'l>>,
            ) -> Self::Mirrors<'l> {
                // SAFETY: each part takes its own mirrors, in the order of `list`.
                unsafe { ($($name::views($name, mirrors),)*) }
            }
        }
    };
}

tuples!(A B C D E F G H I J K L);
