//! Managed memory, its advice and prefetches.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::mapping::{Mapping, is_mapped};
use super::placement::Change;
use super::space::{AddressSpace, Pages, Region, allocating_context};
use crate::abi::{Memory, Place, Prefetch};
use crate::device::ordinal;
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::settings::PLATFORM;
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
            place == Place::Host || PLATFORM.has_concurrent_managed_access,
            Error::INVALID_DEVICE,
        )?;
        Ok(place)
    }
}

#[derive(Default)]
pub struct ManagedState {
    /// By region: what the CPU loses during any kernel, where access is not concurrent.
    exclusive: BTreeMap<usize, Arc<Pages>>,
    unfinished_kernels: usize,
}

impl ManagedState {
    pub(super) fn forget(&mut self, region: &Region) {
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
        managed.unfinished_kernels = (managed.unfinished_kernels.checked_add_signed(change))
            .expect("a kernel finishes only once");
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

    /// Checks a range for advice or a prefetch. Where the GPUs share the host's page tables, those
    /// take pageable memory too, whose place is not kept.
    fn check_steerable(&self, address: usize, len: usize) -> Result {
        match self.find(address) {
            None if PLATFORM.shares_page_tables => {
                require(len > 0 && is_mapped(address, len), Error::INVALID_VALUE)
            }
            _ => self.managed_range(address, len).map(drop),
        }
    }
}

fn advise(address: usize, len: usize, advice: u32, location: Location) -> Result {
    let mut driver = state::lock();
    driver.current()?;
    driver.memory.check_steerable(address, len)?;
    let change = match advice {
        1 | 2 => Change::ReadMostly(advice == 1),
        3 => Change::Preferred(location.migration_target()?),
        4 => Change::Preferred(Place::Unset),
        5 | 6 => Change::AccessedBy(location.migration_target()?, advice == 5),
        _ => return Err(Error::INVALID_VALUE),
    };
    driver.memory.placement.advise(address, len, change);
    Ok(())
}

fn prefetch(address: usize, bytes: usize, location: Location, stream: Handle) -> Result {
    let mut driver = state::lock();
    let stream = driver.stream_for_work(stream)?;
    driver.memory.check_steerable(address, bytes)?;
    require(
        PLATFORM.has_concurrent_managed_access,
        Error::INVALID_DEVICE,
    )?;
    let to = location.migration_target()?;
    // A prefetch may outlast its memory. Keeping the mapping keeps new blocks from these addresses.
    let kept = driver.memory.find(address).cloned();
    let migrate = move || {
        if kept.is_some() {
            state::lock().memory.placement.prefetch(address, bytes, to);
        }
        Ok(())
    };
    driver.submit(stream, Op::new([], migrate))?;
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
        let back = (!PLATFORM.has_concurrent_managed_access)
            .then(|| front.alias())
            .transpose()?;
        let pages = Arc::new(Pages { front, back });
        let region = Region::fresh(Memory::Managed, &context, pages, ALIGNMENT, len);
        let memory = &mut state::lock().memory;
        memory.managed.attach(&region, flags);
        memory.placement.add(&region);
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
        let memory = &mut state::lock().memory;
        memory.managed_range(address, len)?;
        require(id == 1, Error::NOT_SUPPORTED)?;
        require(size == size_of::<i32>(), Error::INVALID_VALUE)?;
        let pages = memory.placement.pages(address, len);
        out.set(pages.iter().all(|page| page.advice.read_mostly).into())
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
