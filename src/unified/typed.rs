//! `Unified<T>`.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::panic::Location;
use std::sync::Arc;
use std::{fmt, slice};

use bytemuck::Pod;

use super::buffer::Buffer;
use super::index::Part;
use super::pages::HostPages;
use super::{UnifiedView, UnifiedViewMut};
use crate::Result;
use crate::buffer::Contents;
use crate::gpu::Access;

/// A `T` or `[T]` that host code and kernels both use, with no copy or update in the program.
///
/// ```no_run
/// # use cuheap::cudarc::driver::{CudaFunction, LaunchConfig};
/// # fn run(queue: &cuheap::Queue, saxpy: &CudaFunction, grid: LaunchConfig) -> cuheap::Result<()> {
/// use cuheap::Unified;
///
/// let x = Unified::from(vec![2.0f32; 1000]);
/// let mut y = Unified::<[f32]>::zeroed(1000);
/// for _ in 0..100 {
///     // SAFETY: the kernel takes (u64, f32, *const f32, *mut f32), and stays within 1,000 elements.
///     unsafe { queue.launch(saxpy).arg(1000u64).arg(1.0f32).read(&x).read_write(&mut y).run(grid) }?;
/// }
/// assert_eq!(y[0], 200.0); // x went up once, and one element of y has come down
/// # Ok(()) }
/// ```
///
/// It knows by range which side has the newest values. Dereferencing brings all of it to the host, and
/// indexing only what it names; the `Mut` forms also mark that for upload. It may be larger than the GPU,
/// as long as what each launch names fits. With no GPU it is an ordinary buffer. Dropping it never blocks.
///
/// # Panics
/// Dereferencing and indexing wait for the queued work that conflicts, and panic if that work or the
/// download failed; [`try_read`](Self::try_read) and [`try_write`](Self::try_write) return the error
/// instead. The constructors and the methods that grow it panic if the host has no memory.
pub struct Unified<T: ?Sized> {
    buffer: Arc<Buffer>,
    len: usize,
    _contents: PhantomData<T>,
}

/// The size of `len` elements. It panics as a `Vec` does.
#[track_caller]
fn size_of_array<T>(len: usize) -> usize {
    Layout::array::<T>(len).expect("capacity overflow").size()
}

impl<T: ?Sized + Contents<Elem: Pod>> Unified<T> {
    /// The elements of `pages`, or else zeros.
    #[track_caller]
    fn with(len: usize, pages: Option<HostPages>) -> Self {
        let (element, size) = (Layout::new::<T::Elem>(), size_of_array::<T::Elem>(len));
        Self {
            buffer: Buffer::new(element, size, pages, Location::caller()),
            len,
            _contents: PhantomData,
        }
    }

    #[track_caller]
    fn append(&mut self, elements: &[T::Elem]) {
        let len = self.len.checked_add(elements.len());
        let len = len.expect("capacity overflow");
        if size_of_array::<T::Elem>(len) > size_of_array::<T::Elem>(self.len) {
            let append = || self.buffer.append(bytemuck::cast_slice(elements));
            // If only a wait failed and the work did not, the second try succeeds.
            if let Err(error) = append().or_else(|_| append()) {
                panic!("cannot grow a `Unified` buffer: {error}");
            }
        }
        self.len = len;
    }

    #[inline]
    pub(super) fn part(&self) -> Part<'_, T::Elem> {
        Part::new(&self.buffer, 0, self.len)
    }

    /// Gives its GPU memory back now, after a download of what only a GPU has. It waits for the queued
    /// work on the buffer. A part that another call or a loan is using stays.
    ///
    /// # Errors
    /// That of the work or the download. What could not be downloaded is still on the GPU.
    pub fn evict(&self) -> Result<()> {
        self.buffer.evict()
    }

    /// The contents, as dereferencing gives them. Unlike a box's method of this name, it waits.
    ///
    /// # Errors
    /// That of the queued work or the download, or `OutOfMemory` if the host has no room. Nothing is lost.
    #[track_caller]
    pub fn try_read(&self) -> Result<&T>
    where
        Self: Deref<Target = T>,
    {
        self.part().try_reach(Access::Read)?;
        Ok(self)
    }

    /// As [`try_read`](Self::try_read), for writing.
    ///
    /// # Errors
    /// The same.
    #[track_caller]
    pub fn try_write(&mut self) -> Result<&mut T>
    where
        Self: DerefMut<Target = T>,
    {
        self.part().try_reach(Access::Write)?;
        Ok(self)
    }
}

impl<T: Pod> Unified<T> {
    /// A buffer that holds `value`.
    #[track_caller]
    pub fn new(value: T) -> Self {
        let mut this = Self::with(0, None);
        this.append(slice::from_ref(&value));
        this
    }
}

impl<T: Pod> Unified<[T]> {
    /// `len` zeros. They take no memory on either side until that side uses them, and are never copied.
    #[track_caller]
    pub fn zeroed(len: usize) -> Self {
        Self::with(len, None)
    }

    /// A copy of `elements`.
    #[track_caller]
    pub fn from_slice(elements: &[T]) -> Self {
        let mut this = Self::with(0, None);
        this.append(elements);
        this
    }

    /// `len` elements, each made by `element` from its index.
    #[track_caller]
    pub fn from_fn(len: usize, mut element: impl FnMut(usize) -> T) -> Self {
        let mut this = Self::zeroed(len);
        (this.iter_mut().enumerate()).for_each(|(index, slot)| *slot = element(index));
        this
    }

    /// The elements, brought to the host. If they are still in the `Vec` that it was made from, that is
    /// given back with no copy.
    #[track_caller]
    pub fn into_vec(mut self) -> Vec<T> {
        // After this, no queued work uses the elements on the host, and no extent has any to write back.
        self.deref_mut();
        let mut state = self.buffer.enter(Access::Write);
        let is_idle = |pages: &mut Arc<HostPages>| {
            pages.is_of_vec() && pages.range().with(Access::Write).wait().is_ok()
        };
        if let Some(pages) = state.pages.take_if(is_idle) {
            // With nothing current, no fetch or eviction will look for the pages.
            let size = std::mem::take(&mut state.size);
            state.outdate(&(0..size), None);
            let pages =
                Arc::into_inner(pages).expect("only calls that borrow the buffer clone them");
            // SAFETY: they came from a `Vec<T>`, are idle, and hold the elements.
            return unsafe { pages.into_vec(self.len) };
        }
        drop(state);
        self.to_vec()
    }

    /// The number of elements. It moves nothing.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds an element at the end. The others stay where they are.
    #[track_caller]
    pub fn push(&mut self, value: T) {
        self.append(slice::from_ref(&value));
    }

    /// Adds `elements` at the end. The others stay where they are.
    #[track_caller]
    pub fn extend_from_slice(&mut self, elements: &[T]) {
        self.append(elements);
    }

    /// Keeps the first `len` elements, or all if there are fewer. It moves nothing, and frees nothing.
    pub fn truncate(&mut self, len: usize) {
        self.set_len(len.min(self.len));
    }

    /// Cuts it to `len` elements, or adds copies of `value` up to that. Zeros are added as by
    /// [`zeroed`](Self::zeroed).
    #[track_caller]
    pub fn resize(&mut self, len: usize, value: T) {
        let old = self.len;
        self.set_len(len);
        if len > old && bytemuck::bytes_of(&value).iter().any(|&byte| byte != 0) {
            self[old..].fill(value);
        }
    }

    #[track_caller]
    fn set_len(&mut self, len: usize) {
        self.buffer.resize(size_of_array::<T>(len) as u64);
        self.len = len;
    }

    /// A part of the buffer, for a launch or a copy. It moves nothing by itself.
    ///
    /// # Panics
    /// If `range` does not lie within the buffer.
    #[track_caller]
    pub fn view(&self, range: impl RangeBounds<usize>) -> UnifiedView<'_, T> {
        UnifiedView::new(self.part().within(range))
    }

    /// As [`view`](Self::view), for writing.
    #[track_caller]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> UnifiedViewMut<'_, T> {
        UnifiedViewMut::new(self.part().within(range))
    }
}

/// Takes the `Vec` over, with no copy.
impl<T: Pod> From<Vec<T>> for Unified<[T]> {
    #[track_caller]
    fn from(elements: Vec<T>) -> Self {
        Self::with(elements.len(), HostPages::of_vec(elements))
    }
}

impl<T: Pod> From<&[T]> for Unified<[T]> {
    #[track_caller]
    fn from(elements: &[T]) -> Self {
        Self::from_slice(elements)
    }
}

impl<T: Pod> FromIterator<T> for Unified<[T]> {
    #[track_caller]
    fn from_iter<I: IntoIterator<Item = T>>(elements: I) -> Self {
        Vec::from_iter(elements).into()
    }
}

impl<T: Pod> Default for Unified<[T]> {
    #[track_caller]
    fn default() -> Self {
        Self::zeroed(0)
    }
}

/// It copies through the host.
impl<T: ?Sized + Contents<Elem: Pod>> Clone for Unified<T> {
    #[track_caller]
    fn clone(&self) -> Self {
        let mut copy = Self::with(0, None);
        copy.append(self.part().slice());
        copy
    }
}

impl<'a, T: Pod> IntoIterator for &'a Unified<[T]> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    #[track_caller]
    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Pod> IntoIterator for &'a mut Unified<[T]> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    #[track_caller]
    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

/// It shows no values, so that printing moves nothing. Print `&*buffer` for those.
impl<T: ?Sized> fmt::Debug for Unified<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Unified({} elements, from {})",
            self.len, self.buffer.site
        )
    }
}
