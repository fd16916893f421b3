//! The asynchronous forms of `enter`, `exit` and the updates.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;

use bytemuck::Pod;

use super::clause::Clause;
use super::construct::Construct;
use super::fault;
use super::lend::{HostData, Slice};
use super::section::{HostRange, Section};
use super::table::Counter;
use crate::copy::{Direction, Timing};
use crate::gpu::Fence;
use crate::queue::Aliased;
use crate::{Rect, Result, Source, Transfer, TransferScope};

/// A slice `S` that a copy to or from its mirror may still be using.
///
/// The host cannot touch the slice, but this value stands for it in launches, in
/// [`TransferScope::update_host`] and in [`TransferScope::exit`], which all come after an upload.
pub struct InFlight<S> {
    pub(super) host: HostRange,
    copy: Option<Fence>,
    is_unified: bool,
    _borrow: PhantomData<S>,
}

impl<S> fmt::Debug for InFlight<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InFlight").field(&self.host).finish()
    }
}

impl<S> InFlight<S> {
    fn new(host: HostRange, copy: Option<Fence>) -> Self {
        Self {
            host,
            copy,
            is_unified: false,
            _borrow: PhantomData,
        }
    }
}

impl<S: Slice> InFlight<S> {
    fn into_clause(self) -> Clause<Self> {
        let mut clause = Clause::on::<S>(self.host);
        (clause.erased.is_unified, clause.copy) = (self.is_unified, self.copy);
        clause
    }

    /// The clause [`delete`](super::clause::delete), for [`TransferScope::exit`].
    pub fn delete(self) -> Clause<Self> {
        self.into_clause().discard()
    }
}

impl<'a, T: Pod> InFlight<&'a [T]> {
    /// Waits for the copy, and gives the slice back.
    ///
    /// # Errors
    /// That of the copy.
    pub fn wait(self) -> Result<&'a [T]> {
        self.copy.as_ref().map_or(Ok(()), Fence::wait)?;
        // SAFETY: this value held the borrow, and the copy has ended.
        Ok(unsafe { <&[T]>::lend(self.host) })
    }
}

impl<'a, T: Pod> InFlight<&'a mut [T]> {
    /// The clause [`copy_out`](super::clause::copy_out), for [`TransferScope::exit`].
    pub fn copy_out(self) -> Clause<Self> {
        let mut clause = self.into_clause();
        clause.erased.downloads = true;
        clause
    }

    /// Waits for the upload, and gives the slice back.
    ///
    /// # Errors
    /// That of the upload.
    pub fn wait(self) -> Result<&'a mut [T]> {
        self.copy.as_ref().map_or(Ok(()), Fence::wait)?;
        // SAFETY: this value held the borrow, and the upload has ended.
        Ok(unsafe { <&mut [T]>::lend(self.host) })
    }
}

impl<'a, D: ?Sized + Source<Elem: Pod> + AsMut<[D::Elem]>> From<&'a mut D>
    for InFlight<&'a mut [D::Elem]>
{
    fn from(data: &'a mut D) -> Self {
        Self {
            is_unified: data.unified_range().is_some(),
            ..Self::new(data.as_mut().into_range(), None)
        }
    }
}

impl<'scope> TransferScope<'scope, '_> {
    /// As [`Queue::enter`](crate::Queue::enter), without waiting for the upload.
    #[track_caller]
    pub fn enter<S: Slice + 'scope>(&'scope self, clause: Clause<S>) -> Result<InFlight<S>> {
        refuse_unified(clause.erased.is_unified)?;
        let mut construct = Construct::new(self.queue, Timing::Queued);
        // SAFETY: the borrow lasts for the scope, which outlasts the copy.
        let entered = unsafe { construct.enter(&[clause.erased], Counter::Dynamic) };
        self.outlast(&construct.copy);
        entered?.keep();
        Ok(InFlight::new(clause.erased.host, construct.copy))
    }

    /// As [`Queue::exit`](crate::Queue::exit), without waiting for the download. The table changes
    /// at once. For data in flight, [`InFlight::copy_out`] and [`InFlight::delete`] make the clause.
    #[track_caller]
    pub fn exit<S: 'scope>(&'scope self, clause: Clause<S>) -> Result<()> {
        // The upload may have gone to another GPU's mirror, which would not order the download.
        if let Some(upload) = clause.copy.as_ref().filter(|_| clause.erased.downloads) {
            self.queue.call()?.stream().wait_for(upload)?;
        }
        let mut construct = Construct::new(self.queue, Timing::Queued);
        // SAFETY: the borrow lasts for the scope, which outlasts the copy. A clause on data that
        // a download is writing can only discard.
        let left = unsafe { construct.exit(&[clause.erased]) };
        self.outlast(&construct.copy);
        left
    }

    /// As [`Queue::update_device`](crate::Queue::update_device), without waiting.
    #[track_caller]
    pub fn update_device<B>(&'scope self, data: B) -> Result<InFlight<B::Slice>>
    where
        B: HostData<Slice: 'scope>,
    {
        refuse_unified(data.is_unified())?;
        let host = data.into_slice().into_range();
        self.upload_section(host, Section::whole(host))
    }

    /// As [`Queue::update_device_2d`](crate::Queue::update_device_2d), without waiting.
    #[track_caller]
    pub fn update_device_2d<B>(&'scope self, matrix: B, block: Rect) -> Result<InFlight<B::Slice>>
    where
        B: HostData<Slice: 'scope>,
    {
        refuse_unified(matrix.is_unified())?;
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

    /// As [`update_host`](Self::update_host), but the handle stands for the data in launches that
    /// read it, which need not wait for the download.
    #[track_caller]
    pub fn update_host_shared<'a: 'scope, T: Pod>(
        &'scope self,
        data: impl Into<InFlight<&'a mut [T]>>,
    ) -> Result<InFlight<&'a [T]>> {
        let data = data.into();
        let host = data.host;
        Ok(InFlight::new(
            host,
            self.start_download(Section::whole(host), data)?,
        ))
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
        let slice = std::ptr::slice_from_raw_parts_mut(data.host.address as *mut T, data.host.len);
        let last = self.start_download(section, data)?;
        // SAFETY: `data` held the borrow, and the handle keeps it until both copies have ended.
        Ok(Transfer::borrowing(unsafe { Aliased::of_raw(slice) }, last))
    }

    /// Gives the fence after which no copy uses `data`, in which `section` lies.
    #[track_caller]
    fn start_download<'a: 'scope, T: Pod>(
        &'scope self,
        section: Section,
        data: InFlight<&'a mut [T]>,
    ) -> Result<Option<Fence>> {
        refuse_unified(data.is_unified)?;
        // The handle gives all of `data` back, so it must end after an upload of any other section.
        if let Some(upload) = &data.copy {
            self.queue.call()?.stream().wait_for(upload)?;
        }
        // SAFETY: the borrow lasts for the scope, which outlasts the copy.
        let fence = unsafe { self.queue.update(section, Direction::Down, Timing::Queued) }?;
        self.outlast(&fence);
        Ok(fence.or(data.copy))
    }
}

/// A handle stands for a mirror, and a `Unified` buffer has none.
#[track_caller]
fn refuse_unified(is_unified: bool) -> Result<()> {
    match is_unified {
        true => Err(fault::unified_in_scope(Location::caller())),
        false => Ok(()),
    }
}
