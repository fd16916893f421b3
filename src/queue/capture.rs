//! The bare copy that a CUDA graph can capture.

use super::whole_ends;
use crate::copy::{Destination, Queue, Source};
use crate::{Error, ErrorKind, Result};

impl Queue {
    /// Puts one DMA between pinned and device memory on the stream, and does nothing else: it does
    /// not wait for earlier work on either end, and neither end remembers it. A graph can capture it.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if an end is not a box, a cudarc slice or
    /// memory that stays pinned, and those of [`copy`](Self::copy).
    ///
    /// # Safety
    /// Whenever the copy runs, which for a graph is at every launch, both ends must be alive, and
    /// nothing else may write the source or touch the destination.
    pub unsafe fn enqueue_copy<S, D>(&self, src: &S, dst: &mut D) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let [src, dst] = whole_ends(self.inspector()?, src, dst)?;
        if src.is_unified() || dst.is_unified() {
            let message = "a bare copy needs memory that stays in place, which a `Unified` buffer's \
                           does not; use a `Pinned` or `Device` box";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let _bound = self.home().gpu().bind()?;
        let _ = (src.expose(), dst.expose());
        // SAFETY: the caller keeps both ends alive and free of conflicts whenever the copy runs.
        unsafe { self.enqueue_bare(src, dst) }
    }
}
