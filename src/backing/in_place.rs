//! Pinning bytes that the program already has.

use std::ops::Range;
use std::sync::Arc;

use super::registration::Registration;
use super::segment::KeptShared;
use super::{classify, janitor};
use crate::driver::{self, Refusal};

/// Keeps a range of bytes within reach of kernels. It must end by [`unpin`](Self::unpin) or
/// [`leave_with`](Self::leave_with).
pub(crate) struct InPlace {
    start: usize,
    on_device: u64,
    /// `None` if the bytes needed none.
    registration: Option<Arc<Registration>>,
    /// A fork would make a twin plain, and so end the address that kernels were given.
    _pages: Option<KeptShared>,
}

impl InPlace {
    /// # Safety
    /// `range` stays mapped to the same pages until it is unpinned, or its owner is left here.
    pub unsafe fn pin(range: Range<usize>, writable: bool) -> Result<Self, Refusal> {
        let (start, is_empty) = (range.start, range.is_empty());
        let _pages = KeptShared::at(start).filter(|_| !is_empty);
        let (on_device, registration) = if is_empty {
            (start as u64, None)
        } else if let Some(stretch) = classify::in_segment(start) {
            (stretch.driver_address(start as u64), None)
        } else {
            // SAFETY: the caller keeps the pages until `unpin`, or hands over their owner.
            let registration = unsafe { Registration::new(range, writable) }?;
            (registration.on_device, Some(registration))
        };
        Ok(Self {
            start,
            on_device,
            registration,
            _pages,
        })
    }

    /// The address that kernels use for the first byte. In a forked child it is the program's.
    pub fn driver_address(&self) -> usize {
        match driver::usable() {
            true => self.on_device as usize,
            false => self.start,
        }
    }

    /// Waits for copies that use the bytes, and for running kernels. After an error nothing has changed.
    pub fn unpin(&mut self) -> Result<(), Refusal> {
        self.registration.as_ref().map_or(Ok(()), |it| it.unpin())?;
        (self.registration, self._pages) = (None, None);
        Ok(())
    }

    /// Drops `owner`, which holds the bytes, once they have been unpinned. This does not wait for that.
    pub fn leave_with(&mut self, owner: Box<dyn Send>) {
        // Where the driver is out of reach, unpinning calls nothing.
        if !driver::usable() {
            let _ = self.unpin();
        }
        if let Some(registration) = self.registration.take() {
            registration.leave_with(owner);
            janitor::start();
        }
    }
}
