//! What can be a kernel's pointer argument.

use std::slice;

use bytemuck::Pod;

use super::lend::Slice;
use super::scoped::InFlight;
use crate::gpu::{Access, ByteRange, Inspector, Tracker};
use crate::{Destination, Managed, Source};

/// Data that a kernel can read: any [`Source`], a number, or an [`InFlight`] slice.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot be given a pointer to `{Self}`",
    note = "pass a slice, array, `Vec`, box, view or cudarc slice of `bytemuck::Pod` elements; \
            a plain struct goes by `arg`, and nested data by `read_deep`"
)]
pub trait Input {
    #[doc(hidden)]
    fn as_input(&self, inspector: &'static Inspector) -> Argument<'_>;
}

/// Data that a kernel can write: any [`Destination`], a number, or an [`InFlight`] `&mut` slice.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot be given `{Self}` to write",
    note = "pass a writable slice, array, `Vec`, box, `view_mut` or cudarc slice of \
            `bytemuck::Pod` elements, or a number; a struct or nested data goes by \
            `read_write_deep`"
)]
pub trait Output {
    #[doc(hidden)]
    fn as_output(&mut self, inspector: &'static Inspector) -> Argument<'_>;
}

/// Values of any type, whose pointers a kernel may follow: a slice, array, `Vec`, `Box` or
/// [`Managed`] box. The kernel gets the address of the contents.
pub trait Linked {
    #[doc(hidden)]
    fn contents(&self) -> ByteRange<'_>;

    #[doc(hidden)]
    fn contents_mut(&mut self) -> ByteRange<'_>;
}

/// What to do with host data that has no mirror. Of two wishes, the later variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    Copy,
    InPlace,
    RequirePresent,
    /// It must be managed memory, and a mirror would be of no use.
    Linked,
}

/// One pointer argument.
#[derive(Clone, Copy, Debug)]
pub struct Argument<'a> {
    pub(super) data: ByteRange<'a>,
    pub(super) align: usize,
    pub(super) mode: Mode,
    /// Whether the kernel needs the data's values, as it does unless it overwrites them all.
    pub(super) is_read: bool,
}

impl<'a> Argument<'a> {
    #[inline]
    pub(super) fn new<T>(data: ByteRange<'a>, mode: Mode) -> Self {
        Self {
            data,
            align: align_of::<T>(),
            mode,
            is_read: true,
        }
    }
}

impl<S: ?Sized + Source> Input for S {
    #[inline]
    fn as_input(&self, inspector: &'static Inspector) -> Argument<'_> {
        Argument::new::<S::Elem>(self.byte_range(inspector), Mode::Copy)
    }
}

impl<D: ?Sized + Destination> Output for D {
    #[inline]
    fn as_output(&mut self, inspector: &'static Inspector) -> Argument<'_> {
        Argument::new::<D::Elem>(self.byte_range_mut(inspector), Mode::Copy)
    }
}

/// A number is a slice of one element, as the target of a reduction is.
macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Input for $type {
            #[inline]
            fn as_input(&self, inspector: &'static Inspector) -> Argument<'_> {
                slice::from_ref(self).as_input(inspector)
            }
        }

        impl Output for $type {
            #[inline]
            fn as_output(&mut self, inspector: &'static Inspector) -> Argument<'_> {
                slice::from_mut(self).as_output(inspector)
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64, u128, usize, f32, f64);
numbers!(i8, i16, i32, i64, i128, isize);

// These must be present: an implicit copy would race with the upload.
impl<S: Slice> Input for InFlight<S> {
    fn as_input(&self, _: &'static Inspector) -> Argument<'_> {
        Argument::new::<S::Elem>(self.host, Mode::RequirePresent)
    }
}

impl<T: Pod> Output for InFlight<&mut [T]> {
    fn as_output(&mut self, _: &'static Inspector) -> Argument<'_> {
        Argument::new::<T>(self.host.with(Access::Write), Mode::RequirePresent)
    }
}

fn bytes_of<T: ?Sized>(value: *const T, size: usize) -> ByteRange<'static> {
    ByteRange::new::<u8>(value.cast::<u8>() as u64, size, Tracker::Borrowed)
}

macro_rules! linked {
    ($([$($generics:tt)*] $type:ty, |$this:ident| $contents:expr;)*) => {$(
        impl<$($generics)*> Linked for $type {
            fn contents(&self) -> ByteRange<'_> {
                let $this = self;
                bytes_of(&$contents, size_of_val(&$contents))
            }

            fn contents_mut(&mut self) -> ByteRange<'_> {
                let $this = self;
                let size = size_of_val(&$contents);
                bytes_of(&raw mut $contents, size).with(Access::Write)
            }
        }
    )*};
}

linked! {
    [T] [T], |this| *this;
    [T, const N: usize] [T; N], |this| *this;
    [T] Vec<T>, |this| **this;
    [T: ?Sized] Box<T>, |this| **this;
}

/// The launch does not wait for a box, so the box must not borrow what it points to.
impl<T: ?Sized + 'static> Linked for Managed<T> {
    fn contents(&self) -> ByteRange<'_> {
        self.tracked_bytes()
    }

    fn contents_mut(&mut self) -> ByteRange<'_> {
        self.tracked_bytes().with(Access::Write)
    }
}
