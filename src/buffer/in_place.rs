//! Pinning a buffer that the user already has.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::backing::InPlace;
use crate::copy::Element;
use crate::{Error, Failed, Kind, heap};

/// A buffer that is pinned where it lies for as long as this value owns it.
///
/// `B` is anything that derefs to a slice: a `Vec`, a `Box<[T]>`, an `Arc<[T]>`, a file mapping.
/// A [`Queue`](crate::Queue) copies it by direct DMA, and its bytes count against the pinned limit.
///
/// cudarc's own copies return early for memory that the driver knows as pinned, so a writable buffer
/// lends no reference until [`into_inner`](Self::into_inner) has unpinned it. A
/// [`read_only`](Self::read_only) one derefs to its slice.
///
/// Unpinning waits for running kernels, and dropping this value does not: the buffer is kept, still
/// pinned, until [`trim`](crate::trim), the pinned limit or a shortage of memory asks for it.
///
/// ```no_run
/// let queue = cuheap::Queue::open(0)?;
/// let pinned = cuheap::PinnedInPlace::new(vec![0f32; 1 << 24])?;
/// let on_gpu = queue.upload(&pinned)?;
/// let data: Vec<f32> = pinned.into_inner();
/// # Ok::<(), cuheap::Error>(())
/// ```
///
/// ```compile_fail,E0608
/// let mut pinned = cuheap::PinnedInPlace::new(vec![0f32; 1 << 24]).unwrap();
/// pinned[0] = 1.0;
/// ```
pub struct PinnedInPlace<B: Deref + Send + 'static, const WRITABLE: bool = true> {
    /// Boxed and left alone, so that `slice` stays borrowed from it wherever this value moves.
    owner: NonNull<B>,
    /// Asked for once, because `B` might answer differently the next time.
    slice: NonNull<B::Target>,
    pin: InPlace,
}

// SAFETY: it owns a `B`, which is `Send`, and lends its target, which is `Send` and `Sync`.
unsafe impl<B: Deref<Target: Send + Sync> + Send, const W: bool> Send for PinnedInPlace<B, W> {}
// SAFETY: a shared reference reaches only the target, which is `Sync`.
unsafe impl<B: Deref<Target: Sync> + Send, const W: bool> Sync for PinnedInPlace<B, W> {}

/// Gives `buffer` an address that lasts.
fn hold_still<B>(buffer: B) -> NonNull<B> {
    let _own = heap::Scope::for_own_state();
    NonNull::from(Box::leak(Box::new(buffer)))
}

impl<T: Element, B: DerefMut<Target = [T]> + Send> PinnedInPlace<B> {
    /// Pins `buffer` for copies in both directions.
    ///
    /// # Errors
    /// If there is no GPU, the pinned limit would be passed, or the driver refuses, as it does for
    /// bytes that are pinned in place already. The error gives the buffer back.
    pub fn new(buffer: B) -> Result<Self, Failed<B>> {
        let owner = hold_still(buffer);
        // SAFETY: the box was just made, and is borrowed by nothing else.
        Self::pin(owner, NonNull::from(unsafe { &mut **owner.as_ptr() }))
    }

    /// As [`as_ptr`](Self::as_ptr), for kernels that write.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.as_ptr().cast_mut()
    }
}

impl<T: Element, B: Deref<Target = [T]> + Send> PinnedInPlace<B, false> {
    /// Pins a buffer that cannot be written, such as a read-only mapping, for uploads.
    ///
    /// # Errors
    /// Those of [`new`](PinnedInPlace::new).
    pub fn read_only(buffer: B) -> Result<Self, Failed<B>> {
        let owner = hold_still(buffer);
        // SAFETY: the box was just made, and is borrowed by nothing else.
        Self::pin(owner, NonNull::from(unsafe { &**owner.as_ptr() }))
    }
}

impl<T: Element, B: Deref<Target = [T]> + Send, const WRITABLE: bool> PinnedInPlace<B, WRITABLE> {
    fn pin(owner: NonNull<B>, slice: NonNull<[T]>) -> Result<Self, Failed<B>> {
        let _own = heap::Scope::for_own_state();
        let (start, len) = (
            slice.as_ptr().cast::<T>() as usize,
            slice.len() * size_of::<T>(),
        );
        // SAFETY: the slice is borrowed from a `'static` owner, which is not touched until the slice
        // is unpinned, and is leaked if this value is.
        let pin = || unsafe { InPlace::pin(start..start + len, WRITABLE) };
        match heap::with_room_to_pin(pin) {
            Ok(pin) => Ok(Self { owner, slice, pin }),
            Err(refusal) => Err(Failed {
                error: refusal.of_request(Kind::Pinned, len),
                // SAFETY: the box was leaked for this call, and `slice` is not used again.
                buffer: *unsafe { Box::from_raw(owner.as_ptr()) },
            }),
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.slice.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address by which kernels reach the first element. It need not be the buffer's own.
    pub fn as_ptr(&self) -> *const T {
        self.pin.driver_address() as *const T
    }

    /// The elements, at the program's address.
    pub(crate) fn elements(&self) -> *mut [T] {
        self.slice.as_ptr()
    }
}

impl<B: Deref + Send, const WRITABLE: bool> PinnedInPlace<B, WRITABLE> {
    /// Unpins the buffer and gives it back. This waits for running kernels, and for copies that use
    /// the same bytes through a clone of the buffer.
    ///
    /// # Errors
    /// If the driver refuses, as in a stream callback. The error holds this value, still pinned.
    pub fn unpin(mut self) -> Result<B, Failed<Self>> {
        if let Err(refusal) = self.pin.unpin() {
            let error = Error::from(refusal).context("cannot unpin a buffer");
            return Err(Failed {
                error,
                buffer: self,
            });
        }
        // `pin` holds nothing any more, so forgetting it leaks nothing.
        let this = ManuallyDrop::new(self);
        // SAFETY: the box is taken back once, and `slice` is not used again.
        Ok(*unsafe { Box::from_raw(this.owner.as_ptr()) })
    }

    /// As [`unpin`](Self::unpin).
    ///
    /// # Panics
    /// If the driver refuses.
    #[track_caller]
    pub fn into_inner(self) -> B {
        match self.unpin() {
            Ok(buffer) => buffer,
            Err(failed) => panic!("{failed}"),
        }
    }
}

impl<B: Deref + Send, const WRITABLE: bool> Drop for PinnedInPlace<B, WRITABLE> {
    fn drop(&mut self) {
        // SAFETY: the box is taken back once, and `slice` is not used again.
        self.pin
            .leave_with(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

impl<B: Deref + Send> Deref for PinnedInPlace<B, false> {
    type Target = B::Target;

    fn deref(&self) -> &B::Target {
        // SAFETY: the slice is borrowed from the owner, which lives as long as `self`.
        unsafe { self.slice.as_ref() }
    }
}

impl<T: Element, B: Deref<Target = [T]> + Send, const W: bool> fmt::Debug for PinnedInPlace<B, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedInPlace")
            .field("len", &self.len())
            .field("writable", &W)
            .finish_non_exhaustive()
    }
}
