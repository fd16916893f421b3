//! The handle of an asynchronous copy.

use std::fmt;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use crate::base::lock;
use crate::copy::Owned;
use crate::gpu::Fence;
use crate::gpu::watcher::{self, Retired};
use crate::heap::Scope;
use crate::{Failed, Kind, Result, backing};

/// A buffer whose elements a copy reaches by address.
///
/// Moving a `Box` or a `&mut` asserts that nothing else points to its elements. Moving a
/// `MaybeUninit` asserts nothing.
pub(crate) struct Aliased<B>(MaybeUninit<B>);

impl<B> Aliased<B> {
    pub(crate) fn new(buffer: B) -> Self {
        Self(MaybeUninit::new(buffer))
    }

    /// For before the copy starts.
    pub(super) fn get_mut(&mut self) -> &mut B {
        // SAFETY: it is initialised until `into_inner` or drop.
        unsafe { self.0.assume_init_mut() }
    }

    /// For after the copy has ended.
    pub(super) fn into_inner(self) -> B {
        // SAFETY: it is initialised, and `self` is not dropped.
        unsafe { std::mem::ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<T> Aliased<&mut [T]> {
    /// A slice that a copy is using already, so that no reference to it may be made yet.
    ///
    /// # Safety
    /// Once the copy has ended, `slice` is valid as an exclusive borrow.
    pub(crate) unsafe fn of_raw(slice: *mut [T]) -> Self {
        // SAFETY: a pointer and a reference have one layout.
        Self(unsafe { std::mem::transmute::<*mut [T], MaybeUninit<&mut [T]>>(slice) })
    }
}

impl<B> Drop for Aliased<B> {
    fn drop(&mut self) {
        // SAFETY: it is initialised, and not used again.
        unsafe { self.0.assume_init_drop() }
    }
}

/// A copy that is under way, and the host buffer `B` that it holds until it has ended.
///
/// Wait for it, poll it, or await it on any executor. Dropping it never blocks: the copy goes on,
/// and the buffer is dropped after it.
pub struct Transfer<B> {
    fence: Fence,
    /// None only once it has been given back.
    buffer: Option<Aliased<B>>,
    /// Disposes of the buffer while the copy may still be using it.
    abandon: Abandon<B>,
    /// The buffer's size.
    bytes: usize,
    /// Shared with the watcher, from the first time that it is polled as a future.
    waker: Option<Arc<Mutex<Waker>>>,
}

type Abandon<B> = fn(Aliased<B>, usize, &Fence);

impl<B: Owned> Transfer<B> {
    pub(super) fn owning(buffer: Aliased<B>, bytes: usize, fence: Option<Fence>) -> Self {
        Self::new(buffer, bytes, fence, |buffer, bytes, fence| {
            if B::DROP_WAITS {
                watcher::after(fence, move || backing::defer_unpin(Box::new(buffer), bytes));
            } else if !fence.has_passed() {
                // The buffer may be of any kind, and it is pinned memory that runs short.
                watcher::release_after(fence, Retired::host(buffer, Kind::Pinned, 0));
            }
        })
    }
}

impl<B> Transfer<B> {
    /// For a buffer that someone else keeps alive until `fence` has ended. None is for a copy that
    /// has ended.
    pub(crate) fn borrowing(buffer: Aliased<B>, fence: Option<Fence>) -> Self {
        Self::new(buffer, 0, fence, |_, _, _| ())
    }

    fn new(buffer: Aliased<B>, bytes: usize, fence: Option<Fence>, abandon: Abandon<B>) -> Self {
        Self {
            fence: fence.unwrap_or_else(Fence::passed),
            buffer: Some(buffer),
            abandon,
            bytes,
            waker: None,
        }
    }

    /// Whether the copy has ended, well or not, so that [`wait`](Self::wait) would not block.
    #[must_use]
    pub fn is_done(&self) -> bool {
        self.fence.is_done()
    }

    /// Waits for the copy, and gives the buffer back.
    ///
    /// # Errors
    /// That of the copy, with the buffer.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        let outcome = self.fence.wait();
        self.finish(outcome)
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<B, Failed<B>> {
        let buffer = self
            .buffer
            .take()
            .expect("a `Transfer` was polled after it had ended")
            .into_inner();
        match outcome {
            Ok(()) => Ok(buffer),
            Err(error) => {
                self.fence.note_reported();
                Err(Failed { error, buffer })
            }
        }
    }
}

// The buffer is never pinned in Rust's sense: its elements stay in place when it moves.
impl<B> Unpin for Transfer<B> {}

impl<B> Future for Transfer<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // The waker is in place before the fence is asked, so no wake-up can fall in between.
        if let Some(waker) = &self.waker {
            lock(waker).clone_from(context.waker());
        }
        let ended = self.fence.poll();
        if ended != Ok(false) {
            return Poll::Ready(self.finish(ended.map(drop)));
        }
        if self.waker.is_none() {
            let _own = Scope::for_own_state();
            let waker = Arc::new(Mutex::new(context.waker().clone()));
            self.waker = Some(waker.clone());
            watcher::after(&self.fence, move || {
                let waker = lock(&waker).clone();
                waker.wake();
            });
        }
        Poll::Pending
    }
}

impl<B> Drop for Transfer<B> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            (self.abandon)(buffer, self.bytes, &self.fence);
        }
    }
}

impl<B> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
