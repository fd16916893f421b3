//! Large buffers of random bytes, in each kind of memory.

use std::alloc::System;
use std::ops::{DerefMut, Range};
use std::{fmt, slice};

use anyhow::{Result, ensure};
use cuheap::cudarc::driver::{CudaSlice, CudaStream, CudaViewMut, DevicePtr};
use cuheap::{Destination, Device, Kind, Managed, Pinned, Policy, Queue, Source};

use super::raw::HostAlloc;
use super::{Bytes, Gpu, randomize};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    /// A `Vec` on the worker's global allocator.
    Heap,
    /// A vector on the system allocator, whatever the global one is.
    System,
    Pinned,
    Managed,
    /// `cuMemHostAlloc`.
    HostAlloc,
    /// A cudarc slice.
    Device,
    /// A `Device` box.
    DeviceBox,
}

impl Place {
    pub fn is_on_gpu(self) -> bool {
        matches!(self, Self::Device | Self::DeviceBox)
    }

    pub fn is_pageable(self) -> bool {
        self == Self::System || self == Self::Heap && !heap_is_pinned()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Heap if heap_is_pinned() => "twin",
            Self::Heap | Self::System => "pageable",
            Self::Pinned => "Pinned",
            Self::Managed => "Managed",
            Self::HostAlloc => "cuMemHostAlloc",
            Self::Device => "device",
            Self::DeviceBox => "box",
        })
    }
}

fn heap_is_pinned() -> bool {
    cuheap::settings().policy() == Policy::Pinned
}

/// Zeros from the system allocator, which leaves a large block untouched.
pub fn system_bytes(len: usize) -> allocator_api2::boxed::Box<[u8], System> {
    // SAFETY: zeros are bytes.
    unsafe { allocator_api2::boxed::Box::new_zeroed_slice_in(len, System).assume_init() }
}

/// A host buffer that a peer copies as well as cuheap.
pub trait HostBuffer: DerefMut<Target = [u8]> {
    /// The bytes, at the address from which the driver copies them fastest. If the buffer is
    /// pinned, the peer must wait for its copy before the borrow ends.
    fn for_driver(&self) -> &[u8] {
        self
    }

    fn for_driver_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl HostBuffer for Vec<u8> {}

/// To the driver, a reference into the box is pageable. Only the box's own pointer is pinned.
impl HostBuffer for Pinned<[u8]> {
    fn for_driver(&self) -> &[u8] {
        let settled: &[u8] = self;
        // SAFETY: the box's pointer shows the same bytes as `settled`. Dereferencing waited for
        // queued writes, and the borrow keeps new ones away.
        unsafe { slice::from_raw_parts(self.as_ptr(), settled.len()) }
    }

    fn for_driver_mut(&mut self) -> &mut [u8] {
        let settled: &mut [u8] = self;
        let len = settled.len();
        // SAFETY: the box's pointer shows the same bytes as `settled`. Dereferencing waited for all
        // queued work, and the exclusive borrow keeps every other use of either address away.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr(), len) }
    }
}

pub enum Store {
    Host(Box<dyn DerefMut<Target = [u8]>>),
    Pinned(Pinned<[u8]>),
    Managed(Managed<[u8]>),
    Device(CudaSlice<u8>),
    DeviceBox(Device<[u8]>),
}

/// Memory as cudarc sees it, for writing.
pub enum BytesMut<'a> {
    Host(&'a mut [u8]),
    Device(CudaViewMut<'a, u8>),
}

impl Store {
    /// Device memory belongs to `queue`.
    pub fn new(gpu: &Gpu, queue: &Queue, place: Place, len: usize) -> Result<Self> {
        let mut store = match place {
            Place::Heap => {
                let bytes = vec![0; len];
                let is_pinned = cuheap::kind_of(bytes.as_ptr()) == Kind::Pinned;
                ensure!(
                    is_pinned == heap_is_pinned(),
                    "the heap does not follow its policy"
                );
                Self::Host(Box::new(bytes))
            }
            Place::System => Self::Host(Box::new(system_bytes(len))),
            Place::Pinned => Self::Pinned(gpu.pinned(len)?),
            Place::Managed => {
                ensure!(
                    cuheap_support::managed_allowed(),
                    "managed memory needs --managed"
                );
                // SAFETY: cudarc's copies are given no bare slice of it.
                Self::Managed(unsafe { Managed::try_zeroed(len) }?)
            }
            Place::HostAlloc => Self::Host(Box::new(HostAlloc::new(len)?)),
            Place::Device => Self::Device(queue.zeros(len)?),
            Place::DeviceBox => Self::DeviceBox(Device::unwritten(queue, len)?),
        };
        match &mut store {
            Self::Device(slice) => gpu.randomize(slice)?,
            Self::DeviceBox(boxed) => {
                let mut random = queue.stream().alloc_zeros(len)?;
                gpu.randomize(&mut random)?;
                queue.stream().memcpy_dtod(&random, boxed)?;
                queue.synchronize()?;
            }
            host => randomize(host.host_mut()),
        }
        Ok(store)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Device(slice) => slice.len(),
            Self::DeviceBox(boxed) => boxed.len(),
            host => host.host().len(),
        }
    }

    pub fn host(&self) -> &[u8] {
        match self {
            Self::Host(bytes) => bytes,
            Self::Pinned(bytes) => bytes,
            Self::Managed(bytes) => bytes,
            Self::Device(_) | Self::DeviceBox(_) => panic!("this store is not on the host"),
        }
    }

    pub fn host_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Host(bytes) => bytes,
            Self::Pinned(bytes) => bytes,
            Self::Managed(bytes) => bytes,
            Self::Device(_) | Self::DeviceBox(_) => panic!("this store is not on the host"),
        }
    }

    /// For bare driver calls on `stream`, which may write through it.
    pub fn address(&mut self, stream: &CudaStream) -> u64 {
        match self {
            Self::Device(slice) => slice.device_ptr(stream).0,
            Self::DeviceBox(boxed) => boxed.as_ptr() as u64,
            Self::Pinned(bytes) => bytes.for_driver_mut().as_mut_ptr() as u64,
            host => host.host_mut().as_mut_ptr() as u64,
        }
    }

    pub fn bytes(&self, part: Range<usize>) -> Bytes<'_> {
        match self {
            Self::Device(slice) => Bytes::Device(slice.slice(part)),
            Self::DeviceBox(boxed) => Bytes::DeviceBox(boxed.view(part)),
            Self::Pinned(bytes) => Bytes::Host(&bytes.for_driver()[part]),
            host => Bytes::Host(&host.host()[part]),
        }
    }

    pub fn bytes_mut(&mut self, part: Range<usize>) -> BytesMut<'_> {
        match self {
            Self::Device(slice) => BytesMut::Device(slice.slice_mut(part)),
            Self::Pinned(bytes) => BytesMut::Host(&mut bytes.for_driver_mut()[part]),
            host => BytesMut::Host(&mut host.host_mut()[part]),
        }
    }

    /// A part as a user of cuheap would pass it.
    pub fn source(&self, part: Range<usize>) -> Box<dyn Source<Elem = u8> + '_> {
        match self {
            Self::Host(bytes) => Box::new(&bytes[part]),
            Self::Pinned(bytes) => Box::new(bytes.view(part)),
            Self::Managed(bytes) => Box::new(bytes.view(part)),
            Self::Device(slice) => Box::new(slice.slice(part)),
            Self::DeviceBox(boxed) => Box::new(boxed.view(part)),
        }
    }

    pub fn destination(&mut self, part: Range<usize>) -> Box<dyn Destination<Elem = u8> + '_> {
        match self {
            Self::Host(bytes) => Box::new(&mut bytes[part]),
            Self::Pinned(bytes) => Box::new(bytes.view_mut(part)),
            Self::Managed(bytes) => Box::new(bytes.view_mut(part)),
            Self::Device(slice) => Box::new(slice.slice_mut(part)),
            Self::DeviceBox(boxed) => Box::new(boxed.view_mut(part)),
        }
    }
}
