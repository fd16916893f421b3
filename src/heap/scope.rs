//! Routes one thread's allocations to a kind for a while.

use super::thread;
use crate::base::Kind;

fn scoped<R>(kind: Kind, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Kind>);
    impl Drop for Restore {
        fn drop(&mut self) {
            thread::current().scope.set(self.0);
        }
    }
    let _restore = Restore(thread::current().scope.replace(Some(kind)));
    thread::current().leave_fast_path();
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
