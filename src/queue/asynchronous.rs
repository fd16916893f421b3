//! Copies that return at once.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Mutex;

use super::handle::{Aliased, Transfer};
use super::whole_ends;
use crate::base::lock;
use crate::copy::{Destination, Element, Owned, Queue, Shape, Source, Timing, Tracked};
use crate::gpu::{Access, ByteRange, Fence, Fences, Tracker, Uses};
use crate::{Error, Failed, Result, View, ViewMut};

impl Queue {
    /// Starts a copy of a host buffer, which the handle owns until the copy has ended.
    ///
    /// ```no_run
    /// # let queue = cuheap::Queue::open(0)?;
    /// let mut on_gpu = queue.zeros::<f32>(1 << 20)?;
    /// let transfer = queue.upload_async(vec![1.0; 1 << 20], &mut on_gpu)?;
    /// // Kernels queued here see the data.
    /// let reusable: Vec<f32> = transfer.wait()?;
    /// # Ok::<(), cuheap::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Queue::copy`], with the buffer.
    #[track_caller]
    pub fn upload_async<B, D>(&self, src: B, dst: &mut D) -> Result<Transfer<B>, Failed<B>>
    where
        B: Owned,
        D: ?Sized + Tracked + Destination<Elem = B::Elem>,
    {
        let mut src = Aliased::new(src);
        // SAFETY: the handle keeps `src`, and `dst` tracks the copy.
        let started = unsafe { self.start(src.get_mut(), dst) };
        own(src, started)
    }

    /// Starts a copy into a host buffer, which the handle owns until the copy has ended.
    ///
    /// # Errors
    /// Those of [`Queue::copy`], with the buffer.
    #[track_caller]
    pub fn download_async<S, B>(&self, src: &S, dst: B) -> Result<Transfer<B>, Failed<B>>
    where
        S: ?Sized + Tracked,
        B: Owned + Destination<Elem = S::Elem>,
    {
        let mut dst = Aliased::new(dst);
        // SAFETY: `src` tracks the copy, and the handle keeps `dst`.
        let started = unsafe { self.start(src, dst.get_mut()) };
        own(dst, started)
    }

    /// Starts a copy between two ends that remember it. Later uses of either wait for it, so the
    /// handle can be dropped.
    ///
    /// # Errors
    /// Those of [`Queue::copy`].
    #[track_caller]
    pub fn copy_async<S, D>(&self, src: &S, dst: &mut D) -> Result<Transfer<()>>
    where
        S: ?Sized + Tracked,
        D: ?Sized + Tracked + Destination<Elem = S::Elem>,
    {
        // SAFETY: both ends track the copy.
        let (fence, _) = unsafe { self.start(src, dst) }?;
        Ok(Transfer::borrowing(Aliased::new(()), fence))
    }

    /// Runs `body`, which can start copies of borrowed memory, and then waits for those copies,
    /// also if `body` fails or panics. Scopes of several queues nest.
    ///
    /// ```no_run
    /// # let queue = cuheap::Queue::open(0)?;
    /// let (input, mut output) = (vec![1.0f32; 1 << 20], vec![0.0; 1 << 20]);
    /// let mut on_gpu = queue.zeros(input.len())?;
    /// queue.scope(|scope| {
    ///     scope.upload(&input, &mut on_gpu)?;
    ///     scope.download(&on_gpu, &mut output)?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), cuheap::Error>(())
    /// ```
    ///
    /// # Errors
    /// That of `body`, or else the first of the copies'.
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope TransferScope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        self.scope_with(body)
    }

    /// As [`scope`](Self::scope), for a `body` with an error type of its own.
    ///
    /// # Errors
    /// That of `body`, or else the first of the copies'.
    pub fn scope_with<'env, R, E: From<Error>>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope TransferScope<'scope, 'env>) -> Result<R, E>,
    ) -> Result<R, E> {
        let started = Started::default();
        let scope = TransferScope {
            queue: self,
            started: &started,
            _invariant: PhantomData,
        };
        let outcome = body(&scope);
        let waited = started.wait();
        outcome.and_then(|value| Ok(waited.map(|()| value)?))
    }

    /// Gives the copy's fence, unless it has ended, and its size.
    ///
    /// # Safety
    /// An end that does not track the copy stays borrowed until the fence has ended.
    #[track_caller]
    unsafe fn start<S, D>(&self, src: &S, dst: &mut D) -> Result<(Option<Fence>, usize)>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let [src, dst] = whole_ends(self.inspector()?, src, dst)?;
        let (call, shape) = (self.call()?, Shape::whole(&src, &dst));
        // SAFETY: the shape is the two ends themselves, and the caller keeps them.
        let fence = unsafe { self.copy_shape(&call, [src, dst], shape, Timing::Queued) }?;
        Ok((fence, src.size))
    }
}

fn own<B: Owned>(
    buffer: Aliased<B>,
    started: Result<(Option<Fence>, usize)>,
) -> Result<Transfer<B>, Failed<B>> {
    match started {
        Ok((fence, bytes)) => Ok(Transfer::owning(buffer, bytes, fence)),
        Err(error) => Err(Failed {
            error,
            buffer: buffer.into_inner(),
        }),
    }
}

/// The work of a scope. Dropping it waits, so a panic does too.
#[derive(Default)]
struct Started {
    copies: Mutex<Fences>,
    /// The work on the memory that the scope has lent.
    lent: Uses,
}

impl Started {
    fn wait(&self) -> Result<()> {
        let copies = std::mem::take(&mut *lock(&self.copies));
        (copies.wait()).and(self.lent.wait(0..u64::MAX, Access::Write))
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

/// Starts copies of memory that is borrowed until the end of [`Queue::scope`].
///
/// # Errors
/// Each method fails as its blocking form on [`Queue`] does.
pub struct TransferScope<'scope, 'env: 'scope> {
    pub(crate) queue: &'env Queue,
    started: &'scope Started,
    _invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope> TransferScope<'scope, '_> {
    /// Starts a copy from borrowed memory. The destination is borrowed only for the call.
    #[track_caller]
    pub fn upload<S, D>(&'scope self, src: &'scope S, dst: &mut D) -> Result<Transfer<()>>
    where
        S: ?Sized + Source,
        D: ?Sized + Tracked + Destination<Elem = S::Elem>,
    {
        // SAFETY: the scope outlasts the copy, and `dst` tracks it.
        let started = unsafe { self.queue.start(src, dst) }?;
        Ok(self.keep(Aliased::new(()), started))
    }

    /// Starts a copy to borrowed memory, which the handle gives back once it is filled. The source
    /// is borrowed only for the call.
    #[track_caller]
    pub fn download<S, D>(
        &'scope self,
        src: &S,
        dst: &'scope mut D,
    ) -> Result<Transfer<&'scope mut D>>
    where
        S: ?Sized + Tracked,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let mut dst = Aliased::new(dst);
        // SAFETY: `src` tracks the copy, and the scope outlasts it.
        let started = unsafe { self.queue.start(src, &mut **dst.get_mut()) }?;
        Ok(self.keep(dst, started))
    }

    /// Starts a copy between any two ends, both borrowed for the scope.
    #[track_caller]
    pub fn copy<S, D>(
        &'scope self,
        src: &'scope S,
        dst: &'scope mut D,
    ) -> Result<Transfer<&'scope mut D>>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let mut dst = Aliased::new(dst);
        // SAFETY: the scope outlasts the copy.
        let started = unsafe { self.queue.start(src, &mut **dst.get_mut()) }?;
        Ok(self.keep(dst, started))
    }

    /// A view of borrowed memory that remembers queued work as a box does, so that it can be an end of a
    /// [`Batch`](crate::Batch) or of [`Queue::copy_async`]. The scope waits for that work.
    pub fn lend<T: Element>(&'scope self, data: &'scope [T]) -> View<'scope, T> {
        View::new(self.tracked(data))
    }

    /// As [`lend`](Self::lend), for writing. Dereferencing the view waits for its copies.
    pub fn lend_mut<T: Element>(&'scope self, data: &'scope mut [T]) -> ViewMut<'scope, T> {
        ViewMut::new(self.tracked(&raw mut *data))
    }

    fn tracked<T>(&self, data: *const [T]) -> ByteRange<'scope> {
        ByteRange::new::<T>(
            data.cast::<T>() as u64,
            data.len(),
            Tracker::HostBox(&self.started.lent),
        )
    }

    /// Has the scope wait for `fence`.
    pub(crate) fn outlast(&self, fence: &Option<Fence>) {
        fence
            .iter()
            .for_each(|fence| lock(&self.started.copies).insert_and_prune(fence));
    }

    fn keep<B>(&self, buffer: Aliased<B>, (fence, _): (Option<Fence>, usize)) -> Transfer<B> {
        self.outlast(&fence);
        Transfer::borrowing(buffer, fence)
    }
}

impl fmt::Debug for TransferScope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TransferScope").field(self.queue).finish()
    }
}
