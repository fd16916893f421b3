//! What can be a kernel's pointer argument.

use std::alloc::Layout;
use std::mem::{self, MaybeUninit};

use bytemuck::Pod;
use cudarc::driver::CudaStream;

use super::lend::Slice;
use super::scoped::InFlight;
use crate::order::Access;
use crate::transfer::End;
use crate::{Destination, Managed, Source};

/// Data that a kernel can read: any [`Source`], or an [`InFlight`] slice.
pub trait Input {
    #[doc(hidden)]
    fn as_input(&self) -> Argument<'_>;
}

/// Data that a kernel can write: any [`Destination`], or an [`InFlight`] `&mut` slice.
pub trait Output {
    #[doc(hidden)]
    fn as_output(&mut self) -> Argument<'_>;
}

/// Values of any type, whose pointers a kernel may follow: a slice, array, `Vec`, `Box` or
/// [`Managed`] box. The kernel gets the address of the contents.
pub trait Linked {
    #[doc(hidden)]
    fn contents(&self) -> End<'_>;

    #[doc(hidden)]
    fn contents_mut(&mut self) -> End<'_>;
}

/// What to do with host data that has no mirror. Of two wishes, the later variant wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    Copy,
    InPlace,
    RequirePresent,
    /// It must be managed memory, and a mirror would be of no use.
    Linked,
}

/// Room for a reference to any type.
type Erased = MaybeUninit<[usize; 2]>;
type ToEnd<'a> = unsafe fn(&Erased, &'a CudaStream) -> End<'a>;

/// A borrow that becomes an `End` only when the launch runs, since that may queue waits.
pub struct Argument<'a> {
    borrow: Erased,
    to_end: ToEnd<'a>,
    pub(super) element: Layout,
    pub(super) mode: Mode,
    /// Whether the kernel needs the data's values, as it does unless it overwrites them all.
    pub(super) is_read: bool,
}

/// A reference that can give an `End`.
trait Borrow<'a> {
    fn end(self, stream: &'a CudaStream) -> End<'a>;
}

impl<'a> Argument<'a> {
    #[inline]
    fn new<B: Borrow<'a> + 'a>(borrow: B, element: Layout, mode: Mode) -> Self {
        const { assert!(size_of::<B>() <= size_of::<Erased>()) };
        let mut erased = Erased::uninit();
        // SAFETY: it fits.
        unsafe { erased.as_mut_ptr().cast::<B>().write_unaligned(borrow) };
        Self {
            borrow: erased,
            to_end: |erased, stream| {
                // SAFETY: `as_end` passes the value that was just written, one use at a time.
                unsafe { erased.as_ptr().cast::<B>().read_unaligned() }.end(stream)
            },
            element,
            mode,
            is_read: true,
        }
    }

    pub(super) fn linked<L: ?Sized + Linked>(data: &'a L) -> Self {
        Self::new(Contents(data), Layout::new::<u8>(), Mode::Linked)
    }

    pub(super) fn linked_mut<L: ?Sized + Linked>(data: &'a mut L) -> Self {
        Self::new(Contents(data), Layout::new::<u8>(), Mode::Linked)
    }

    /// Hides the borrow from the compiler. Only [`as_end`](Argument::as_end) uses it.
    #[inline]
    pub(super) fn without_lifetime(self) -> Argument<'static> {
        // SAFETY: the types differ only in the lifetime of a function that is unsafe to call.
        unsafe { mem::transmute::<Self, Argument<'static>>(self) }
    }

    /// # Safety
    /// The data stays borrowed for `'s`, and no earlier `End` of this argument is still in use.
    #[inline]
    pub(super) unsafe fn as_end<'s>(&self, stream: &'s CudaStream) -> End<'s> {
        // SAFETY: `new` made the two fields as a pair, and the function keeps neither borrow.
        unsafe { mem::transmute::<ToEnd<'a>, ToEnd<'s>>(self.to_end)(&self.borrow, stream) }
    }
}

impl<'a, S: ?Sized + Source> Borrow<'a> for &'a S {
    fn end(self, stream: &'a CudaStream) -> End<'a> {
        S::as_end(self, stream)
    }
}

impl<'a, D: ?Sized + Destination> Borrow<'a> for &'a mut D {
    fn end(self, stream: &'a CudaStream) -> End<'a> {
        D::as_end_mut(self, stream)
    }
}

impl<S: ?Sized + Source> Input for S {
    fn as_input(&self) -> Argument<'_> {
        Argument::new(self, Layout::new::<S::Elem>(), Mode::Copy)
    }
}

impl<D: ?Sized + Destination> Output for D {
    fn as_output(&mut self) -> Argument<'_> {
        Argument::new(self, Layout::new::<D::Elem>(), Mode::Copy)
    }
}

impl<'a, S> Borrow<'a> for (&'a InFlight<S>, Access) {
    fn end(self, _: &'a CudaStream) -> End<'a> {
        self.0.host.as_end(self.1)
    }
}

// These must be present: an implicit copy would race with the upload.
impl<S: Slice> Input for InFlight<S> {
    fn as_input(&self) -> Argument<'_> {
        Argument::new(
            (self, Access::Read),
            Layout::new::<S::Elem>(),
            Mode::RequirePresent,
        )
    }
}

impl<T: Pod> Output for InFlight<&mut [T]> {
    fn as_output(&mut self) -> Argument<'_> {
        Argument::new(
            (&*self, Access::Write),
            Layout::new::<T>(),
            Mode::RequirePresent,
        )
    }
}

struct Contents<B>(B);

impl<'a, L: ?Sized + Linked> Borrow<'a> for Contents<&'a L> {
    fn end(self, _: &'a CudaStream) -> End<'a> {
        self.0.contents()
    }
}

impl<'a, L: ?Sized + Linked> Borrow<'a> for Contents<&'a mut L> {
    fn end(self, _: &'a CudaStream) -> End<'a> {
        self.0.contents_mut()
    }
}

fn bytes_of<T: ?Sized>(value: *const T, size: usize, access: Access) -> End<'static> {
    End::host(
        std::ptr::slice_from_raw_parts(value.cast::<u8>(), size),
        access,
    )
}

macro_rules! linked {
    ($([$($generics:tt)*] $type:ty, |$this:ident| $contents:expr;)*) => {$(
        impl<$($generics)*> Linked for $type {
            fn contents(&self) -> End<'_> {
                let $this = self;
                bytes_of(&$contents, size_of_val(&$contents), Access::Read)
            }

            fn contents_mut(&mut self) -> End<'_> {
                let $this = self;
                let size = size_of_val(&$contents);
                bytes_of(&raw mut $contents, size, Access::Write)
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
    fn contents(&self) -> End<'_> {
        End::region(self.byte_region(), Access::Read)
    }

    fn contents_mut(&mut self) -> End<'_> {
        End::region(self.byte_region(), Access::Write)
    }
}
