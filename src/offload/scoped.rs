//! The asynchronous forms of `enter`, `exit` and the updates.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::clause::Clause;
use super::construct::Construct;
use super::lend::{HostData, Slice};
use super::section::{HostRange, Section};
use super::table::Counter;
use crate::copy::{Direction, Timing};
use crate::gpu::Fence;
use crate::queue::Aliased;
use crate::{Rect, Result, Source, Transfer, TransferScope};

/// A slice `S` that an upload to its mirror may still be reading.
///
/// The host cannot touch the slice, but this value stands for it in launches and in
/// [`TransferScope::update_host`], which all come after the upload.
pub struct InFlight<S> {
    pub(super) host: HostRange,
    upload: Option<Fence>,
    _borrow: PhantomData<S>,
}

impl<S> fmt::Debug for InFlight<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InFlight").field(&self.host).finish()
    }
}

impl<S> InFlight<S> {
    fn new(host: HostRange, upload: Option<Fence>) -> Self {
        Self {
            host,
            upload,
            _borrow: PhantomData,
        }
    }
}

impl<'a, T: Pod> InFlight<&'a mut [T]> {
    /// Waits for the upload, and gives the slice back.
    ///
    /// # Errors
    /// That of the upload.
    pub fn wait(self) -> Result<&'a mut [T]> {
        self.upload.as_ref().map_or(Ok(()), Fence::wait)?;
        // SAFETY: this value held the borrow, and the upload has ended.
        Ok(unsafe { <&mut [T]>::lend(self.host) })
    }
}

impl<'a, D: ?Sized + Source + AsMut<[D::Elem]>> From<&'a mut D> for InFlight<&'a mut [D::Elem]> {
    fn from(data: &'a mut D) -> Self {
        Self::new(data.as_mut().into_range(), None)
    }
}

impl<'scope> TransferScope<'scope, '_> {
    /// As [`Queue::enter`](crate::Queue::enter), without waiting for the upload.
    #[track_caller]
    pub fn enter<S: Slice + 'scope>(&'scope self, clause: Clause<S>) -> Result<InFlight<S>> {
        let mut construct = Construct::new(self.queue, Timing::Queued);
        // SAFETY: the borrow lasts for the scope, which outlasts the copy.
        let entered = unsafe { construct.enter(&[clause.request], Counter::Dynamic) };
        self.outlast(&construct.copy);
        entered?.keep();
        Ok(InFlight::new(clause.request.host, construct.copy))
    }

    /// As [`Queue::exit`](crate::Queue::exit), without waiting for the download. The table changes
    /// at once.
    #[track_caller]
    pub fn exit<S: Slice + 'scope>(&'scope self, clause: Clause<S>) -> Result<()> {
        let mut construct = Construct::new(self.queue, Timing::Queued);
        // SAFETY: the borrow lasts for the scope, which outlasts the copy.
        let left = unsafe { construct.exit(&[clause.request]) };
        self.outlast(&construct.copy);
        left
    }

    /// As [`Queue::update_device`](crate::Queue::update_device), without waiting.
    #[track_caller]
    pub fn update_device<B>(&'scope self, data: B) -> Result<InFlight<B::Slice>>
    where
        B: HostData<Slice: 'scope>,
    {
        let host = data.into_slice().into_range();
        self.upload_section(host, Section::whole(host))
    }

    /// As [`Queue::update_device_2d`](crate::Queue::update_device_2d), without waiting.
    #[track_caller]
    pub fn update_device_2d<B>(&'scope self, matrix: B, block: Rect) -> Result<InFlight<B::Slice>>
    where
        B: HostData<Slice: 'scope>,
    {
        let host = matrix.into_slice().into_range();
        self.upload_section(host, Section::within(host, &block)?)
    }

    /// As [`Queue::update_host`](crate::Queue::update_host), without waiting. `data` is a `&mut`
    /// borrow or an [`InFlight`], and the handle gives it back once it is filled.
    #[track_caller]
    pub fn update_host<'a: 'scope, T: Pod>(
        &'scope self,
        data: impl Into<InFlight<&'a mut [T]>>,
    ) -> Result<Transfer<&'a mut [T]>> {
        let data = data.into();
        self.download_section(Section::whole(data.host), data)
    }

    /// As [`update_host`](Self::update_host), for a strided block of a matrix.
    #[track_caller]
    pub fn update_host_2d<'a: 'scope, T: Pod>(
        &'scope self,
        matrix: impl Into<InFlight<&'a mut [T]>>,
        block: Rect,
    ) -> Result<Transfer<&'a mut [T]>> {
        let matrix = matrix.into();
        self.download_section(Section::within(matrix.host, &block)?, matrix)
    }

    /// `section` lies in `host`, which an `S` has lent.
    #[track_caller]
    fn upload_section<S: 'scope>(
        &'scope self,
        host: HostRange,
        section: Section,
    ) -> Result<InFlight<S>> {
        // SAFETY: the borrow lasts for the scope, which outlasts the copy.
        let fence = unsafe { self.queue.update(section, Direction::Up, Timing::Queued) }?;
        self.outlast(&fence);
        Ok(InFlight::new(host, fence))
    }

    /// `section` lies in `data`.
    #[track_caller]
    fn download_section<'a: 'scope, T: Pod>(
        &'scope self,
        section: Section,
        data: InFlight<&'a mut [T]>,
    ) -> Result<Transfer<&'a mut [T]>> {
        // The handle gives all of `data` back, so it must end after an upload of any other section.
        if let Some(upload) = &data.upload {
            self.queue.call()?.stream().wait_for(upload)?;
        }
        // SAFETY: the borrow lasts for the scope, which outlasts the copy.
        let fence = unsafe { self.queue.update(section, Direction::Down, Timing::Queued) }?;
        self.outlast(&fence);
        let last = fence.or(data.upload);
        let slice = std::ptr::slice_from_raw_parts_mut(data.host.address as *mut T, data.host.len);
        // SAFETY: `data` held the borrow, and the handle keeps it until both copies have ended.
        Ok(Transfer::borrowing(unsafe { Aliased::of_raw(slice) }, last))
    }
}
