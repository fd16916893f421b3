//! `Shared<T>`.

use std::fmt;
use std::ops::{Deref, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::copy::{Element, Owned, Source};
use crate::gpu::{ByteRange, Inspector};

/// Host elements that any owner keeps alive, so that an asynchronous upload can own a range of them.
///
/// ```no_run
/// # fn run(queue: &cuheap::Queue, model: std::sync::Arc<memmap2::Mmap>) -> cuheap::Result<()> {
/// let model = cuheap::Shared::from(model);
/// let mut weights = queue.unwritten::<u8>(1 << 20)?;
/// queue.upload_async(model.slice(8..8 + (1 << 20)), &mut weights)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Shared<T> {
    elements: NonNull<[T]>,
    /// It lent `elements`, and is neither moved nor borrowed exclusively until it is dropped.
    owner: Arc<dyn Send + Sync>,
}

// SAFETY: it gives out only `&[T]`, and its owner is `Send` and `Sync`.
unsafe impl<T: Sync> Send for Shared<T> {}
// SAFETY: a shared one gives out only `&[T]`, and clones of an owner that is `Send` and `Sync`.
unsafe impl<T: Sync> Sync for Shared<T> {}

impl<T: Element> Shared<T> {
    /// The elements of `owner`, such as a `bytes::Bytes` or an Arrow buffer.
    pub fn new(owner: impl AsRef<[T]> + Send + Sync + 'static) -> Self {
        Arc::new(owner).into()
    }

    /// Some of the elements, with a share of the same owner.
    ///
    /// # Panics
    /// If `range` does not lie within them.
    #[must_use]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        Self {
            elements: NonNull::from(&self[range]),
            owner: self.owner.clone(),
        }
    }
}

impl<T: Element, O: AsRef<[T]> + Send + Sync + 'static> From<Arc<O>> for Shared<T> {
    fn from(owner: Arc<O>) -> Self {
        let elements = NonNull::from(O::as_ref(&owner));
        Self { elements, owner }
    }
}

impl<T> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the owner lent them for as long as it is shared, which is until the last share is gone.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> AsRef<[T]> for Shared<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> Source for Shared<T> {
    type Elem = T;

    #[inline]
    fn byte_range(&self, _: &'static Inspector) -> ByteRange<'_> {
        ByteRange::borrowed(self.elements.as_ptr())
    }
}

impl<T: Element + Sync> Owned for Shared<T> {}

impl<T> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shared({} elements at {:p})", self.len(), self.as_ptr())
    }
}
