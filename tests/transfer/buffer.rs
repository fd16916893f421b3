//! Bytes in every sort of memory, behind one type.

use std::ops::Range;

use cudarc::driver::{CudaSlice, sys};
use cuheap::{Destination, Device, Managed, Pinned, Queue, Source, Tracked};
use cuheap_support::managed_allowed;

/// A range that the program has registered itself. Drop it before the memory.
pub struct Registration(usize);

impl Registration {
    pub fn new<T>(queue: &Queue, elements: &[T]) -> Self {
        queue.context().bind_to_thread().unwrap();
        let start = elements.as_ptr() as usize;
        // SAFETY: the range is mapped, and stays so until it is unregistered.
        let code = unsafe { sys::cuMemHostRegister_v2(start as _, size_of_val(elements), 0) };
        code.result().unwrap();
        Self(start)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `new` registered this address.
        let code = unsafe { sys::cuMemHostUnregister(self.0 as _) };
        assert!(
            code.result().is_ok() || std::thread::panicking(),
            "{code:?}"
        );
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sort {
    Vec,
    /// A `Vec` that the program registered.
    Registered,
    /// A `Vec` whose second and third quarters are two registrations.
    PartlyRegistered,
    Pinned,
    Managed,
    Device,
    Slice,
}

impl Sort {
    /// Those that may be used on this machine.
    pub fn all() -> Vec<Self> {
        let mut all = vec![Self::Vec, Self::Pinned, Self::Device, Self::Slice];
        all.extend(managed_allowed().then_some(Self::Managed));
        // A twin-mapped heap is for programs that leave pinning to it.
        if std::env::var_os("CUHEAP_POLICY").is_none() {
            all.extend([Self::Registered, Self::PartlyRegistered]);
        }
        all
    }

    pub fn holding(self, queue: &Queue, bytes: &[u8]) -> Buffer {
        let host = |ranges: &[Range<usize>]| {
            let bytes = bytes.to_vec();
            let register = |range: &Range<usize>| Registration::new(queue, &bytes[range.clone()]);
            let _registered = ranges.iter().map(register).collect();
            Buffer::Host { _registered, bytes }
        };
        let quarter = bytes.len() / 4;
        match self {
            Self::Vec => host(&[]),
            Self::Registered => host(std::slice::from_ref(&(0..bytes.len()))),
            Self::PartlyRegistered => host(&[quarter..2 * quarter, 2 * quarter..3 * quarter]),
            Self::Pinned => Buffer::Pinned(bytes.into()),
            // SAFETY: only queues copy it.
            Self::Managed => Buffer::Managed(unsafe { Managed::from_slice(bytes) }),
            Self::Device => Buffer::Device(Device::from_slice(queue, bytes).unwrap()),
            Self::Slice => Buffer::Slice(queue.upload(bytes).unwrap()),
        }
    }
}

pub enum Buffer {
    Host {
        _registered: Vec<Registration>,
        bytes: Vec<u8>,
    },
    Pinned(Pinned<[u8]>),
    Managed(Managed<[u8]>),
    Device(Device<[u8]>),
    Slice(CudaSlice<u8>),
}

pub trait TrackedMut: Tracked + Destination {}
impl<T: Tracked + Destination> TrackedMut for T {}

impl Buffer {
    /// None for memory that does not remember its work.
    pub fn tracked(&self, range: Range<usize>) -> Option<Box<dyn Tracked<Elem = u8> + '_>> {
        Some(match self {
            Self::Host { .. } => return None,
            Self::Pinned(it) => Box::new(it.view(range)),
            Self::Managed(it) => Box::new(it.view(range)),
            Self::Device(it) => Box::new(it.view(range)),
            Self::Slice(it) => Box::new(it.slice(range)),
        })
    }

    pub fn tracked_mut(
        &mut self,
        range: Range<usize>,
    ) -> Option<Box<dyn TrackedMut<Elem = u8> + '_>> {
        Some(match self {
            Self::Host { .. } => return None,
            Self::Pinned(it) => Box::new(it.view_mut(range)),
            Self::Managed(it) => Box::new(it.view_mut(range)),
            Self::Device(it) => Box::new(it.view_mut(range)),
            Self::Slice(it) => Box::new(it.slice_mut(range)),
        })
    }

    pub fn part(&self, range: Range<usize>) -> Box<dyn Source<Elem = u8> + '_> {
        match self {
            Self::Host { bytes, .. } => Box::new(&bytes[range]),
            _ => self.tracked(range).unwrap(),
        }
    }

    pub fn part_mut(&mut self, range: Range<usize>) -> Box<dyn Destination<Elem = u8> + '_> {
        match self {
            Self::Host { bytes, .. } => Box::new(&mut bytes[range]),
            _ => self.tracked_mut(range).unwrap(),
        }
    }

    /// Reads host memory with the CPU, and device memory through `queue`.
    pub fn read(&self, queue: &Queue, range: Range<usize>) -> Vec<u8> {
        match self {
            Self::Host { bytes, .. } => bytes[range].to_vec(),
            Self::Pinned(it) => it.view(range).to_vec(),
            Self::Managed(it) => it.view(range).to_vec(),
            _ => queue.download(&*self.part(range)).unwrap(),
        }
    }

    /// Writes host memory with the CPU, and device memory through `queue`.
    pub fn write(&mut self, queue: &Queue, start: usize, new: &[u8]) {
        let range = start..start + new.len();
        match self {
            Self::Host { bytes, .. } => bytes[range].copy_from_slice(new),
            Self::Pinned(it) => it.view_mut(range).copy_from_slice(new),
            Self::Managed(it) => it.view_mut(range).copy_from_slice(new),
            _ => queue.copy(new, &mut *self.part_mut(range)).unwrap(),
        }
    }
}
