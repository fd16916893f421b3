//! Copies that are finished with host memory when they return.

use std::mem::MaybeUninit;

use bytemuck::Pod;
use cudarc::driver::CudaSlice;

use super::{require_same_length, whole_ends};
use crate::buffer::Pinned;
use crate::copy::{Destination, Element, Queue, Source, ask_for_huge_pages, unified_among};
use crate::gpu::{Access, ByteRange, Call, Ending, new_slice};
use crate::{Error, ErrorKind, Path, Result};

impl Queue {
    /// Copies `src` to a new slice on the GPU. It stands in for cudarc's `clone_htod`, and returns
    /// when [`copy`](Self::copy) would.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`] if the GPU has no room.
    #[track_caller]
    pub fn upload<S: ?Sized + Source>(&self, src: &S) -> Result<CudaSlice<S::Elem>> {
        let src = src.byte_range(self.inspector()?);
        self.upload_as(src, src.len)
    }

    /// Copies bytes of any alignment to a new slice of `T` on the GPU.
    ///
    /// # Errors
    /// [`ErrorKind::LengthMismatch`] if they are not whole elements, and those of
    /// [`upload`](Self::upload).
    #[track_caller]
    pub fn upload_bytes<T: Pod>(&self, bytes: &[u8]) -> Result<CudaSlice<T>> {
        self.upload_as(ByteRange::borrowed(bytes), whole_elements::<T>(bytes)?)
    }

    #[track_caller]
    fn upload_as<T>(&self, src: ByteRange, len: usize) -> Result<CudaSlice<T>> {
        let fill = |call: &Call| {
            new_slice(call, self.home(), len, |dst| {
                self.copy_whole(call, src, dst)
            })
        };
        match src.may_be_in_use() {
            true => fill(&self.call()?),
            false => self.call_for_new_slice(fill),
        }
    }

    /// A new slice of `len` zeros on the GPU, for any [`Element`] type. It does not wait.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`] if the GPU has no room.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<CudaSlice<T>> {
        self.call_for_new_slice(|call| {
            new_slice(call, self.home(), len, |new| call.fill_with_zeros(new))
        })
    }

    /// A new slice of `len` elements with whatever values the GPU's memory held. It does not wait.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`] if the GPU has no room.
    pub fn unwritten<T: Pod>(&self, len: usize) -> Result<CudaSlice<T>> {
        self.call_for_new_slice(|call| {
            // The slice exists only from this point of the stream on.
            let note = |new: ByteRange| {
                call.submit(&[new], |_| Ok(Ending::Tracked.into()))
                    .map(drop)
            };
            new_slice(call, self.home(), len, note)
        })
    }

    /// Copies `src` to a new `Vec`. It stands in for cudarc's `clone_dtoh`.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`] if the host has no room, and those of [`copy`](Self::copy).
    #[track_caller]
    pub fn download<S: ?Sized + Source>(&self, src: &S) -> Result<Vec<S::Elem>> {
        // The vector is the program's, so it is made before the call begins.
        let src = src.byte_range(self.inspector()?);
        let (mut elements, len) = (Vec::new(), src.len);
        elements.try_reserve_exact(len).map_err(|error| {
            let message = format!("there is no room for a `Vec` of {len} elements: {error}");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        let room = ByteRange::borrowed(&raw mut elements.spare_capacity_mut()[..len]);
        ask_for_huge_pages(room.address as usize, room.size);
        self.copy_whole(&self.call()?, src, room.with(Access::Write))?;
        // SAFETY: the copy wrote every element, with the bytes of a value of its type.
        unsafe { elements.set_len(len) };
        Ok(elements)
    }

    /// Copies `src` to a new pinned box, which takes no CPU time under any global allocator.
    ///
    /// # Errors
    /// Those of [`download`](Self::download).
    #[track_caller]
    pub fn download_pinned<S: ?Sized + Source>(&self, src: &S) -> Result<Pinned<[S::Elem]>> {
        let (call, src) = (self.call()?, src.byte_range(self.inspector()?));
        let mut elements = Pinned::<[S::Elem]>::uninit_or_plain(src.len)?;
        let room: *mut [MaybeUninit<S::Elem>] = &raw mut *elements;
        self.copy_whole(&call, src, ByteRange::borrowed(room).with(Access::Write))?;
        // SAFETY: the copy wrote every element, with the bytes of a value of its type.
        Ok(unsafe { elements.assume_init() })
    }

    /// Copies any source to any destination of the same length.
    ///
    /// A copy to the host has ended when this returns. A copy to a GPU returns as soon as its source
    /// is free, and the destination's later uses come after it. Only a source of over 2 MiB that is
    /// borrowed host memory makes it wait for the queue's earlier work.
    ///
    /// # Errors
    /// [`ErrorKind::LengthMismatch`], or [`ErrorKind::InvalidArgument`] for a copy between the host
    /// and another GPU than the queue's.
    #[track_caller]
    pub fn copy<S, D>(&self, src: &S, dst: &mut D) -> Result<()>
    where
        S: ?Sized + Source,
        D: ?Sized + Destination<Elem = S::Elem>,
    {
        let [src, dst] = whole_ends(self.inspector()?, src, dst)?;
        self.copy_whole(&self.call()?, src, dst)
    }

    /// Copies bytes of any alignment to a destination of any element type and the same size.
    ///
    /// # Errors
    /// Those of [`copy`](Self::copy).
    #[track_caller]
    pub fn copy_bytes<D: ?Sized + Destination>(&self, bytes: &[u8], dst: &mut D) -> Result<()> {
        let dst = dst.byte_range_mut(self.inspector()?);
        require_same_length(whole_elements::<D::Elem>(bytes)?, dst.len)?;
        self.copy_whole(&self.call()?, ByteRange::borrowed(bytes), dst)
    }

    /// Copies a source of any element type to bytes of any alignment and the same size.
    ///
    /// # Errors
    /// Those of [`copy`](Self::copy).
    #[track_caller]
    pub fn copy_to_bytes<S: ?Sized + Source>(&self, src: &S, bytes: &mut [u8]) -> Result<()> {
        let src = src.byte_range(self.inspector()?);
        require_same_length(src.len, whole_elements::<S::Elem>(bytes)?)?;
        let dst = ByteRange::borrowed(&raw mut *bytes).with(Access::Write);
        self.copy_whole(&self.call()?, src, dst)
    }

    /// The path that [`copy`](Self::copy) would take between these ends on an idle queue, if staging
    /// memory can be had. Nothing is copied.
    ///
    /// # Errors
    /// Those of [`copy`](Self::copy).
    pub fn path<S, D>(&self, src: &S, dst: &D) -> Result<Path>
    where
        S: ?Sized + Source,
        D: ?Sized + Source<Elem = S::Elem>,
    {
        let (_call, inspector) = (self.call()?, self.inspector()?);
        let (src, dst) = (src.byte_range(inspector), dst.byte_range(inspector));
        require_same_length(src.len, dst.len)?;
        match unified_among(&[src, dst]) {
            Some(unified) => unified.path(self, [src, dst]),
            None => self.path_between(src, dst),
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
