//! Races between ways of copying one contiguous buffer.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use cuheap::cudarc::driver::{CudaSlice, CudaStream};
use cuheap::{Device, Queue};

use super::store::BytesMut;
use super::{Bytes, Gpu, Place, Store, arrived};
use crate::harness::timing::{Effort, Timing, race, timed, timed_with_drop};
use crate::harness::{Allocator, GIB, KIB, MIB, scaled};

/// Who copies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum By {
    Cudarc,
    /// cuheap, on `Queue::open`.
    Opened,
    /// cuheap, on `Queue::from` cudarc's stream.
    Adopted,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// To memory that exists: `copy`, or cudarc's `memcpy_*`.
    Existing,
    /// To new memory, which is then dropped: `upload`, `Device::from_slice` and `download`, or
    /// cudarc's `clone_*`.
    New,
    /// As `Existing`, started in a `Queue::scope` that then waits.
    Scoped,
}

/// One way of copying. The time is always that until the bytes have arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Trip {
    pub by: By,
    pub form: Form,
    pub from: Place,
    pub to: Place,
}

impl Trip {
    pub const fn new(form: Form, from: Place, to: Place) -> Self {
        Self {
            by: By::Opened,
            form,
            from,
            to,
        }
    }

    /// The same in a program that has only cudarc and the system allocator.
    pub fn peer(self) -> Self {
        let place = |place| match place {
            Place::Heap => Place::System,
            Place::DeviceBox => Place::Device,
            other => other,
        };
        let form = if self.form == Form::New {
            Form::New
        } else {
            Form::Existing
        };
        Self {
            by: By::Cudarc,
            form,
            from: place(self.from),
            to: place(self.to),
        }
    }

    /// The link's own speed in this direction.
    pub fn raw(self) -> Self {
        let place = |place: Place| {
            if place.is_on_gpu() {
                Place::Device
            } else {
                Place::HostAlloc
            }
        };
        Self {
            by: By::Cudarc,
            form: Form::Existing,
            from: place(self.from),
            to: place(self.to),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    place: Place,
    /// Device memory is allocated by the queue that copies it.
    on_opened_queue: bool,
    /// The destination, where both ends are in one place.
    second: bool,
}

pub struct Rig<'a> {
    gpu: &'a Gpu,
    adopted: Queue,
    allocator: Allocator,
    stores: HashMap<Key, Store>,
    rotation: Rotation,
    /// How long the caller sleeps before each copy.
    pub pause: Duration,
}

impl<'a> Rig<'a> {
    pub fn new(gpu: &'a Gpu, allocator: Allocator) -> Self {
        let (adopted, stores) = (Queue::from(&gpu.stream), HashMap::new());
        Self {
            gpu,
            adopted,
            allocator,
            stores,
            rotation: Rotation::default(),
            pause: Duration::ZERO,
        }
    }

    /// Races `trips` at copying `size` bytes.
    pub fn race(&mut self, effort: Effort, size: usize, trips: &[Trip]) -> Result<Vec<Timing>> {
        self.race_after(effort, size, trips, |_, _| Ok(()))
    }

    /// As [`race`](Self::race), with `prepare` run before each copy, off the clock. It is told who
    /// will copy, and the queue on that side's stream.
    pub fn race_after(
        &mut self,
        effort: Effort,
        size: usize,
        trips: &[Trip],
        mut prepare: impl FnMut(By, &Queue) -> Result<()>,
    ) -> Result<Vec<Timing>> {
        self.stock(size, trips)?;
        race(effort, trips.len(), |run| {
            let trip = trips[run.entrant];
            prepare(trip.by, self.queue(trip.by == By::Opened))?;
            self.once(trip, size, run.checked)
        })
    }

    /// Makes the memory that `trips` copy between.
    pub fn stock(&mut self, size: usize, trips: &[Trip]) -> Result<()> {
        let len = Rotation::room(size);
        for key in trips
            .iter()
            .flat_map(|&trip| self.keys(trip))
            .collect::<Vec<_>>()
        {
            if self.stores.get(&key).is_none_or(|store| store.len() < len) {
                let store = Store::new(self.gpu, self.queue(key.on_opened_queue), key.place, len)?;
                self.stores.insert(key, store);
            }
        }
        Ok(())
    }

    fn queue(&self, opened: bool) -> &Queue {
        if opened {
            &self.gpu.queue
        } else {
            &self.adopted
        }
    }

    fn keys(&self, trip: Trip) -> [Key; 2] {
        let key = |place: Place, second| Key {
            // Where it can, the peer copies the very same pages.
            place: match (place, self.allocator) {
                (Place::System, Allocator::System) => Place::Heap,
                _ => place,
            },
            on_opened_queue: place.is_on_gpu() && trip.by == By::Opened,
            second,
        };
        [key(trip.from, false), key(trip.to, trip.from == trip.to)]
    }

    /// Times one copy, whose memory has been [stocked](Self::stock).
    pub fn once(&mut self, trip: Trip, size: usize, checked: bool) -> Result<Duration> {
        let queue = &self.queue(trip.by == By::Opened).clone();
        let ([from, to], keys) = (self.rotation.next(size), self.keys(trip));
        let [Some(src), Some(dst)] = self.stores.get_disjoint_mut(keys.each_ref()) else {
            unreachable!("`stock` made the stores");
        };
        let (gpu, stream) = (self.gpu, &self.gpu.stream);
        let (source, bytes) = (src.source(from.clone()), src.bytes(from.clone()));
        let check = |got: Bytes| {
            if checked {
                gpu.check(got, src.bytes(from.clone()))
            } else {
                Ok(())
            }
        };
        let check_device = |got: &CudaSlice<u8>| check(got.into());
        let check_host = |got: &[u8]| check(got.into());
        std::thread::sleep(self.pause);

        if trip.form == Form::New {
            return match (trip.by, bytes, trip.to) {
                (By::Cudarc, Bytes::Host(src), Place::Device) => {
                    timed_with_drop(|| waited(stream, stream.clone_htod(src)?), check_device)
                }
                (By::Cudarc, Bytes::Device(src), Place::Device) => {
                    timed_with_drop(|| waited(stream, stream.clone_dtod(&src)?), check_device)
                }
                (By::Cudarc, Bytes::Device(src), Place::Heap | Place::System)
                    if keys[1].place == Place::Heap =>
                {
                    timed_with_drop(
                        || waited(stream, stream.clone_dtoh(&src)?),
                        |got| check_host(got),
                    )
                }
                (By::Cudarc, Bytes::Device(src), Place::System) => {
                    timed_with_drop(|| gpu.clone_dtoh(&src), |got| check_host(got))
                }
                (By::Cudarc, ..) => bail!("cudarc has no such call"),
                (_, _, Place::Device) => {
                    timed_with_drop(|| arrived(queue, queue.upload(&*source)), check_device)
                }
                (_, _, Place::DeviceBox) => timed_with_drop(
                    || arrived(queue, Device::<[u8]>::from_slice(queue, &*source)),
                    |got| check(Bytes::DeviceBox(got.view(..))),
                ),
                (_, _, Place::Pinned) => {
                    timed_with_drop(|| queue.download_pinned(&*source), |got| check_host(got))
                }
                _ => timed_with_drop(|| queue.download(&*source), |got| check_host(got)),
            };
        }
        let ((), time) = if trip.by == By::Cudarc {
            let dst = dst.bytes_mut(to.clone());
            timed(|| cudarc_copy(stream, bytes, dst))?
        } else {
            let mut dst = dst.destination(to.clone());
            match trip.form {
                Form::Scoped => {
                    timed(|| queue.scope(|scope| scope.copy(&*source, &mut *dst).map(drop)))?
                }
                _ if trip.to.is_on_gpu() => {
                    timed(|| arrived(queue, queue.copy(&*source, &mut *dst)))?
                }
                _ => timed(|| queue.copy(&*source, &mut *dst))?,
            }
        };
        check(dst.bytes(to)).map(|()| time)
    }
}

fn waited<T>(stream: &CudaStream, value: T) -> Result<T> {
    stream.synchronize()?;
    Ok(value)
}

fn cudarc_copy(stream: &Arc<CudaStream>, src: Bytes, dst: BytesMut) -> Result<()> {
    match (src, dst) {
        (Bytes::Host(src), BytesMut::Device(mut dst)) => stream.memcpy_htod(src, &mut dst)?,
        (Bytes::Device(src), BytesMut::Host(dst)) => stream.memcpy_dtoh(&src, dst)?,
        (Bytes::Device(src), BytesMut::Device(mut dst)) => stream.memcpy_dtod(&src, &mut dst)?,
        (Bytes::Host(src), BytesMut::Host(dst)) => {
            dst.copy_from_slice(src);
            return Ok(());
        }
        (Bytes::DeviceBox(_), _) => bail!("the peer copies its own slices, not boxes"),
    }
    waited(stream, ())
}

/// Walks through stores that are larger than the caches. The source is ahead of the destination by
/// a distance that changes on each lap, so a copy that did nothing fails its check.
#[derive(Default)]
struct Rotation {
    position: usize,
    lap: usize,
}

impl Rotation {
    const PAGE: usize = 4 * KIB;
    const MOST_LEAD: usize = MIB;

    /// How long a store must be.
    fn room(size: usize) -> usize {
        size.max(scaled(GIB)) + Self::MOST_LEAD
    }

    /// The source and the destination of the next copy.
    fn next(&mut self, size: usize) -> [Range<usize>; 2] {
        if self.position + size + Self::MOST_LEAD > Self::room(size) {
            (self.position, self.lap) = (0, self.lap + 1);
        }
        let lead = self.lap * Self::PAGE % Self::MOST_LEAD + Self::PAGE;
        let start = self.position;
        self.position += size.next_multiple_of(Self::PAGE);
        [start + lead..start + lead + size, start..start + size]
    }
}
