//! The GPU as each side sees it, test data, and the checking of results.

pub mod raw;
mod rig;
mod store;

use std::alloc::System;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cuheap::cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaView, DevicePtr};
use cuheap::{DeviceView, Pinned, Queue};
use cuheap_support::random;
use rayon::prelude::*;

use crate::harness::{MIB, scaled};
use raw::HostAlloc;
pub use rig::{By, Form, Rig, Trip};
pub use store::{HostBuffer, Place, Store, system_bytes};

pub struct Gpu {
    /// The peer's stream. It is the default one, on which cudarc records no events and is quickest.
    pub stream: Arc<CudaStream>,
    /// `Queue::open`.
    pub queue: Queue,
    scratch: RefCell<HostAlloc>,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        // First, because cudarc panics where there is no driver.
        let queue = Queue::open(0)?;
        let stream = CudaContext::new(0)?.default_stream();
        let scratch = RefCell::new(HostAlloc::new(scaled(64 * MIB))?);
        Ok(Self {
            stream,
            queue,
            scratch,
        })
    }

    /// A box of zeros. It fails if a peer's copies of it would not be pinned ones.
    pub fn pinned(&self, len: usize) -> Result<Pinned<[u8]>> {
        let pinned = Pinned::<[u8]>::try_zeroed(len)?;
        self.stream.context().bind_to_thread()?;
        let address = pinned.for_driver().as_ptr().addr();
        let (start, size) = raw::pointer_attributes(address)?;
        ensure!(
            address + len <= start + size,
            "the driver does not know the box as pinned"
        );
        Ok(pinned)
    }

    /// What cudarc's `clone_dtoh` does in a program on the system allocator.
    pub fn clone_dtoh(
        &self,
        src: &impl DevicePtr<u8>,
    ) -> Result<allocator_api2::vec::Vec<u8, System>> {
        let mut new = allocator_api2::vec::Vec::with_capacity_in(src.len(), System);
        // SAFETY: the copy fills it before anything reads it.
        unsafe { new.set_len(src.len()) };
        self.stream.memcpy_dtoh(src, &mut new[..])?;
        self.stream.synchronize()?;
        Ok(new)
    }

    /// Fills `slice` with random bytes, without cuheap.
    pub fn randomize(&self, slice: &mut CudaSlice<u8>) -> Result<()> {
        let (scratch, stream) = (&mut self.scratch.borrow_mut()[..], slice.stream().clone());
        randomize(scratch);
        for part in chunks(slice.len(), scratch.len()) {
            stream.memcpy_htod(&scratch[..part.len()], &mut slice.slice_mut(part))?;
        }
        Ok(stream.synchronize()?)
    }

    /// Fails unless both hold the same bytes. It reads device memory with cudarc.
    pub fn check<'a, 'b>(
        &self,
        got: impl Into<Bytes<'a>>,
        expected: impl Into<Bytes<'b>>,
    ) -> Result<()> {
        let (got, expected) = (got.into(), expected.into());
        ensure!(
            got.len() == expected.len(),
            "the result has the wrong length"
        );
        let mut scratch = self.scratch.borrow_mut();
        let half = scratch.len() / 2;
        let (left, right) = scratch.split_at_mut(half);
        for part in chunks(got.len(), half) {
            let (got, expected) = (got.read(&part, left)?, expected.read(&part, right)?);
            let same = got
                .par_chunks(MIB)
                .zip(expected.par_chunks(MIB))
                .all(|(a, b)| a == b);
            ensure!(same, "WRONG RESULT within bytes {part:?}");
        }
        Ok(())
    }
}

/// Waits for a copy into device memory, whose call returns as soon as its source is free.
pub fn arrived<T>(queue: &Queue, started: cuheap::Result<T>) -> cuheap::Result<T> {
    let value = started?;
    queue.synchronize()?;
    Ok(value)
}

/// Memory as cudarc sees it.
pub enum Bytes<'a> {
    Host(&'a [u8]),
    Device(CudaView<'a, u8>),
    DeviceBox(DeviceView<'a, u8>),
}

impl Bytes<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(view) => view.len(),
            Self::DeviceBox(view) => view.len(),
        }
    }

    fn read<'a>(&'a self, part: &Range<usize>, scratch: &'a mut [u8]) -> Result<&'a [u8]> {
        match self {
            Self::Host(bytes) => Ok(&bytes[part.clone()]),
            Self::Device(view) => read_device(&view.slice(part.clone()), scratch),
            Self::DeviceBox(view) => read_device(&view.view(part.clone()), scratch),
        }
    }
}

fn read_device<'a>(src: &impl DevicePtr<u8>, scratch: &'a mut [u8]) -> Result<&'a [u8]> {
    let scratch = &mut scratch[..src.len()];
    src.stream().memcpy_dtoh(src, scratch)?;
    src.stream().synchronize()?;
    Ok(scratch)
}

impl<'a> From<&'a [u8]> for Bytes<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Host(bytes)
    }
}

impl<'a> From<&'a CudaSlice<u8>> for Bytes<'a> {
    fn from(slice: &'a CudaSlice<u8>) -> Self {
        Self::Device(slice.as_view())
    }
}

/// Fills `bytes` at random, differently on each call.
pub fn randomize(bytes: &mut [u8]) {
    let chunks = bytes.par_chunks_mut(4 * MIB);
    chunks.for_each(|chunk| random::fill(fastrand::u64(..), chunk));
}

/// `0..len` in steps of `step`.
pub fn chunks(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}
