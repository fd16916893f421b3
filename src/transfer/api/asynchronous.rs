//! Copies that return at once.

use std::marker::PhantomData;
use std::sync::Mutex;

use super::handle::Transfer;
use super::{require_same_length, whole};
use crate::order::{Fence, lock};
use crate::transfer::call::Call;
use crate::transfer::end::{Destination, Owned, Source, Tracked};
use crate::transfer::queue::Queue;
use crate::{Failed, Result};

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
    #[track_caller]
    pub fn upload_async<B, D>(&self, src: B, dst: &mut D) -> Result<Transfer<B>, Failed<B>>
    where
        B: Owned,
        D: ?Sized + Tracked + Destination<Elem = B::Elem>,
    {
        // SAFETY: the handle keeps `src`, and `dst` tracks the copy.
        let started = unsafe { self.start(&src, dst) };
        own(src, started)
    }

    /// Starts a copy into a host buffer, which the handle owns until the copy has ended.
    #[track_caller]
    pub fn download_async<S, B>(&self, src: &S, mut dst: B) -> Result<Transfer<B>, Failed<B>>
    where
        S: ?Sized + Tracked,
        B: Owned + Destination<Elem = S::Elem>,
    {
        // SAFETY: `src` tracks the copy, and the handle keeps `dst`.
        let started = unsafe { self.start(src, &mut dst) };
        own(dst, started)
    }

    /// Starts a copy between two ends that remember it. Later uses of either wait for it, so the
    /// handle can be dropped.
    #[track_caller]
    pub fn copy_async<S, D>(&self, src: &S, dst: &mut D) -> Result<Transfer<()>>
    where
        S: ?Sized + Tracked,
        D: ?Sized + Tracked + Destination<Elem = S::Elem>,
    {
        // SAFETY: both ends track the copy.
        let fence = unsafe { self.start(src, dst) }?;
        Ok(Transfer::borrowing((), fence))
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
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope TransferScope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let started = Started::default();
        let scope = TransferScope {
            queue: self,
            started: &started,
            _invariant: PhantomData,
        };
        let outcome = body(&scope);
        let waited = started.wait();
        outcome.and_then(|value| waited.map(|()| value))
    }

    /// # Safety
    /// An end that does not track the copy stays borrowed until the fence has ended.
    #[track_caller]
    unsafe fn start<S, D>(&self, src: &S, dst: &mut D) -> Result<Fence>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        require_same_length(src.element_count(), dst.element_count())?;
        let call = Call::begin(self)?;
        let (src, dst) = (src.as_end(self.stream()), dst.as_end_mut(self.stream()));
        // SAFETY: the shape is the two ends themselves, and the caller keeps them.
        unsafe { call.queue_copy(&src, &dst, whole(&src, &dst)) }
    }
}

fn own<B: Owned>(buffer: B, started: Result<Fence>) -> Result<Transfer<B>, Failed<B>> {
    match started {
        Ok(fence) => Ok(Transfer::owning(buffer, fence)),
        Err(error) => Err(Failed { error, buffer }),
    }
}

/// The work of a scope. Dropping it waits, so a panic does too.
#[derive(Default)]
pub(crate) struct Started(Mutex<Vec<Fence>>);

impl Started {
    pub(crate) fn add(&self, fence: Fence) {
        let mut fences = lock(&self.0);
        if fences.len() == fences.capacity() {
            fences.retain(|fence| !fence.has_passed());
        }
        fences.push(fence);
    }

    /// Waits for all of it, and returns the first error.
    pub(crate) fn wait(&self) -> Result<()> {
        let fences = std::mem::take(&mut *lock(&self.0));
        Fence::wait_all(&fences)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

/// Starts copies of memory that is borrowed until the end of [`Queue::scope`].
pub struct TransferScope<'scope, 'env: 'scope> {
    pub(crate) queue: &'env Queue,
    pub(crate) started: &'scope Started,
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
        let fence = unsafe { self.queue.start(src, dst) }?;
        Ok(self.keep((), fence))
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
        // SAFETY: `src` tracks the copy, and the scope outlasts it.
        let fence = unsafe { self.queue.start(src, dst) }?;
        Ok(self.keep(dst, fence))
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
        // SAFETY: the scope outlasts the copy.
        let fence = unsafe { self.queue.start(src, dst) }?;
        Ok(self.keep(dst, fence))
    }

    fn keep<B>(&self, buffer: B, fence: Fence) -> Transfer<B> {
        self.started.add(fence.clone());
        Transfer::borrowing(buffer, fence)
    }
}
