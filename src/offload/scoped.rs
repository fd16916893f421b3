//! The asynchronous forms of `enter`, `exit` and the updates.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::clause::Clause;
use super::construct::Construct;
use super::host_range::{Face, HostRange};
use super::lend::{HostData, Slice};
use super::table::Counter;
use crate::order::Fence;
use crate::transfer::{Call, Direction, Timing};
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
        self.outlast(construct.copy.clone());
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
        self.outlast(construct.copy);
        left
    }

    /// As [`Queue::update_device`](crate::Queue::update_device), without waiting.
    #[track_caller]
    pub fn update_device<B>(&'scope self, data: B) -> Result<InFlight<B::Slice>>
    where
        B: HostData<Slice: 'scope>,
    {
        let host = data.into_slice().into_range();
        self.upload_face(host, Face::whole(host))
    }

    /// As [`Queue::update_device_2d`](crate::Queue::update_device_2d), without waiting.
    #[track_caller]
    pub fn update_device_2d<B>(&'scope self, matrix: B, block: Rect) -> Result<InFlight<B::Slice>>
    where
        B: HostData<Slice: 'scope>,
    {
        let host = matrix.into_slice().into_range();
        self.upload_face(host, Face::within(host, &block)?)
    }

    /// As [`Queue::update_host`](crate::Queue::update_host), without waiting. `data` is a `&mut`
    /// borrow or an [`InFlight`], and the handle gives it back once it is filled.
    #[track_caller]
    pub fn update_host<'a: 'scope, T: Pod>(
        &'scope self,
        data: impl Into<InFlight<&'a mut [T]>>,
    ) -> Result<Transfer<&'a mut [T]>> {
        let data = data.into();
        self.download_face(Face::whole(data.host), data)
    }

    /// As [`update_host`](Self::update_host), for a strided block of a matrix.
    #[track_caller]
    pub fn update_host_2d<'a: 'scope, T: Pod>(
        &'scope self,
        matrix: impl Into<InFlight<&'a mut [T]>>,
        block: Rect,
    ) -> Result<Transfer<&'a mut [T]>> {
        let matrix = matrix.into();
        self.download_face(Face::within(matrix.host, &block)?, matrix)
    }

    /// `face` lies in `host`, which an `S` has lent.
    #[track_caller]
    fn upload_face<S: 'scope>(&'scope self, host: HostRange, face: Face) -> Result<InFlight<S>> {
        // SAFETY: the borrow lasts for the scope, which outlasts the copy.
        let fence = unsafe { self.queue.update(face, Direction::Up, Timing::Queued) }?;
        self.started.add(fence.clone());
        Ok(InFlight::new(host, Some(fence)))
    }

    /// `face` lies in `data`.
    #[track_caller]
    fn download_face<'a: 'scope, T: Pod>(
        &'scope self,
        face: Face,
        data: InFlight<&'a mut [T]>,
    ) -> Result<Transfer<&'a mut [T]>> {
        // The handle gives all of `data` back, so it must end after an upload of any other face.
        if let Some(upload) = &data.upload {
            Call::begin(self.queue)?.stream().wait_for(upload)?;
        }
        // SAFETY: the borrow lasts for the scope, which outlasts the copy.
        let fence = unsafe { self.queue.update(face, Direction::Down, Timing::Queued) }?;
        self.started.add(fence.clone());
        let last = data.upload.filter(|_| fence.has_passed()).unwrap_or(fence);
        // SAFETY: `data` held the borrow, and the handle keeps it until both copies have ended.
        Ok(Transfer::borrowing(
            unsafe { <&mut [T]>::lend(data.host) },
            last,
        ))
    }

    fn outlast(&self, copy: Option<Fence>) {
        copy.into_iter().for_each(|fence| self.started.add(fence));
    }
}
