//! Pinning a buffer that the user already has.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::OnceLock;

use bytemuck::Pod;

use super::segment::{SEGMENTS, Segment};
use super::{Located, locate, pinned, refund};
use crate::Failed;
use crate::counters::Kind;
use crate::driver::{Refusal, Session};

/// Releases the idle pinned memory that the layers above hold. It is set once they hold any.
pub(crate) static MAKE_ROOM: OnceLock<fn()> = OnceLock::new();

/// A buffer that is pinned where it lies for as long as this value owns it.
///
/// `B` is anything that derefs to a slice: a `Vec`, a `Box<[T]>`, an `Arc<[T]>`, a file mapping.
/// Copies of it go by direct DMA, and its bytes count against the pinned limit. Unpinning, by
/// [`into_inner`](Self::into_inner) or by drop, waits for running kernels.
///
/// The driver sees the slice as pinned, so cudarc's own copies of it return before they are done,
/// as they do for a slice of any pinned buffer. A [`Queue`](crate::Queue)'s copies wait.
///
/// ```no_run
/// let mut pinned = cuheap::PinnedInPlace::new(vec![0f32; 1 << 24])?;
/// pinned[0] = 1.0;
/// let data: Vec<f32> = pinned.into_inner();
/// # Ok::<(), cuheap::Error>(())
/// ```
pub struct PinnedInPlace<B: Deref + Send + 'static, const WRITABLE: bool = true> {
    /// Boxed and left alone, so that `slice` stays borrowed from it wherever this value moves.
    owner: NonNull<B>,
    /// Asked for once, because `B` might answer differently the next time.
    slice: NonNull<B::Target>,
    /// The bytes registered at `slice`; 0 if there was no need.
    registered: usize,
}

// SAFETY: it owns a `B` and lends its target, shared or exclusively.
unsafe impl<B: Deref<Target: Send + Sync> + Send, const W: bool> Send for PinnedInPlace<B, W> {}
// SAFETY: a shared reference reaches only the target.
unsafe impl<B: Deref<Target: Sync> + Send, const W: bool> Sync for PinnedInPlace<B, W> {}

impl<T: Pod, B: DerefMut<Target = [T]> + Send> PinnedInPlace<B> {
    /// Pins `buffer` for copies in both directions. The error gives the buffer back.
    pub fn new(buffer: B) -> Result<Self, Failed<B>> {
        let owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box was just made, and is borrowed by nothing else.
        Self::pin(owner, NonNull::from(unsafe { &mut **owner.as_ptr() }))
    }
}

impl<T: Pod, B: Deref<Target = [T]> + Send> PinnedInPlace<B, false> {
    /// Pins a buffer that cannot be written, such as a read-only mapping, for uploads. The error
    /// gives the buffer back.
    pub fn read_only(buffer: B) -> Result<Self, Failed<B>> {
        let owner = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: the box was just made, and is borrowed by nothing else.
        Self::pin(owner, NonNull::from(unsafe { &**owner.as_ptr() }))
    }
}

impl<T: Pod, B: Deref<Target = [T]> + Send, const WRITABLE: bool> PinnedInPlace<B, WRITABLE> {
    fn pin(owner: NonNull<B>, slice: NonNull<[T]>) -> Result<Self, Failed<B>> {
        let (addr, len) = (slice.addr().get(), slice.len() * size_of::<T>());
        let mut this = Self {
            owner,
            slice,
            registered: 0,
        };
        if len == 0
            || matches!(
                locate(addr),
                Located::Pinned { .. } | Located::Managed { .. }
            )
        {
            return Ok(this);
        }
        if let Some(segment) = Segment::at(addr) {
            let _list = SEGMENTS.lock();
            segment.views.keep_shared();
        }
        let register = || {
            let session = Session::open()?;
            // SAFETY: the slice is borrowed from a `'static` owner, which is not touched until the
            // slice is unregistered, and is leaked if this value is.
            pinned::within_limit(len, || unsafe { session.register(addr, len, WRITABLE) })
        };
        let registered = register().or_else(|refusal| match MAKE_ROOM.get() {
            Some(make_room) if refusal.is_shortage() => {
                make_room();
                register()
            }
            _ => Err(refusal),
        });
        match registered {
            Ok(_) => {
                this.registered = len;
                Ok(this)
            }
            Err(refusal) => Err(Failed {
                error: refusal.of_request(Kind::Pinned, len),
                buffer: this.into_inner(),
            }),
        }
    }
}

impl<B: Deref + Send, const WRITABLE: bool> PinnedInPlace<B, WRITABLE> {
    /// Unpins the buffer and gives it back. This calls the driver, so it is not for stream callbacks.
    pub fn into_inner(self) -> B {
        let this = ManuallyDrop::new(self);
        unpin(this.slice.addr().get(), this.registered);
        // SAFETY: the box is taken back once, and `slice` is not used again.
        *unsafe { Box::from_raw(this.owner.as_ptr()) }
    }
}

/// Says whether the driver is done with the memory.
fn unpin(addr: usize, len: usize) -> bool {
    // SAFETY: queued work borrows or owns the slice, so none is left.
    let done = len == 0
        || matches!(
            unsafe { pinned::unregister(addr) },
            Ok(()) | Err(Refusal::Closed)
        );
    if done {
        refund(Kind::Pinned, len);
    }
    done
}

impl<B: Deref + Send, const WRITABLE: bool> Drop for PinnedInPlace<B, WRITABLE> {
    fn drop(&mut self) {
        let (addr, len) = (self.slice.addr().get(), self.registered);
        // SAFETY: the box is taken back once, and its contents are not touched before `unpin`.
        let owner = ManuallyDrop::new(unsafe { Box::from_raw(self.owner.as_ptr()) });
        if unpin(addr, len) {
            return drop(ManuallyDrop::into_inner(owner));
        }
        // This thread may be running a stream callback. If another cannot unpin the buffer either,
        // it is leaked: the driver would take the next memory at its address for the old pages.
        let _ = std::thread::Builder::new().spawn(move || {
            if unpin(addr, len) {
                drop(ManuallyDrop::into_inner(owner));
            }
        });
    }
}

impl<B: Deref + Send, const WRITABLE: bool> Deref for PinnedInPlace<B, WRITABLE> {
    type Target = B::Target;

    fn deref(&self) -> &B::Target {
        // SAFETY: the slice is borrowed from the owner, which lives as long as `self`.
        unsafe { self.slice.as_ref() }
    }
}

impl<B: Deref + Send> DerefMut for PinnedInPlace<B> {
    fn deref_mut(&mut self) -> &mut B::Target {
        // SAFETY: as for `deref`; `new` borrowed it exclusively.
        unsafe { self.slice.as_mut() }
    }
}

impl<B: Deref<Target: fmt::Debug> + Send, const W: bool> fmt::Debug for PinnedInPlace<B, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
