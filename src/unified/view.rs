//! Borrowed parts of `Unified` slices.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use super::Unified;
use super::index::Part;
use crate::Result;
use crate::buffer::Contents;
use crate::copy::{Destination, Source, Tracked};
use crate::gpu::{Access, ByteRange, Inspector};

macro_rules! view {
    ($(#[$doc:meta])* $name:ident, $borrow:ty) => {
        $(#[$doc])*
        #[must_use = "a view moves nothing by itself"]
        pub struct $name<'a, T> {
            part: Part<'a, T>,
            _borrow: PhantomData<$borrow>,
        }

        impl<'a, T: Pod> $name<'a, T> {
            /// `part` must be borrowed as this type says.
            pub(super) fn new(part: Part<'a, T>) -> Self {
                Self {
                    part,
                    _borrow: PhantomData,
                }
            }

            #[inline]
            pub(super) fn part(&self) -> Part<'_, T> {
                self.part
            }

            /// The number of elements. It moves nothing.
            pub fn len(&self) -> usize {
                self.part.len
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
            pub fn view(&self, range: impl RangeBounds<usize>) -> UnifiedView<'_, T> {
                UnifiedView::new(self.part.within(range))
            }

            /// As [`Unified::try_read`], for this part.
            ///
            /// # Errors
            /// The same.
            #[track_caller]
            pub fn try_read(&self) -> Result<&[T]> {
                self.part.try_reach(Access::Read)?;
                Ok(self)
            }
        }

        impl<T> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} elements)", stringify!($name), self.part.len)
            }
        }
    };
}

view! {
    /// A part of a [`Unified`] slice. A launch or a copy that is given it needs only this part, and
    /// dereferencing brings only this part to the host.
    UnifiedView, &'a [T]
}
view! {
    /// A writable part of a [`Unified`] slice.
    UnifiedViewMut, &'a mut [T]
}

impl<T: Pod> UnifiedViewMut<'_, T> {
    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> UnifiedViewMut<'_, T> {
        UnifiedViewMut::new(self.part.within(range))
    }

    /// As [`Unified::try_write`], for this part.
    ///
    /// # Errors
    /// The same.
    #[track_caller]
    pub fn try_write(&mut self) -> Result<&mut [T]> {
        self.part.try_reach(Access::Write)?;
        Ok(self)
    }
}

macro_rules! ends {
    ($([$($generics:tt)*] $type:ty => $elem:ty;)*) => {$(
        impl<$($generics)*> Source for $type {
            type Elem = $elem;

            #[inline]
            fn byte_range(&self, _: &'static Inspector) -> ByteRange<'_> {
                self.part().range()
            }

            #[inline]
            fn unified_range(&self) -> Option<ByteRange<'_>> {
                Some(self.part().range())
            }
        }

        impl<$($generics)*> Tracked for $type {}
    )*};
}

ends! {
    [T: ?Sized + Contents<Elem: Pod>] Unified<T> => T::Elem;
    [T: ?Sized + Contents<Elem: Pod>] Arc<Unified<T>> => T::Elem;
    [T: Pod] UnifiedView<'_, T> => T;
    [T: Pod] UnifiedViewMut<'_, T> => T;
}

impl<T: ?Sized + Contents<Elem: Pod>> Destination for Unified<T> {}
impl<T: Pod> Destination for UnifiedViewMut<'_, T> {}
