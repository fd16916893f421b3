//! A range of bytes, and who tracks the queued work on it.

use std::any::Any;
use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use cudarc::driver::{CudaStream, CudaView, SyncOnDrop};

use super::context::Gpu;
pub use super::intervals::Access;
use super::loan::Borrower;
use super::slice::SliceUses;
use super::stream::Stream;
use super::uses::Uses;
use super::watcher;
use crate::{Error, ErrorKind, Result};

/// An end of a copy, an argument of a kernel, or a part of a box, with its type erased. Having one
/// is no licence to touch the bytes.
#[derive(Clone, Copy)]
pub struct ByteRange<'a> {
    /// For host memory, the program's address. For a `Unified` buffer, the offset in it.
    pub(crate) address: u64,
    pub(crate) size: usize,
    /// How many elements the bytes make. Elements of no size still count.
    pub(crate) len: usize,
    pub(crate) access: Access,
    pub(crate) tracker: Tracker<'a>,
}

/// Who knows of the queued work that uses a range.
#[derive(Clone, Copy)]
pub(crate) enum Tracker<'a> {
    /// Nobody: it is borrowed host memory, and work on it must end before the borrow does.
    Borrowed,
    HostBox(&'a Uses),
    /// A box or a mirror, and the stream that allocated it.
    DeviceBox(&'a Uses, &'a Arc<Stream>),
    Cudarc(SliceUses<'a>),
    /// The program: it is device memory of this context, known only by its address.
    Raw(&'static Gpu),
    /// The bytes have no place yet. Their own layer gives them one before any work is submitted.
    Unified(&'a dyn Coherent),
}

/// A `Unified` buffer, as the layers below it see one.
pub(crate) trait Coherent: Any + Sync + RefUnwindSafe {}

impl<'a> ByteRange<'a> {
    /// `len` elements at `address`, for reading.
    #[inline]
    pub(crate) fn new<T>(address: u64, len: usize, tracker: Tracker<'a>) -> Self {
        Self {
            address,
            size: len * size_of::<T>(),
            len,
            access: Access::Read,
            tracker,
        }
    }

    /// Borrowed host memory, for reading.
    #[inline]
    pub(crate) fn borrowed<T>(elements: *const [T]) -> Self {
        Self::new::<T>(
            elements.cast::<T>() as u64,
            elements.len(),
            Tracker::Borrowed,
        )
    }

    /// cudarc's pinned host slice, for reading.
    pub(crate) fn of_pinned_slice<T>(
        elements: *const [T],
        context: &'a Arc<cudarc::driver::CudaContext>,
        event: Option<&'a cudarc::driver::CudaEvent>,
    ) -> Self {
        let tracker = Tracker::Cudarc(SliceUses::of_host(context, event));
        Self {
            tracker,
            ..Self::borrowed(elements)
        }
    }

    #[inline]
    pub(crate) fn with(self, access: Access) -> Self {
        Self { access, ..self }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Range<u64> {
        self.address..self.address + self.size as u64
    }

    #[inline]
    pub(crate) fn contains(&self, other: &ByteRange) -> bool {
        self.address <= other.address && other.bytes().end <= self.bytes().end
    }

    /// 0 if there are no elements.
    pub(crate) fn element_size(&self) -> usize {
        self.size.checked_div(self.len).unwrap_or(0)
    }

    /// Other addresses of the same data.
    pub(crate) fn at(self, bytes: Range<u64>) -> Self {
        let size = (bytes.end - bytes.start) as usize;
        Self {
            address: bytes.start,
            size,
            len: size / self.element_size().max(1),
            ..self
        }
    }

    /// The same bytes as `T`s, if they are whole and aligned ones.
    pub(crate) fn cast<T>(self) -> Result<Self> {
        let (size, align) = (size_of::<T>(), align_of::<T>());
        if !self.size.is_multiple_of(size) {
            let message = format!(
                "{} bytes are not a whole number of {size}-byte elements",
                self.size
            );
            return Err(Error::new(ErrorKind::LengthMismatch, message));
        }
        if !self.address.is_multiple_of(align as u64) {
            let message = format!("{self} is not aligned to {align} bytes");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let len = self.size.checked_div(size).unwrap_or(0);
        Ok(Self { len, ..self })
    }

    /// Some of the elements. It panics as slicing does.
    #[track_caller]
    pub(crate) fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => Self {
                address: self.address + (start * self.element_size()) as u64,
                size: (end - start) * self.element_size(),
                len: end - start,
                ..self
            },
            _ => panic!(
                "the range {}..{} does not lie within {} elements",
                start.unwrap_or(usize::MAX),
                end.unwrap_or(usize::MAX),
                self.len
            ),
        }
    }

    #[inline]
    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.tracker, Tracker::Borrowed)
    }

    #[inline]
    pub(crate) fn is_unified(&self) -> bool {
        matches!(self.tracker, Tracker::Unified(_))
    }

    /// The context that holds it, if it is device memory. That is usually `likely`.
    #[inline]
    pub(crate) fn gpu(&self, likely: &'static Gpu) -> Option<&'static Gpu> {
        match &self.tracker {
            Tracker::Borrowed | Tracker::HostBox(_) | Tracker::Unified(_) => None,
            Tracker::DeviceBox(_, home) => Some(home.gpu()),
            Tracker::Raw(gpu) => Some(gpu),
            Tracker::Cudarc(slice) => slice.owner.map(|_| slice.gpu(likely)),
        }
    }

    /// The uses of the box that it lies in, if it does.
    #[inline]
    pub(crate) fn uses(&self) -> Option<&'a Uses> {
        match self.tracker {
            Tracker::HostBox(uses) | Tracker::DeviceBox(uses, _) => Some(uses),
            Tracker::Borrowed | Tracker::Cudarc(_) | Tracker::Raw(_) | Tracker::Unified(_) => None,
        }
    }

    /// Whether work on it by `stream` makes all the later work of another stream wait.
    pub(crate) fn holds_up_others_than(&self, stream: &Stream) -> bool {
        matches!(&self.tracker, Tracker::Cudarc(slice)
            if slice.eventless_stream(slice.gpu(stream.gpu()), stream).is_some())
    }

    /// Whether a wait for its conflicting work might take any time.
    #[inline]
    pub(crate) fn may_be_in_use(&self) -> bool {
        (self.uses()).map_or(!self.is_borrowed(), |uses| uses.may_conflict(self.access))
    }

    /// Waits for the conflicting work on host memory or a box.
    #[inline]
    pub(crate) fn wait(&self) -> Result<()> {
        match (self.uses(), &self.tracker) {
            (Some(uses), _) => uses.wait(self.bytes(), self.access),
            (None, Tracker::Cudarc(slice)) => slice.wait(),
            (None, _) => Ok(()),
        }
    }

    /// Lends a box's bytes to code that queues work on `stream`, and then drops the guard.
    pub(crate) fn lend_with_guard(&self, stream: &'a CudaStream) -> Result<SyncOnDrop<'a>> {
        let Some(uses) = self.uses() else {
            return Ok(SyncOnDrop::Sync(None));
        };
        let props = uses.lend(self.bytes(), self.access, Borrower::with_guard(stream))?;
        Ok(props.map_or(SyncOnDrop::Sync(None), |props| props.guard()))
    }

    /// Lends a box's bytes to cudarc's launch builder, as an argument of value `address`. None if the
    /// builder's stream was capturing a graph.
    pub(crate) fn lend_as_argument(
        &self,
        builder: Borrower,
        address: u64,
    ) -> Result<Option<&'a CudaView<'static, u8>>> {
        watcher::fence_dropped_memory();
        let uses = self.uses().expect("only boxes are lent");
        let props = uses.lend(self.bytes(), self.access, builder)?;
        Ok(props.map(|props| props.argument(address)))
    }
}

impl fmt::Display for ByteRange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Range { start, end }, len) = (self.bytes(), self.len);
        let plural = if len == 1 { "" } else { "s" };
        write!(f, "{start:#x}..{end:#x} ({len} element{plural})")
    }
}

impl fmt::Debug for ByteRange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
