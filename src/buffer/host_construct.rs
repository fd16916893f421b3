//! Making `Pinned<T>` and `Managed<T>`.

use std::alloc::Layout;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use bytemuck::Zeroable;

use super::{HostBox, HostMemory, Managed, Pinned};
use crate::heap::{Allocation, Pool};
use crate::{Error, ErrorKind, Kind, Result};

/// Where the `_in` constructors put a box.
///
/// ```no_run
/// use cuheap::{Pinned, Placement};
///
/// let for_direct_io = Pinned::<[u8]>::try_zeroed_in(1 << 20, Placement::aligned(4096))?;
/// # Ok::<(), cuheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Placement<'a> {
    pool: Option<&'a Pool>,
    align: Option<usize>,
    may_fall_back: bool,
}

impl<'a> Placement<'a> {
    /// What the constructors without `try_` use.
    const LENIENT: Self = Self {
        pool: None,
        align: None,
        may_fall_back: true,
    };

    /// At a multiple of `align` bytes, which must be a power of two.
    pub fn aligned(align: usize) -> Self {
        let align = Some(align);
        Self {
            align,
            ..Self::default()
        }
    }

    /// The same, but in `pool`, whose kind must be the box's.
    pub fn in_pool(self, pool: &'a Pool) -> Self {
        let pool = Some(pool);
        Self { pool, ..self }
    }

    #[inline(always)]
    fn layout<T>(self, len: usize) -> Result<Layout> {
        let align = self.align.unwrap_or(1);
        (Layout::array::<T>(len).and_then(|layout| layout.align_to(align)))
            .map_err(|_| impossible_layout(len, size_of::<T>(), align))
    }

    #[inline(always)]
    fn allocate<T>(self, kind: Kind, len: usize, zeroed: bool) -> Result<Allocation> {
        let layout = self.layout::<T>(len)?;
        let allocate = || Allocation::new(kind, layout, zeroed);
        match self.pool {
            Some(pool) => {
                pool.require(kind)?;
                let (block, charge) = pool.try_charge(layout.size(), allocate)?;
                Ok(block.charged(charge))
            }
            None if self.may_fall_back => Allocation::or_plain(kind, layout, zeroed),
            None => allocate(),
        }
    }

    /// As [`allocate`](Self::allocate), once the pool has room.
    async fn wait_for<T>(self, kind: Kind, len: usize, zeroed: bool) -> Result<Allocation> {
        let Some(pool) = self.pool else {
            return self.allocate::<T>(kind, len, zeroed);
        };
        pool.require(kind)?;
        let layout = self.layout::<T>(len)?;
        let allocate = || Allocation::new(kind, layout, zeroed);
        let (block, charge) = pool.charge(layout.size(), allocate).await?;
        Ok(block.charged(charge))
    }
}

impl<'a> From<&'a Pool> for Placement<'a> {
    fn from(pool: &'a Pool) -> Self {
        Self::default().in_pool(pool)
    }
}

#[cold]
fn impossible_layout(len: usize, element_size: usize, align: usize) -> Error {
    let cause = if align.is_power_of_two() {
        format!("{len} elements of {element_size} bytes overflow the address space")
    } else {
        format!("the alignment {align} is not a power of two")
    };
    Error::new(ErrorKind::InvalidArgument, cause)
}

#[inline]
#[track_caller]
fn or_panic<T>(made: Result<T>) -> T {
    match made {
        Ok(made) => made,
        Err(error) => panic!("cannot allocate a box: {error}"),
    }
}

impl<T, M: HostMemory> HostBox<T, M> {
    fn place(value: T, placement: Placement) -> Result<Self> {
        let allocation = placement.allocate::<T>(M::KIND, 1, false)?;
        let place = allocation.ptr().cast::<T>();
        // SAFETY: the allocation is new, and has the layout of a `T`.
        unsafe {
            place.write(value);
            Ok(Self::from_parts(place, size_of::<T>(), allocation))
        }
    }
}

impl<T, M: HostMemory> HostBox<[T], M> {
    #[inline(always)]
    fn allocate(
        len: usize,
        placement: Placement,
        zeroed: bool,
    ) -> Result<HostBox<[MaybeUninit<T>], M>> {
        let allocation = placement.allocate::<T>(M::KIND, len, zeroed)?;
        // SAFETY: it was made for that many elements.
        Ok(unsafe { Self::within(allocation, len) })
    }

    async fn wait_for(
        len: usize,
        placement: Placement<'_>,
        zeroed: bool,
    ) -> Result<HostBox<[MaybeUninit<T>], M>> {
        let allocation = placement.wait_for::<T>(M::KIND, len, zeroed).await?;
        // SAFETY: it was made for that many elements.
        Ok(unsafe { Self::within(allocation, len) })
    }

    /// # Safety
    /// `allocation` has the layout of `len` elements.
    #[inline(always)]
    unsafe fn within(allocation: Allocation, len: usize) -> HostBox<[MaybeUninit<T>], M> {
        let value = NonNull::slice_from_raw_parts(allocation.ptr().cast(), len);
        // SAFETY: the allocation has the slice's layout, and any bytes are a `MaybeUninit`.
        unsafe { HostBox::from_parts(value, len * size_of::<T>(), allocation) }
    }

    /// `len` elements that are not initialised, with the fallback of the constructors that panic.
    #[inline]
    pub(crate) fn uninit_or_plain(len: usize) -> Result<HostBox<[MaybeUninit<T>], M>> {
        Self::allocate(len, Placement::LENIENT, false)
    }

    #[inline]
    fn zeros(len: usize, placement: Placement) -> Result<Self>
    where
        T: Zeroable,
    {
        // SAFETY: zero bytes are a valid `T`.
        Self::allocate(len, placement, true).map(|zeros| unsafe { zeros.assume_init() })
    }
}

/// The constructors, which differ between the two boxes only in whether they are `unsafe`.
macro_rules! constructors {
    ($box:ident, $(#[$safety:meta])? [$($unsafe:tt)?]) => {
        impl<T> $box<T> {
            /// Moves `value` into a new box.
            ///
            /// # Panics
            /// If there is no memory for it, after the fallback that the type describes. So do the
            /// other constructors without `try_`.
            $(#[$safety])?
            #[track_caller]
            pub $($unsafe)? fn new(value: T) -> Self {
                or_panic(Self::place(value, Placement::LENIENT))
            }

            /// As [`new`](Self::new), with no fallback. It never waits for queued work.
            ///
            /// # Errors
            /// Why that kind of memory cannot be had: no driver or GPU, a limit, or a refusal. So
            /// do the other `try_` constructors.
            $(#[$safety])?
            pub $($unsafe)? fn try_new(value: T) -> Result<Self> {
                Self::place(value, Placement::default())
            }

            /// As [`try_new`](Self::try_new), in a [`Pool`] or at an alignment.
            $(#[$safety])?
            pub $($unsafe)? fn try_new_in<'a>(value: T, placement: impl Into<Placement<'a>>) -> Result<Self> {
                Self::place(value, placement.into())
            }
        }

        impl<T> $box<[T]> {
            /// `len` elements that are not initialised.
            $(#[$safety])?
            #[inline]
            #[track_caller]
            pub $($unsafe)? fn uninit(len: usize) -> $box<[MaybeUninit<T>]> {
                or_panic(Self::uninit_or_plain(len))
            }

            /// As [`uninit`](Self::uninit), with no fallback.
            $(#[$safety])?
            #[inline]
            pub $($unsafe)? fn try_uninit(len: usize) -> Result<$box<[MaybeUninit<T>]>> {
                Self::allocate(len, Placement::default(), false)
            }

            /// As [`try_uninit`](Self::try_uninit), in a [`Pool`] or at an alignment.
            $(#[$safety])?
            pub $($unsafe)? fn try_uninit_in<'a>(
                len: usize,
                placement: impl Into<Placement<'a>>,
            ) -> Result<$box<[MaybeUninit<T>]>> {
                Self::allocate(len, placement.into(), false)
            }

            /// As [`try_uninit_in`](Self::try_uninit_in), but a full pool makes the task wait for
            /// room, on any executor. Tasks are served in turn, and one that is dropped loses only
            /// its turn.
            ///
            /// # Errors
            /// [`LimitReached`](ErrorKind::LimitReached) at once if the box is larger than the whole
            /// pool, and those of the `try_` constructors.
            $(#[$safety])?
            pub async $($unsafe)? fn uninit_in<'a>(
                len: usize,
                placement: impl Into<Placement<'a>>,
            ) -> Result<$box<[MaybeUninit<T>]>> {
                Self::wait_for(len, placement.into(), false).await
            }

            /// `len` elements, each made by `element` from its index.
            $(#[$safety])?
            #[track_caller]
            pub $($unsafe)? fn from_fn(len: usize, element: impl FnMut(usize) -> T) -> Self {
                or_panic(Self::uninit_or_plain(len)).init_with(element)
            }

            /// As [`from_fn`](Self::from_fn), with no fallback.
            $(#[$safety])?
            pub $($unsafe)? fn try_from_fn(len: usize, element: impl FnMut(usize) -> T) -> Result<Self> {
                Ok(Self::allocate(len, Placement::default(), false)?.init_with(element))
            }
        }

        impl<T: Zeroable> $box<[T]> {
            /// `len` zeros.
            $(#[$safety])?
            #[track_caller]
            pub $($unsafe)? fn zeroed(len: usize) -> Self {
                or_panic(Self::zeros(len, Placement::LENIENT))
            }

            /// As [`zeroed`](Self::zeroed), with no fallback.
            $(#[$safety])?
            pub $($unsafe)? fn try_zeroed(len: usize) -> Result<Self> {
                Self::zeros(len, Placement::default())
            }

            /// As [`try_zeroed`](Self::try_zeroed), in a [`Pool`] or at an alignment.
            $(#[$safety])?
            pub $($unsafe)? fn try_zeroed_in<'a>(len: usize, placement: impl Into<Placement<'a>>) -> Result<Self> {
                Self::zeros(len, placement.into())
            }

            /// As [`uninit_in`](Self::uninit_in), for zeros.
            $(#[$safety])?
            pub async $($unsafe)? fn zeroed_in<'a>(len: usize, placement: impl Into<Placement<'a>>) -> Result<Self> {
                let zeros = Self::wait_for(len, placement.into(), true).await?;
                // SAFETY: zero bytes are a valid `T`.
                Ok(unsafe { zeros.assume_init() })
            }
        }

        impl<T: Clone> $box<[T]> {
            /// A copy of `elements`.
            $(#[$safety])?
            #[track_caller]
            pub $($unsafe)? fn from_slice(elements: &[T]) -> Self {
                or_panic(Self::uninit_or_plain(elements.len())).init_from(elements)
            }

            /// As [`from_slice`](Self::from_slice), with no fallback.
            $(#[$safety])?
            pub $($unsafe)? fn try_from_slice(elements: &[T]) -> Result<Self> {
                Ok(Self::allocate(elements.len(), Placement::default(), false)?.init_from(elements))
            }
        }
    };
}

constructors!(Pinned, []);
constructors!(
    Managed,
    #[doc = "\n# Safety\nThe contract of [`Heap::driver_visible`](crate::Heap::driver_visible) holds for \
             the box and its clones: no code that is given a reference into one relies on an \
             asynchronous copy blocking, as cudarc's copies of a bare slice do. A reset of the \
             primary context unmaps the box, and `O_DIRECT`, io_uring and RDMA cannot use it."]
    [unsafe]
);

impl<T, M: HostMemory> HostBox<[MaybeUninit<T>], M> {
    /// The same box, as initialised.
    ///
    /// # Safety
    /// Every element has been written.
    #[inline]
    pub unsafe fn assume_init(self) -> HostBox<[T], M> {
        // SAFETY: the layouts are the same, and the caller vouches for the values.
        unsafe { self.cast(|slots| NonNull::slice_from_raw_parts(slots.cast(), slots.len())) }
    }

    /// Writes each element with what `element` makes from its index.
    pub fn init_with(mut self, mut element: impl FnMut(usize) -> T) -> HostBox<[T], M> {
        /// Drops the elements made so far, if `element` panics.
        struct Made<'a, T>(&'a mut [MaybeUninit<T>], usize);
        impl<T> Drop for Made<'_, T> {
            fn drop(&mut self) {
                for slot in &mut self.0[..self.1] {
                    // SAFETY: that many have been written.
                    unsafe { slot.assume_init_drop() }
                }
            }
        }

        let mut made = Made(&mut self, 0);
        while let Some(slot) = made.0.get_mut(made.1) {
            slot.write(element(made.1));
            made.1 += 1;
        }
        std::mem::forget(made);
        // SAFETY: the loop wrote every element.
        unsafe { self.assume_init() }
    }

    fn init_from(self, elements: &[T]) -> HostBox<[T], M>
    where
        T: Clone,
    {
        // With the bounds known, the loop becomes a `memcpy` for plain values.
        let elements = &elements[..self.len()];
        self.init_with(|index| elements[index].clone())
    }
}

impl<T: Clone, M: HostMemory> Clone for HostBox<T, M> {
    fn clone(&self) -> Self {
        or_panic(Self::place(T::clone(self), Placement::LENIENT))
    }
}

impl<T: Clone, M: HostMemory> Clone for HostBox<[T], M> {
    fn clone(&self) -> Self {
        or_panic(Self::uninit_or_plain(self.len())).init_from(self)
    }
}

impl<T: Default> Default for Pinned<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Clone> From<&[T]> for Pinned<[T]> {
    fn from(elements: &[T]) -> Self {
        Self::from_slice(elements)
    }
}

impl<T> From<Vec<T>> for Pinned<[T]> {
    fn from(elements: Vec<T>) -> Self {
        let mut elements = elements.into_iter();
        Self::from_fn(elements.len(), |_| {
            elements.next().expect("a `Vec` knows its length")
        })
    }
}

impl<T> FromIterator<T> for Pinned<[T]> {
    fn from_iter<I: IntoIterator<Item = T>>(elements: I) -> Self {
        Vec::from_iter(elements).into()
    }
}
