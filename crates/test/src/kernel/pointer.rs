//! Pointers whose lengths the closure gives.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::running::Running;

/// A kernel's pointer to `T`s, for what a slice cannot describe: arguments that overlap, pointers that
/// lie in memory, and under [`host_memory_kernel`](crate::host_memory_kernel), pinned or managed memory.
///
/// Each access names its length, and is checked against the allocation. It gives cells, so any number
/// of them may overlap.
///
/// ```
/// use cuheap_test::Ptr;
///
/// cuheap_test::init!();
///
/// // `x` and `y` may be the same buffer.
/// cuheap_test::kernel("square", |n: u32, x: Ptr<f32>, y: Ptr<f32>| {
///     for (x, y) in x.read(n).iter().zip(y.write(n)) {
///         y.set(x.get() * x.get());
///     }
/// });
///
/// // `rows` is a `float**`.
/// cuheap_test::kernel("clear_rows", |n: u32, width: u32, rows: Ptr<u64>| {
///     for row in rows.read(n) {
///         rows.at::<f32>(row.get()).write(width).iter().for_each(|cell| cell.set(0.0));
///     }
/// });
/// ```
#[derive(Clone, Copy)]
pub struct Ptr<'k, T> {
    running: &'k Running<'k>,
    address: u64,
    element: PhantomData<T>,
}

impl<'k, T: Pod> Ptr<'k, T> {
    pub(super) fn new(running: &'k Running, address: u64) -> Self {
        Self {
            running,
            address,
            element: PhantomData,
        }
    }

    /// The address as the kernel sees it, which is 0 for a null pointer.
    pub fn address(self) -> u64 {
        self.address
    }

    /// A pointer to any other address, such as one that was read from memory.
    #[must_use]
    pub fn at<U: Pod>(self, address: u64) -> Ptr<'k, U> {
        Ptr::new(self.running, address)
    }

    /// The first `len` elements, to read. The kernel ends here if it may not.
    #[track_caller]
    pub fn read(self, len: impl TryInto<usize>) -> &'k [ReadOnly<T>] {
        let range = self.running.range(self.address, len.try_into().ok(), false);
        // SAFETY: the range is aligned, lives until the kernel returns, and overlaps no `&mut` slice.
        // A `ReadOnly<T>` has the layout of a `T`, for which any bits will do.
        unsafe { &*range }
    }

    /// The first `len` elements, to read and write. The kernel ends here if it may not.
    #[track_caller]
    pub fn write(self, len: impl TryInto<usize>) -> &'k [Cell<T>] {
        let range = self.running.range(self.address, len.try_into().ok(), true);
        // SAFETY: the range is aligned and writable, lives until the kernel returns, and overlaps no
        // slice. A `Cell<T>` has the layout of a `T`, for which any bits will do.
        unsafe { &*range }
    }
}

impl<T> fmt::Debug for Ptr<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ptr({:#x})", self.address)
    }
}

/// An element from [`Ptr::read`]. It is like a [`Cell`] with no `set`: another pointer may write it.
#[repr(transparent)]
pub struct ReadOnly<T>(Cell<T>);

impl<T: Copy> ReadOnly<T> {
    /// Its value now.
    #[inline]
    pub fn get(&self) -> T {
        self.0.get()
    }
}

impl<T: Copy + fmt::Debug> fmt::Debug for ReadOnly<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
