//! `Pinned<T>` and `Managed<T>`: ownership and host access.

use std::fmt;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut, RangeBounds};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::{Contents, View, ViewMut};
use crate::backing::{self, Ask};
use crate::copy::Element;
use crate::gpu::watcher::{self, Retired};
use crate::gpu::{Access, ByteRange, Tracker, Uses};
use crate::heap::{Allocation, Scope};
use crate::{Error, ErrorKind, Kind, Result};

/// A `T` or `[T]` in page-locked host memory, which the GPU copies at the link's full speed.
///
/// ```
/// let mut samples = cuheap::Pinned::<[f32]>::zeroed(1024);
/// samples[3] = 1.5;
/// assert_eq!(samples.iter().sum::<f32>(), 1.5);
/// ```
///
/// Its pages have two addresses. References lie at one that the driver takes for pageable memory,
/// so cudarc's copies of a bare slice wait as they do for a `Vec`. The driver has pinned the other,
/// which [`as_ptr`](HostBox::as_ptr) gives. A queue reaches the pinned pages from either.
///
/// Where memory cannot be pinned, the `try_` constructors return the reason and the others use
/// plain memory; [`kind`](HostBox::kind) tells which it is.
pub type Pinned<T> = HostBox<T, PinnedMemory>;

/// A `T` or `[T]` in CUDA managed memory, which the CPU and kernels reach at one address.
///
/// Its constructors are `unsafe`, because cudarc's copies of a bare slice of managed memory return
/// before they have ended. The `try_` constructors return any error. The others use plain memory on a machine with no
/// GPU, and panic on other errors; [`kind`](HostBox::kind) tells which it is.
pub type Managed<T> = HostBox<T, ManagedMemory>;

/// The kind of memory that a [`HostBox`] asks for.
pub trait HostMemory: sealed::Sealed + 'static {
    /// That kind, as a value.
    const KIND: Kind;
}

/// Marks a [`HostBox`] as [`Pinned`].
#[derive(Debug)]
pub enum PinnedMemory {}
/// Marks a [`HostBox`] as [`Managed`].
#[derive(Debug)]
pub enum ManagedMemory {}

impl HostMemory for PinnedMemory {
    const KIND: Kind = Kind::Pinned;
}
impl HostMemory for ManagedMemory {
    const KIND: Kind = Kind::Managed;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::PinnedMemory {}
    impl Sealed for super::ManagedMemory {}
}

/// The box behind [`Pinned`] and [`Managed`].
///
/// It remembers the queued work that uses it. Dereferencing waits for the work that conflicts, and
/// panics if that work failed; [`wait`](Self::wait) returns the error instead. Dropping a box whose
/// contents have no destructor never blocks, and its memory is reused only once the work has ended.
///
/// The host could change atomics or cells while a kernel reads them, so cudarc's launch builder takes
/// a box of anything but `Pod` values and `bool`s only as `&mut`:
///
/// ```compile_fail,E0277
/// # use cuheap::cudarc::driver::{LaunchArgs, PushKernelArg};
/// fn lend<'a>(launch: &mut LaunchArgs<'a>, flag: &'a cuheap::Pinned<std::sync::atomic::AtomicU32>) {
///     launch.arg(flag);
/// }
/// ```
pub struct HostBox<T: ?Sized, M: HostMemory> {
    /// Initialised, and inside `owner`.
    value: NonNull<T>,
    /// The size of `value`, which can thus be known without touching it.
    size: usize,
    owner: ManuallyDrop<Owner>,
    /// Emptied by `retire`, which keeps its code out of the common drop.
    uses: ManuallyDrop<Uses>,
    _marker: PhantomData<(M, T)>,
}

enum Owner {
    Whole(Allocation),
    Piece(Arc<Allocation>),
}

impl Owner {
    fn allocation(&self) -> &Allocation {
        match self {
            Self::Whole(allocation) => allocation,
            Self::Piece(allocation) => allocation,
        }
    }
}

// SAFETY: the box owns its `T` as `Box` does, and the rest of it is `Send` and `Sync`.
unsafe impl<T: ?Sized + Send, M: HostMemory> Send for HostBox<T, M> {}
// SAFETY: a shared box gives out only `&T`, and its other fields are `Sync`.
unsafe impl<T: ?Sized + Sync, M: HostMemory> Sync for HostBox<T, M> {}
impl<T: ?Sized + RefUnwindSafe, M: HostMemory> RefUnwindSafe for HostBox<T, M> {}
impl<T: ?Sized + UnwindSafe, M: HostMemory> UnwindSafe for HostBox<T, M> {}
impl<T: ?Sized, M: HostMemory> Unpin for HostBox<T, M> {}

impl<T: ?Sized, M: HostMemory> HostBox<T, M> {
    /// # Safety
    /// `value` is an initialised `T` of `size` bytes in `allocation`.
    #[inline]
    pub(super) unsafe fn from_parts(
        value: NonNull<T>,
        size: usize,
        allocation: Allocation,
    ) -> Self {
        Self::assemble(value, size, Owner::Whole(allocation), Uses::default())
    }

    #[inline]
    fn assemble(value: NonNull<T>, size: usize, owner: Owner, uses: Uses) -> Self {
        Self {
            value,
            size,
            owner: ManuallyDrop::new(owner),
            uses: ManuallyDrop::new(uses),
            _marker: PhantomData,
        }
    }

    /// Takes the box apart without dropping its value.
    #[inline]
    fn dismantle(self) -> (NonNull<T>, usize, Owner, Uses) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never used or dropped again.
        let owner = unsafe { ManuallyDrop::take(&mut this.owner) };
        (this.value, this.size, owner, mem::take(&mut *this.uses))
    }

    /// # Safety
    /// `cast` keeps the address and the size, and the bytes are a valid `U`.
    #[inline]
    pub(super) unsafe fn cast<U: ?Sized>(
        self,
        cast: impl FnOnce(NonNull<T>) -> NonNull<U>,
    ) -> HostBox<U, M> {
        let (value, size, owner, uses) = self.dismantle();
        HostBox::assemble(cast(value), size, owner, uses)
    }

    /// Where the value really lives: [`Kind::Plain`] after a fallback.
    pub fn kind(&self) -> Kind {
        self.owner.allocation().kind()
    }

    /// Waits for all the queued work that uses the box.
    ///
    /// # Errors
    /// That of the work, if it failed.
    pub fn wait(&mut self) -> Result<()> {
        self.tracked_bytes().with(Access::Write).wait()
    }

    /// The value, without waiting.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] while queued work may be writing it, or that of the work if it failed.
    pub fn try_read(&self) -> Result<&T> {
        self.require_free(Access::Read).map(|()| &**self)
    }

    /// The value, without waiting.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] while queued work may be using it, or that of the work if it failed.
    pub fn try_write(&mut self) -> Result<&mut T> {
        self.require_free(Access::Write).map(|()| &mut **self)
    }

    fn require_free(&self, access: Access) -> Result<()> {
        if self.uses.is_free(self.tracked_bytes().bytes(), access)? {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Busy,
            "queued work may still be using this box; try again later, or call `wait`",
        ))
    }

    /// The box as bytes, whatever it holds.
    #[inline]
    pub(crate) fn tracked_bytes(&self) -> ByteRange<'_> {
        let address = self.value.cast::<u8>().as_ptr() as u64;
        ByteRange::new::<u8>(address, self.size, Tracker::HostBox(&self.uses))
    }

    /// Waits until the host may have `access`, and panics rather than show what failed work left.
    #[inline]
    #[track_caller]
    fn settle(&self, access: Access) {
        if self.uses.may_conflict(access) {
            settle(self.tracked_bytes().with(access));
        }
    }

    #[track_caller]
    fn settled_driver_view(&self, access: Access) -> u64 {
        driver_view(settle(self.tracked_bytes().with(access)))
    }
}

impl<T: Element, M: HostMemory> HostBox<T, M> {
    /// As the method of this name for slices.
    #[track_caller]
    pub fn as_ptr(&self) -> *const T {
        self.settled_driver_view(Access::Read) as *const T
    }

    /// As the method of this name for slices.
    #[track_caller]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.settled_driver_view(Access::Write) as *mut T
    }
}

impl<T, M: HostMemory> HostBox<T, M> {
    /// Moves the value out, once no queued work uses it.
    pub fn into_inner(self) -> T {
        self.settle(Access::Write);
        let (value, _, _owner, _) = self.dismantle();
        // SAFETY: the value is initialised, and `_owner` frees it without dropping it.
        unsafe { value.read() }
    }
}

impl<T, M: HostMemory> HostBox<[T], M> {
    /// The number of elements. It does not wait for queued work.
    pub fn len(&self) -> usize {
        self.value.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address for kernels, MPI and C libraries, which the CPU can use too. It waits as
    /// dereferencing does, and the box does not know of work that is queued on the bare address.
    ///
    /// For pinned memory it differs from that of a reference into the box, which no kernel can use.
    #[track_caller]
    pub fn as_ptr(&self) -> *const T {
        self.settled_driver_view(Access::Read) as *const T
    }

    /// As [`as_ptr`](Self::as_ptr), for writing.
    #[track_caller]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.settled_driver_view(Access::Write) as *mut T
    }

    /// Splits the box into the first `mid` elements and the rest. Each has a fence of its own, and
    /// the memory is freed with the last of them.
    ///
    /// # Panics
    /// If `mid` is greater than the length.
    #[track_caller]
    pub fn split(self, mid: usize) -> (Self, Self) {
        let len = self.len();
        assert!(mid <= len, "cannot split {len} elements at {mid}");
        let (value, _, owner, uses) = self.dismantle();
        let _own = Scope::for_own_state();
        let shared = match owner {
            Owner::Whole(allocation) => Arc::new(allocation),
            Owner::Piece(allocation) => allocation,
        };
        let piece = |start: usize, len: usize, is_last: bool| {
            // SAFETY: `start` lies within the slice.
            let first = unsafe { value.cast::<T>().add(start) };
            let (address, size) = (first.as_ptr() as u64, len * size_of::<T>());
            // Work may still be using elements that were truncated.
            let end = if is_last {
                u64::MAX
            } else {
                address + size as u64
            };
            let uses = uses.of_part(address..end);
            let value = NonNull::slice_from_raw_parts(first, len);
            Self::assemble(value, size, Owner::Piece(shared.clone()), uses)
        };
        (piece(0, mid, false), piece(mid, len - mid, true))
    }

    /// Splits the box into pieces of `len` elements, as [`split`](Self::split) does. The last may
    /// be shorter.
    ///
    /// # Panics
    /// If `len` is 0.
    #[track_caller]
    pub fn into_chunks(mut self, len: usize) -> Vec<Self> {
        assert!(len > 0, "a chunk must hold at least one element");
        let mut chunks = Vec::with_capacity(self.len().div_ceil(len));
        while !self.is_empty() {
            let mid = len.min(self.len());
            let (chunk, rest) = self.split(mid);
            chunks.push(chunk);
            self = rest;
        }
        chunks
    }
}

impl<T: Element, M: HostMemory> HostBox<[T], M> {
    /// A part of the box that remembers queued work as the box does.
    ///
    /// # Panics
    /// If `range` does not lie within the box.
    #[track_caller]
    pub fn view(&self, range: impl RangeBounds<usize>) -> View<'_, T> {
        View::new(self.tracked().slice(range))
    }

    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> ViewMut<'_, T> {
        ViewMut::new(self.tracked().slice(range))
    }

    /// Shortens the box to `len` elements, if it is longer. It does not wait, and the rest of its memory
    /// is freed with it.
    pub fn truncate(&mut self, len: usize) {
        self.value = NonNull::slice_from_raw_parts(self.value.cast(), len.min(self.len()));
        self.size = self.len() * size_of::<T>();
    }
}

impl<T: ?Sized + Contents, M: HostMemory> HostBox<T, M> {
    #[inline]
    pub(super) fn tracked(&self) -> ByteRange<'_> {
        ByteRange {
            len: T::count(self.value.as_ptr()),
            ..self.tracked_bytes()
        }
    }
}

/// Waits for the work that conflicts with `range`. If only the wait failed and the work did not, the
/// second try finds nothing to wait for.
fn outlast(range: ByteRange) -> Result<()> {
    range.wait().or_else(|_| range.wait())
}

/// Waits until the host may touch `range`, and panics rather than show what failed work left.
#[inline]
#[track_caller]
pub(super) fn settle(range: ByteRange) -> ByteRange {
    #[cold]
    #[track_caller]
    fn wait(range: ByteRange) {
        if let Err(error) = outlast(range) {
            panic!("the queued work that uses this box failed: {error}");
        }
    }
    if range.may_be_in_use() {
        wait(range);
    }
    range
}

/// The address by which the driver knows a part of a box.
pub(super) fn driver_view(range: ByteRange) -> u64 {
    // An empty part at the end of a box may lie outside its segment.
    let stretch = matches!(range.tracker, Tracker::HostBox(_))
        .then(|| backing::classify(range.address, range.size.max(1), Ask::Registry));
    // Memory that a scope has lent may be pinned only for as long as a lease is held.
    let lasting = stretch.filter(|stretch| stretch.lease.is_none());
    lasting.map_or(range.address, |stretch| {
        stretch.driver_address(range.address)
    })
}

impl<T: ?Sized, M: HostMemory> Deref for HostBox<T, M> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.settle(Access::Read);
        // SAFETY: no queued work writes the value, and queueing some needs `&mut self`.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized, M: HostMemory> DerefMut for HostBox<T, M> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.settle(Access::Write);
        // SAFETY: no queued work uses the value, and the box is borrowed exclusively.
        unsafe { self.value.as_mut() }
    }
}

impl<T: ?Sized, M: HostMemory> HostBox<T, M> {
    /// Drops a box that a queue has seen, or that is a piece of another.
    #[inline(never)]
    fn retire(&mut self, owner: Owner) {
        let has_ended =
            mem::needs_drop::<T>().then(|| outlast(self.tracked_bytes().with(Access::Write)));
        let work = self.uses.take();
        match has_ended {
            None if work.is_empty() => {}
            None => {
                let kind = owner.allocation().kind();
                watcher::release_after(work, Retired::host(owner, kind, self.size));
            }
            // SAFETY: nothing uses the value any more.
            Some(Ok(())) => unsafe { ptr::drop_in_place(self.value.as_ptr()) },
            Some(Err(_)) => watcher::leak(owner),
        }
    }
}

impl<T: ?Sized, M: HostMemory> Drop for HostBox<T, M> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        match unsafe { ManuallyDrop::take(&mut self.owner) } {
            // SAFETY: nothing has ever used the value, and the allocation is freed after it.
            Owner::Whole(_allocation) if self.uses.is_blank() => unsafe {
                ptr::drop_in_place(self.value.as_ptr());
            },
            owner => self.retire(owner),
        }
    }
}

impl<T: ?Sized, M: HostMemory> AsRef<T> for HostBox<T, M> {
    fn as_ref(&self) -> &T {
        self
    }
}

impl<T: ?Sized, M: HostMemory> AsMut<T> for HostBox<T, M> {
    fn as_mut(&mut self) -> &mut T {
        self
    }
}

impl<T: ?Sized + fmt::Debug, M: HostMemory> fmt::Debug for HostBox<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: ?Sized + PartialEq, M: HostMemory> PartialEq for HostBox<T, M> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: ?Sized + Eq, M: HostMemory> Eq for HostBox<T, M> {}

impl<'a, T, M: HostMemory> IntoIterator for &'a HostBox<[T], M> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T, M: HostMemory> IntoIterator for &'a mut HostBox<[T], M> {
    type Item = &'a mut T;
    type IntoIter = std::slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}
