//! The owner of a buffer and of its mapping.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::construct::{Construct, Holds, IfAbsent, Request};
use super::table::Counter;
use crate::copy::Timing;
use crate::gpu::{ByteRange, Inspector};
use crate::{Destination, Failed, Owned, Queue, Source};

/// A host buffer that has a mirror on a GPU for as long as this value lives. It works under any
/// global allocator.
///
/// It dereferences to the host's elements, so the buffer cannot grow or move. Dropping it downloads
/// nothing, and never blocks.
///
/// ```no_run
/// # let queue = cuheap::Queue::open(0)?;
/// let mut field = cuheap::Mapped::new(&queue, vec![0.0f64; 1 << 20])?;
/// field[0] = 1.0;
/// queue.update_device(&field[..1])?;
/// // Launches find the mirror of `field`, or of any part of it.
/// let field: Vec<f64> = field.copy_out()?;
/// # Ok::<(), cuheap::Error>(())
/// ```
#[must_use = "dropping it unmaps the buffer"]
pub struct Mapped<B> {
    /// First, so that the mapping ends before the buffer is freed.
    _holds: Holds,
    queue: Queue,
    buffer: B,
}

impl<B: Owned + Deref<Target = [B::Elem]>> Mapped<B> {
    /// Maps `buffer` on the GPU of `queue`, and uploads it unless it is present already.
    ///
    /// # Errors
    /// Those of [`Queue::region`], with the buffer.
    #[track_caller]
    pub fn new(queue: &Queue, buffer: B) -> Result<Self, Failed<B>> {
        Self::map(queue, buffer, true)
    }

    /// Maps `buffer` without an upload. Reading the mirror before something has written it is an
    /// error.
    ///
    /// # Errors
    /// Those of [`Queue::region`], with the buffer.
    #[track_caller]
    pub fn create(queue: &Queue, buffer: B) -> Result<Self, Failed<B>> {
        Self::map(queue, buffer, false)
    }

    #[track_caller]
    fn map(queue: &Queue, buffer: B, uploads: bool) -> Result<Self, Failed<B>> {
        let request = Request {
            uploads,
            ..Request::new(ByteRange::borrowed(&*buffer), IfAbsent::Map)
        };
        let mut construct = Construct::new(queue, Timing::Blocking);
        // SAFETY: `buffer` is alive, and a blocking copy outlasts no borrow.
        match unsafe { construct.enter(&[request], Counter::Structured) } {
            Ok(_holds) => Ok(Self {
                _holds,
                queue: queue.clone(),
                buffer,
            }),
            Err(error) => Err(Failed { error, buffer }),
        }
    }

    /// Downloads the mirror, unmaps the buffer and gives it back.
    ///
    /// # Errors
    /// Those of [`Queue::update_host`], with the buffer still mapped.
    #[track_caller]
    pub fn copy_out(mut self) -> Result<B, Failed<Self>>
    where
        B: DerefMut,
    {
        match self.queue.update_host(&mut *self.buffer) {
            Ok(()) => Ok(self.buffer),
            Err(error) => Err(Failed {
                error,
                buffer: self,
            }),
        }
    }

    /// Unmaps the buffer and gives it back as the host has it, with no download.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B: Deref> Deref for Mapped<B> {
    type Target = B::Target;

    fn deref(&self) -> &B::Target {
        &self.buffer
    }
}

impl<B: DerefMut> DerefMut for Mapped<B> {
    fn deref_mut(&mut self) -> &mut B::Target {
        &mut self.buffer
    }
}

impl<T, B: Deref<Target = [T]>> AsRef<[T]> for Mapped<B> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T, B: DerefMut<Target = [T]>> AsMut<[T]> for Mapped<B> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

/// In a copy, it is the host's elements.
impl<B: Source> Source for Mapped<B> {
    type Elem = B::Elem;

    fn byte_range(&self, inspector: &'static Inspector) -> ByteRange<'_> {
        self.buffer.byte_range(inspector)
    }
}

impl<B: Destination> Destination for Mapped<B> {
    fn byte_range_mut(&mut self, inspector: &'static Inspector) -> ByteRange<'_> {
        self.buffer.byte_range_mut(inspector)
    }
}

impl<B: fmt::Debug> fmt::Debug for Mapped<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mapped").field(&self.buffer).finish()
    }
}
