//! Managed memory, its advice and prefetches.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::mapping::{Mapping, PAGE};
use super::space::{AddressSpace, Pages, Region, allocating_context};
use crate::abi::{Advice, Memory, Place, Prefetch};
use crate::device::ordinal;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::settings::concurrent_managed_access;
use crate::state::{self, Handle};
use crate::work::Op;

/// All that the driver can be counted on for, so blocks have no more.
const ALIGNMENT: usize = 256;
const ATTACH_GLOBAL: u32 = 1;
const ATTACH_HOST: u32 = 2;
const ATTACH_SINGLE: u32 = 4;

/// A `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Location {
    kind: u32,
    id: i32,
}

impl Location {
    /// From the device number of the older calls, in which -1 is the CPU.
    fn of_device(id: i32) -> Self {
        Self {
            kind: if id == -1 { 2 } else { 1 },
            id,
        }
    }

    pub(super) fn place(self) -> Result<Place> {
        match self.kind {
            1 => ordinal(self.id).map(Place::Gpu),
            2..=4 => Ok(Place::Host),
            _ => Err(Error::INVALID_VALUE),
        }
    }

    fn migration_target(self) -> Result<Place> {
        let place = self.place()?;
        require(
            place == Place::Host || concurrent_managed_access(),
            Error::INVALID_DEVICE,
        )?;
        Ok(place)
    }
}

#[derive(Clone, Copy)]
enum Change {
    ReadMostly(bool),
    Preferred(Place),
    AccessedBy(Place, bool),
}

#[derive(Default)]
pub struct ManagedState {
    /// By region: every change of advice, oldest first, with the pages that it covers.
    advice: BTreeMap<usize, Vec<(Range<usize>, Change)>>,
    /// By region: what the CPU loses during any kernel, where access is not concurrent.
    exclusive: BTreeMap<usize, Arc<Pages>>,
    unfinished_kernels: usize,
}

impl ManagedState {
    pub(super) fn forget(&mut self, region: &Region) {
        self.advice.remove(&region.start);
        self.exclusive.remove(&region.start);
    }

    fn attach(&mut self, region: &Region, flags: u32) {
        let Some(pages) = region.pages.as_ref().filter(|pages| pages.back.is_some()) else {
            return;
        };
        if flags == ATTACH_GLOBAL {
            self.exclusive.insert(region.start, pages.clone());
        } else {
            self.exclusive.remove(&region.start);
        }
        pages
            .front
            .set_accessible(flags != ATTACH_GLOBAL || self.unfinished_kernels == 0);
    }
}

impl AddressSpace {
    /// Notes that a kernel was queued (1) or has finished (-1).
    pub fn count_kernel(&mut self, change: isize) {
        let managed = &mut self.managed;
        managed.unfinished_kernels = managed.unfinished_kernels.strict_add_signed(change);
        for pages in managed.exclusive.values() {
            pages.front.set_accessible(managed.unfinished_kernels == 0);
        }
    }

    fn managed_range(&self, address: usize, len: usize) -> Result<Arc<Region>> {
        let region = self
            .find(address)
            .filter(|region| region.memory == Memory::Managed);
        let region =
            region.filter(|region| len > 0 && region.resolve(address, len, false).is_some());
        region.cloned().ok_or(Error::INVALID_VALUE)
    }

    pub fn advice_at(&self, address: usize) -> Option<Advice> {
        let region = self.managed_range(address, 1).ok()?;
        let history = self.managed.advice.get(&region.start).into_iter().flatten();
        let mut advice = Advice::default();
        for (_, change) in history.filter(|(pages, _)| pages.contains(&address)) {
            match *change {
                Change::ReadMostly(on) => advice.read_mostly = on,
                Change::Preferred(place) => advice.preferred = place,
                Change::AccessedBy(Place::Gpu(gpu), true) => advice.accessed_by_gpus |= 1 << gpu,
                Change::AccessedBy(Place::Gpu(gpu), false) => {
                    advice.accessed_by_gpus &= !(1 << gpu)
                }
                Change::AccessedBy(_, on) => advice.accessed_by_host = on,
            }
        }
        Some(advice)
    }
}

fn advise(address: usize, len: usize, advice: u32, location: Location) -> Result {
    let mut driver = state::lock();
    driver.current()?;
    let region = driver.memory.managed_range(address, len)?;
    let change = match advice {
        1 | 2 => Change::ReadMostly(advice == 1),
        3 => Change::Preferred(location.migration_target()?),
        4 => Change::Preferred(Place::Unset),
        5 | 6 => Change::AccessedBy(location.migration_target()?, advice == 5),
        _ => return Err(Error::INVALID_VALUE),
    };
    let pages = address - address % PAGE..(address + len).next_multiple_of(PAGE);
    driver
        .memory
        .managed
        .advice
        .entry(region.start)
        .or_default()
        .push((pages, change));
    Ok(())
}

fn prefetch(address: usize, bytes: usize, location: Location, stream: Handle) -> Result {
    let mut driver = state::lock();
    let stream = driver.stream_for_work(stream)?;
    driver.memory.managed_range(address, bytes)?;
    require(concurrent_managed_access(), Error::INVALID_DEVICE)?;
    let to = location.migration_target()?;
    driver.submit(stream, Op::new([], || Ok(())))?;
    driver.prefetches.push(Prefetch { address, bytes, to });
    Ok(())
}

driver_calls! {
    fn cuMemAllocManaged(out: Out<usize>, len: usize, flags: u32) {
        let context = allocating_context()?;
        require(
            len > 0 && matches!(flags, ATTACH_GLOBAL | ATTACH_HOST),
            Error::INVALID_VALUE,
        )?;
        let front = Mapping::shared(len.saturating_add(ALIGNMENT))?.absent_after_fork();
        let back = (!concurrent_managed_access())
            .then(|| front.alias())
            .transpose()?;
        let pages = Arc::new(Pages { front, back });
        let region = Region::fresh(Memory::Managed, &context, pages, ALIGNMENT, len);
        let memory = &mut state::lock().memory;
        memory.managed.attach(&region, flags);
        out.set(memory.insert(region).start)
    }

    fn cuStreamAttachMemAsync(stream: Handle, address: usize, len: usize, flags: u32) {
        let mut driver = state::lock();
        driver.stream_for_work(stream)?;
        let region = driver.memory.managed_range(address, 1)?;
        let whole = address == region.start && (len == 0 || len == region.len);
        let known = matches!(flags, ATTACH_GLOBAL | ATTACH_HOST | ATTACH_SINGLE);
        require(whole && known, Error::INVALID_VALUE)?;
        driver.memory.managed.attach(&region, flags);
        Ok(())
    }

    fn cuMemAdvise(address: usize, len: usize, advice: u32, device: i32) {
        advise(address, len, advice, Location::of_device(device))
    }

    fn cuMemAdvise_v2(address: usize, len: usize, advice: u32, location: Location) {
        advise(address, len, advice, location)
    }

    // Of the attributes, only "read mostly": whether every page of the range is.
    fn cuMemRangeGetAttribute(out: Out<i32>, size: usize, id: u32, address: usize, len: usize) {
        let memory = &state::lock().memory;
        memory.managed_range(address, len)?;
        require(id == 1, Error::NOT_SUPPORTED)?;
        require(size == size_of::<i32>(), Error::INVALID_VALUE)?;
        let mut pages = (address..address + len)
            .step_by(PAGE)
            .chain([address + len - 1]);
        out.set(
            pages
                .all(|page| memory.advice_at(page).is_some_and(|it| it.read_mostly))
                .into(),
        )
    }

    fn cuMemPrefetchAsync(address: usize, len: usize, device: i32, stream: Handle) {
        prefetch(address, len, Location::of_device(device), stream)
    }

    fn cuMemPrefetchAsync_v2(
        address: usize,
        len: usize,
        location: Location,
        flags: u32,
        stream: Handle,
    ) {
        require(flags == 0, Error::INVALID_VALUE)?;
        prefetch(address, len, location, stream)
    }
}
