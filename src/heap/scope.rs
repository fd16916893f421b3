//! Routes one thread's allocations to a kind for a while.

use std::marker::PhantomData;

use super::thread;
use crate::base::Kind;
use crate::config::settings;

/// Routes this thread's allocations until it is dropped.
pub(crate) struct Scope {
    outer: Option<Kind>,
    on_this_thread: PhantomData<*const ()>,
}

impl Scope {
    fn enter(kind: Option<Kind>) -> Self {
        thread::current().leave_fast_path();
        Self {
            outer: thread::current().scope.replace(kind),
            on_this_thread: PhantomData,
        }
    }

    /// Keeps cuheap's own state out of managed memory. The CPU touches that at every call, and would
    /// pull back the pages that it shared with a kernel's data.
    #[inline]
    #[must_use]
    pub fn for_own_state() -> Option<Self> {
        let kind = (thread::current().scope.get()).unwrap_or_else(|| settings().policy().kind());
        (kind == Kind::Managed).then(|| Self::enter(Some(Kind::Plain)))
    }

    /// A way back to the present scope, for the program's code that a call of cuheap's runs.
    pub fn saved() -> impl Fn() -> Self {
        let kind = thread::current().scope.get();
        move || Self::enter(kind)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        thread::current().scope.set(self.outer);
    }
}

fn scoped<R>(kind: Kind, body: impl FnOnce() -> R) -> R {
    let _scope = Scope::enter(Some(kind));
    body()
}

/// Runs `body` with this thread's allocations, of any size, in pinned memory.
///
/// It lets code that knows nothing of CUDA fill memory that is ready for DMA. The blocks are what
/// the `pinned` policy would serve, so under [`Heap::new`](crate::Heap::new) they are twin-mapped.
/// They may outlive the scope and be freed anywhere. Scopes nest, and have no effect unless
/// [`Heap`](crate::Heap) is the global allocator.
///
/// ```
/// #[global_allocator]
/// static HEAP: cuheap::Heap = cuheap::Heap::new();
///
/// let decoded: Vec<u8> = cuheap::pinned_scope(|| b"ab".repeat(100));
/// assert_eq!(cuheap::lookup(decoded.as_ptr()).unwrap().kind(), cuheap::Kind::Pinned);
/// ```
pub fn pinned_scope<R>(body: impl FnOnce() -> R) -> R {
    scoped(Kind::Pinned, body)
}

/// Runs `body` with this thread's allocations in plain memory, whatever the policy.
pub fn plain_scope<R>(body: impl FnOnce() -> R) -> R {
    scoped(Kind::Plain, body)
}

/// Runs `body` with this thread's allocations, of any size, in managed memory, so that a kernel can
/// follow the pointers of what it builds. It is otherwise like [`pinned_scope`].
///
/// # Safety
///
/// The contract of [`Heap::driver_visible`](crate::Heap::driver_visible) holds for the blocks that
/// `body` allocates, for as long as they live, and `body` does not run in a stream callback. So a
/// reset of the primary context unmaps them, and `O_DIRECT`, io_uring and RDMA cannot use them.
pub unsafe fn managed_scope<R>(body: impl FnOnce() -> R) -> R {
    scoped(Kind::Managed, body)
}
