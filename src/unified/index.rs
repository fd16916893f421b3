//! Typed parts of a buffer, and the references that the host gets to them.

use std::marker::PhantomData;
use std::ops::{self, Deref, DerefMut, Index, IndexMut, RangeBounds};
use std::panic::Location;
use std::ptr;
use std::sync::atomic::Ordering::Acquire;

use bytemuck::Pod;

use super::buffer::Buffer;
use super::window::Window;
use super::{Unified, UnifiedView, UnifiedViewMut};
use crate::Result;
use crate::base::cold_path;
use crate::gpu::{Access, ByteRange, Tracker};

/// `len` elements from `start` on, which lie within a borrowed buffer of `T`s.
#[derive(Clone, Copy)]
pub(super) struct Part<'a, T> {
    buffer: &'a Buffer,
    start: usize,
    pub(super) len: usize,
    _elements: PhantomData<&'a [T]>,
}

impl<'a, T: Pod> Part<'a, T> {
    #[inline]
    pub(super) fn new(buffer: &'a Buffer, start: usize, len: usize) -> Self {
        Self {
            buffer,
            start,
            len,
            _elements: PhantomData,
        }
    }

    #[inline]
    pub(super) fn range(self) -> ByteRange<'a> {
        let offset = (self.start * size_of::<T>()) as u64;
        ByteRange::new::<T>(offset, self.len, Tracker::Unified(self.buffer))
    }

    /// It panics as slicing does.
    #[inline]
    #[track_caller]
    pub(super) fn within(self, range: impl RangeBounds<usize>) -> Self {
        let indices =
            ByteRange::new::<u8>(self.start as u64, self.len, Tracker::Borrowed).slice(range);
        Self::new(self.buffer, indices.address as usize, indices.len)
    }

    #[inline]
    fn window(self, access: Access) -> &'a Window {
        match access {
            Access::Read => &self.buffer.readable,
            Access::Write => &self.buffer.writable,
        }
    }

    /// Where the elements are, once they are ready. The pages may be replaced at any time, but the old
    /// ones stay while a reference may point into them.
    #[inline]
    fn address(self) -> *mut [T] {
        let base = self.buffer.base.load(Acquire).cast::<T>();
        ptr::slice_from_raw_parts_mut(base.wrapping_add(self.start), self.len)
    }

    /// The elements, ready for `access`.
    #[inline]
    #[track_caller]
    pub(super) fn try_reach(self, access: Access) -> Result<*mut [T]> {
        let (window, span) = (self.window(access), self.range().bytes());
        if self.start + self.len > window.prefix()
            && !span.is_empty()
            && !window.has_in_middle(self.start..self.start + self.len)
        {
            self.buffer.reach(&span, access, Location::caller())?;
        }
        Ok(self.address())
    }

    /// As [`try_reach`](Self::try_reach), and panics rather than show stale values.
    #[inline]
    #[track_caller]
    fn reach(self, access: Access) -> *mut [T] {
        if self.start + self.len > self.window(access).prefix() {
            Self::reach_slowly(self.buffer, self.start, self.len, access);
        }
        self.address()
    }

    /// It takes no `Part`, so that a loop need not keep one in memory.
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn reach_slowly(buffer: &'a Buffer, start: usize, len: usize, access: Access) {
        let part = Self::new(buffer, start, len);
        // If only a call failed and the work did not, the second try succeeds.
        if part.try_reach(access).is_err()
            && let Err(error) = part.try_reach(access)
        {
            panic!("this `Unified` buffer cannot be brought to the host: {error}");
        }
    }

    /// As [`reach`](Self::reach), for one element. Where the part is the whole buffer, one comparison
    /// shows that the element is both there and ready.
    #[inline]
    #[track_caller]
    fn element(self, index: usize, access: Access, is_whole: bool) -> *mut T {
        if !is_whole && index >= self.len {
            out_of_bounds(index, self.len);
        }
        let (window, position) = (self.window(access), self.start + index);
        if position >= window.prefix() {
            cold_path();
            if index >= self.len {
                out_of_bounds(index, self.len);
            }
            // A backward scan and a view are usually in the middle, which is still worth no call.
            if !window.has_in_middle(position..position + 1) {
                Self::reach_slowly(self.buffer, position, 1, access);
            }
        }
        // SAFETY: the element is ready, so it lies within the pages, or else has no size.
        unsafe { self.buffer.base.load(Acquire).cast::<T>().add(position) }
    }

    #[inline]
    #[track_caller]
    pub(super) fn slice(self) -> &'a [T] {
        // SAFETY: the elements are current on the host, and stay unwritten while the buffer is borrowed;
        // the `host` module says why.
        unsafe { &*self.reach(Access::Read) }
    }

    /// # Safety
    /// The part is borrowed exclusively for `'a`.
    #[inline]
    #[track_caller]
    pub(super) unsafe fn slice_mut(self) -> &'a mut [T] {
        // SAFETY: the elements are current on the host alone, and no queued work uses them there.
        unsafe { &mut *self.reach(Access::Write) }
    }
}

/// Out of line, since formatting the index would keep it in memory throughout a loop.
#[cold]
#[inline(never)]
#[track_caller]
fn out_of_bounds(index: usize, len: usize) -> ! {
    panic!("index out of bounds: the len is {len} but the index is {index}")
}

macro_rules! readable {
    ($($type:ty: $is_whole:literal),*) => {$(
        impl<T: Pod> Deref for $type {
            type Target = [T];

            #[inline]
            #[track_caller]
            fn deref(&self) -> &[T] {
                self.part().slice()
            }
        }

        impl<T: Pod> AsRef<[T]> for $type {
            #[track_caller]
            fn as_ref(&self) -> &[T] {
                self
            }
        }

        impl<T: Pod> Index<usize> for $type {
            type Output = T;

            #[inline]
            #[track_caller]
            fn index(&self, index: usize) -> &T {
                // SAFETY: the element is ready, and stays unwritten while `self` is borrowed.
                unsafe { &*self.part().element(index, Access::Read, $is_whole) }
            }
        }

        for_each_range!(index_by_range, $type);
    )*};
}

macro_rules! writable {
    ($($type:ty: $is_whole:literal),*) => {$(
        impl<T: Pod> DerefMut for $type {
            #[inline]
            #[track_caller]
            fn deref_mut(&mut self) -> &mut [T] {
                // SAFETY: `self` is borrowed exclusively.
                unsafe { self.part().slice_mut() }
            }
        }

        impl<T: Pod> AsMut<[T]> for $type {
            #[track_caller]
            fn as_mut(&mut self) -> &mut [T] {
                self
            }
        }

        impl<T: Pod> IndexMut<usize> for $type {
            #[inline]
            #[track_caller]
            fn index_mut(&mut self, index: usize) -> &mut T {
                // SAFETY: the element is ready, and `self` is borrowed exclusively.
                unsafe { &mut *self.part().element(index, Access::Write, $is_whole) }
            }
        }

        for_each_range!(index_mut_by_range, $type);
    )*};
}

macro_rules! for_each_range {
    ($implement:ident, $type:ty) => {
        $implement!(
            $type: ops::Range<usize>, ops::RangeFrom<usize>, ops::RangeTo<usize>, ops::RangeFull,
            ops::RangeInclusive<usize>, ops::RangeToInclusive<usize>,
            (ops::Bound<usize>, ops::Bound<usize>)
        );
    };
}

macro_rules! index_by_range {
    ($type:ty: $($range:ty),*) => {$(
        impl<T: Pod> Index<$range> for $type {
            type Output = [T];

            #[inline]
            #[track_caller]
            fn index(&self, range: $range) -> &[T] {
                self.part().within(range).slice()
            }
        }
    )*};
}

macro_rules! index_mut_by_range {
    ($type:ty: $($range:ty),*) => {$(
        impl<T: Pod> IndexMut<$range> for $type {
            #[inline]
            #[track_caller]
            fn index_mut(&mut self, range: $range) -> &mut [T] {
                // SAFETY: `self` is borrowed exclusively.
                unsafe { self.part().within(range).slice_mut() }
            }
        }
    )*};
}

readable!(Unified<[T]>: true, UnifiedView<'_, T>: false, UnifiedViewMut<'_, T>: false);
writable!(Unified<[T]>: true, UnifiedViewMut<'_, T>: false);

impl<T: Pod> Deref for Unified<T> {
    type Target = T;

    #[inline]
    #[track_caller]
    fn deref(&self) -> &T {
        &self.part().slice()[0]
    }
}

impl<T: Pod> DerefMut for Unified<T> {
    #[inline]
    #[track_caller]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: `self` is borrowed exclusively.
        unsafe { &mut self.part().slice_mut()[0] }
    }
}
