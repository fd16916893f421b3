//! Copies that have ended when they return.

use std::mem::MaybeUninit;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, result};

use super::{require_same_length, whole};
use crate::buffer::{Pinned, allocate_slice};
use crate::order::Access;
use crate::transfer::call::Call;
use crate::transfer::end::{Destination, End, Source};
use crate::transfer::path::{Path, Timing};
use crate::transfer::plan::Plan;
use crate::transfer::queue::Queue;
use crate::transfer::staging;
use crate::{Error, ErrorKind, Result};

impl Queue {
    /// Copies `src` to a new slice on the GPU. It stands in for cudarc's `clone_htod`.
    #[track_caller]
    pub fn upload<S: ?Sized + Source>(&self, src: &S) -> Result<CudaSlice<S::Elem>> {
        self.upload_as(src, src.element_count())
    }

    /// Copies bytes of any alignment to a new slice of `T` on the GPU.
    #[track_caller]
    pub fn upload_bytes<T: Pod>(&self, bytes: &[u8]) -> Result<CudaSlice<T>> {
        self.upload_as(bytes, whole_elements::<T>(bytes)?)
    }

    #[track_caller]
    fn upload_as<T: Pod, S: ?Sized + Source>(&self, src: &S, len: usize) -> Result<CudaSlice<T>> {
        let call = Call::begin(self)?;
        let mut slice = allocate_slice(call.stream(), len)?;
        call.copy_whole(&src.as_end(self.stream()), &slice.as_end_mut(self.stream()))?;
        Ok(slice)
    }

    /// A new slice of `len` zeros on the GPU, for any [`Pod`] type.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<CudaSlice<T>> {
        let call = Call::begin(self)?;
        let mut slice = allocate_slice(call.stream(), len)?;
        call.fill_with_zeros(&slice.as_end_mut(self.stream()), Timing::Blocking)?;
        Ok(slice)
    }

    /// A new slice of `len` elements with whatever values the GPU's memory held. It does not wait.
    pub fn unwritten<T: Pod>(&self, len: usize) -> Result<CudaSlice<T>> {
        let call = Call::begin(self)?;
        let mut slice = allocate_slice(call.stream(), len)?;
        // The slice exists only from this point of the stream on.
        call.record(&slice.as_end_mut(self.stream()), &call.stream().fence()?)?;
        Ok(slice)
    }

    /// Copies `src` to a new `Vec`. It stands in for cudarc's `clone_dtoh`.
    #[track_caller]
    pub fn download<S: ?Sized + Source>(&self, src: &S) -> Result<Vec<S::Elem>> {
        let (call, len) = (Call::begin(self)?, src.element_count());
        let mut elements = Vec::new();
        elements.try_reserve_exact(len).map_err(|error| {
            let message = format_args!("there is no room for a `Vec` of {len} elements: {error}");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        let room = End::host(&raw mut elements.spare_capacity_mut()[..len], Access::Write);
        staging::ask_for_huge_pages(room.address as usize, room.size);
        call.copy_whole(&src.as_end(self.stream()), &room)?;
        // SAFETY: the copy wrote every element, and any bytes are a `Pod` value.
        unsafe { elements.set_len(len) };
        Ok(elements)
    }

    /// Copies `src` to a new pinned box, which takes no CPU time under any global allocator.
    #[track_caller]
    pub fn download_pinned<S: ?Sized + Source>(&self, src: &S) -> Result<Pinned<[S::Elem]>> {
        let call = Call::begin(self)?;
        let mut elements = Pinned::<[S::Elem]>::uninit_or_plain(src.element_count())?;
        let room: *mut [MaybeUninit<S::Elem>] = &raw mut *elements;
        call.copy_whole(&src.as_end(self.stream()), &End::host(room, Access::Write))?;
        // SAFETY: the copy wrote every element, and any bytes are a `Pod` value.
        Ok(unsafe { elements.assume_init() })
    }

    /// Copies any source to any destination of the same length.
    #[track_caller]
    pub fn copy<S, D>(&self, src: &S, dst: &mut D) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        require_same_length(src.element_count(), dst.element_count())?;
        let call = Call::begin(self)?;
        call.copy_whole(&src.as_end(self.stream()), &dst.as_end_mut(self.stream()))
    }

    /// Copies bytes of any alignment to a destination of any element type and the same size.
    #[track_caller]
    pub fn copy_bytes<D: ?Sized + Destination>(&self, bytes: &[u8], dst: &mut D) -> Result<()> {
        require_same_length(whole_elements::<D::Elem>(bytes)?, dst.element_count())?;
        let call = Call::begin(self)?;
        call.copy_whole(&bytes.as_end(self.stream()), &dst.as_end_mut(self.stream()))
    }

    /// The path that [`copy`](Self::copy) would take between these ends, if staging memory can be
    /// had. Nothing is copied.
    pub fn path<S, D>(&self, src: &S, dst: &D) -> Result<Path>
    where
        S: ?Sized + Source,
        D: ?Sized + Source<Elem = S::Elem>,
    {
        require_same_length(src.element_count(), dst.element_count())?;
        let call = Call::begin(self)?;
        let gpu = call.stream().gpu();
        let (src, dst) = (src.as_end(self.stream()), dst.as_end(self.stream()));
        Ok(Plan::new(gpu, (&src, &dst), whole(&src, &dst), Timing::Blocking)?.path())
    }
}

impl Call<'_> {
    /// Copies all of `src` to `dst`, which must be as long, and waits.
    pub(crate) fn copy_whole(&self, src: &End, dst: &End) -> Result<()> {
        // SAFETY: the shape is the two ends themselves.
        unsafe { self.copy(src, dst, whole(src, dst)) }
    }

    /// Zeroes `end`, which is device memory that tracks its work.
    pub(crate) fn fill_with_zeros(&self, end: &End, timing: Timing) -> Result<()> {
        let stream = self.stream();
        if end.size == 0 {
            return Ok(());
        }
        self.order([end], timing)?;
        // SAFETY: the work is recorded in `end` or waited for.
        unsafe { result::memset_d8_async(end.address, 0, end.size, stream.raw()) }?;
        match timing {
            Timing::Blocking => stream.synchronize(),
            Timing::Queued => (stream.fence().and_then(|fence| self.record(end, &fence)))
                .inspect_err(|_| drop(stream.synchronize())),
        }
    }
}

fn whole_elements<T>(bytes: &[u8]) -> Result<usize> {
    let (len, size) = (bytes.len(), size_of::<T>());
    if len.is_multiple_of(size) {
        return Ok(len.checked_div(size).unwrap_or(0));
    }
    Err(Error::new(
        ErrorKind::LengthMismatch,
        format_args!("{len} bytes are not a whole number of {size}-byte elements"),
    ))
}
