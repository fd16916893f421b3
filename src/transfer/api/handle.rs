//! The handle of an asynchronous copy.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use crate::order::{Fence, Work, lock, watcher};
use crate::transfer::end::Owned;
use crate::{Failed, Result, driver};

/// A copy that is under way, and the host buffer `B` that it holds until it has ended.
///
/// Wait for it, poll it, or await it on any executor. Dropping it never blocks: the copy goes on,
/// and the buffer is dropped after it.
pub struct Transfer<B> {
    fence: Fence,
    /// None only once it has been given back.
    buffer: Option<B>,
    /// Disposes of the buffer while the copy may still be using it.
    abandon: fn(B, &Fence),
    /// Shared with the watcher, from the first time that it is polled as a future.
    waker: Option<Arc<Mutex<Waker>>>,
}

impl<B: Owned> Transfer<B> {
    pub(super) fn owning(buffer: B, fence: Fence) -> Self {
        Self::new(buffer, fence, |buffer, fence| {
            let work = vec![Work::Fenced(fence.clone())];
            if B::DROP_WAITS {
                watcher::release_after(work, DroppedElsewhere(Some(buffer)));
            } else if !fence.has_passed() {
                watcher::release_after(work, buffer);
            }
        })
    }
}

/// Keeps a drop that waits off the threads that must not.
struct DroppedElsewhere<B: Send + 'static>(Option<B>);

impl<B: Send + 'static> Drop for DroppedElsewhere<B> {
    fn drop(&mut self) {
        let buffer = self.0.take();
        watcher::errand(move || {
            let _permit = driver::permit();
            drop(buffer);
        });
    }
}

impl<B> Transfer<B> {
    /// For a buffer that someone else keeps alive until `fence` has ended.
    pub(crate) fn borrowing(buffer: B, fence: Fence) -> Self {
        Self::new(buffer, fence, |_, _| ())
    }

    fn new(buffer: B, fence: Fence, abandon: fn(B, &Fence)) -> Self {
        let buffer = Some(buffer);
        Self {
            fence,
            buffer,
            abandon,
            waker: None,
        }
    }

    /// Whether the copy has ended, well or not, so that [`wait`](Self::wait) would not block.
    pub fn is_done(&self) -> bool {
        self.fence.poll() != Ok(false)
    }

    /// Waits for the copy, and gives the buffer back, on an error too.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        let outcome = self.fence.wait();
        self.finish(outcome)
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<B, Failed<B>> {
        let buffer = self
            .buffer
            .take()
            .expect("a `Transfer` was polled after it had ended");
        match outcome {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failed { error, buffer }),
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
            let waker = Arc::new(Mutex::new(context.waker().clone()));
            self.waker = Some(waker.clone());
            watcher::after(self.fence.clone(), move || {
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
            (self.abandon)(buffer, &self.fence);
        }
    }
}

impl<B> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
