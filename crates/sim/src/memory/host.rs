//! Pinned memory: the driver's own, and the program's once registered.

use std::sync::Arc;
use std::time::Duration;

use super::mapping::{Mapping, populate};
use super::space::{AddressSpace, Pages, Region, allocating_context, release, wait_for_releases};
use crate::abi::{Memory, Setting};
use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::{settings, state};

const REGISTER_READ_ONLY: u32 = 8;

fn pin(len: usize) -> Result {
    std::thread::sleep(Duration::from_micros(settings::get(
        Setting::PinDelayMicros,
    )));
    require(
        len as u64 <= settings::get(Setting::MaxPinBytes),
        Error::OUT_OF_MEMORY,
    )
}

fn allocate(out: Out<usize>, len: usize, flags: u32) -> Result {
    let context = allocating_context()?;
    if len == 0 {
        return out.set(0);
    }
    pin(len)?;
    // Shared, so a forked child's writes reach the parent.
    let pages = Arc::new(Pages {
        front: Mapping::shared(len)?,
        back: None,
    });
    let mut region = Region::fresh(Memory::HostAllocated, &context, pages, 0, len);
    region.host_flags = flags;
    out.set(state::lock().memory.insert(region).start)
}

fn check_unclaimed(memory: &AddressSpace, address: usize, len: usize) -> Result {
    match memory.overlapping(address, len).map(|region| region.memory) {
        None => Ok(()),
        Some(Memory::Registered) => Err(Error::HOST_MEMORY_ALREADY_REGISTERED),
        Some(_) => Err(Error::INVALID_VALUE),
    }
}

driver_calls! {
    fn cuMemHostAlloc(out: Out<usize>, len: usize, flags: u32) {
        require(flags < 8, Error::INVALID_VALUE)?;
        allocate(out, len, flags)
    }

    fn cuMemAllocHost_v2(out: Out<usize>, len: usize) {
        allocate(out, len, 0)
    }

    fn cuMemHostGetFlags(out: Out<u32>, address: usize) {
        let driver = state::lock();
        let region = (driver.memory.find(address)).filter(|it| it.memory == Memory::HostAllocated);
        out.set(region.ok_or(Error::INVALID_VALUE)?.host_flags)
    }

    fn cuMemFreeHost(address: usize) {
        let context = allocating_context()?;
        if address == 0 {
            return Ok(());
        }
        release(address, &[Memory::HostAllocated], &context)
    }

    fn cuMemHostRegister_v2(address: usize, len: usize, flags: u32) {
        let context = allocating_context()?;
        require(
            len > 0 && address.checked_add(len).is_some() && flags < 16,
            Error::INVALID_VALUE,
        )?;
        wait_for_releases();
        check_unclaimed(&state::lock().memory, address, len)?;
        pin(len)?;
        let read_only = flags & REGISTER_READ_ONLY != 0;
        require(populate(address, len, !read_only), Error::INVALID_VALUE)?;
        let memory = &mut state::lock().memory;
        check_unclaimed(memory, address, len)?;
        memory.insert(Region {
            read_only,
            ..Region::new(Memory::Registered, &context, address, len)
        });
        Ok(())
    }

    fn cuMemHostUnregister(address: usize) {
        let context = allocating_context()?;
        require(
            state::lock().memory.find(address).is_some(),
            Error::HOST_MEMORY_NOT_REGISTERED,
        )?;
        release(address, &[Memory::Registered], &context)
    }

    fn cuMemHostGetDevicePointer_v2(out: Out<usize>, address: usize, flags: u32) {
        let driver = state::lock();
        driver.current()?;
        let pinned = driver
            .memory
            .find(address)
            .is_some_and(|region| region.is_host());
        require(pinned && flags == 0, Error::INVALID_VALUE)?;
        out.set(address)
    }
}
