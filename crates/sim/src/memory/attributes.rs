//! What the driver tells about an address.

use super::space::Region;
use crate::abi::Memory;
use crate::entry::AnyOut;
use crate::error::{Error, Result, require};
use crate::state::{self, Driver};

const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;

/// Writes one attribute; of an unknown address, its empty value.
fn write(driver: &Driver, out: &AnyOut, id: u32, address: usize) -> Result {
    let region = driver.memory.find(address);
    let of = |value: &dyn Fn(&Region) -> usize| region.map_or(0, |region| value(region));
    let pooled = |region: &Region| driver.pools.contains_key(&region.owner);
    match id {
        1 => out.set(of(&|region| if pooled(region) { 0 } else { region.owner })),
        // The memory type; managed memory passes for device memory.
        2 => out.set(of(&|region| if region.is_host() { 1 } else { 2 }) as u32),
        3 => out.set(of(&|_| address)),
        HOST_POINTER => out.set(of(&|region| {
            if region.memory == Memory::Device {
                0
            } else {
                address
            }
        })),
        8 => out.set(of(&|region| (region.memory == Memory::Managed).into()) as u32),
        9 => out.set(region.map_or(-2, |region| region.gpu as i32)),
        11 => out.set(of(&|region| region.start)),
        12 => out.set(of(&|region| region.len)),
        13 => out.set(of(&|_| 1) as u32),
        // What the current context's GPU may do with it.
        16 => out.set(of(&|region| match driver.current() {
            Ok(context) if !driver.is_reachable(region, &context) => 0,
            _ if region.read_only => 1,
            _ => 3,
        }) as u32),
        17 => out.set(of(&|region| if pooled(region) { region.owner } else { 0 })),
        _ => Err(Error::INVALID_VALUE),
    }
}

driver_calls! {
    fn cuPointerGetAttribute(out: AnyOut, id: u32, address: usize) {
        let driver = state::lock();
        let region = driver.memory.find(address).ok_or(Error::INVALID_VALUE)?;
        require(
            id != HOST_POINTER || region.memory != Memory::Device,
            Error::INVALID_VALUE,
        )?;
        write(&driver, &out, id, address)
    }

    fn cuPointerGetAttributes(count: u32, ids: *const u32, outs: *const AnyOut, address: usize) {
        require(
            count > 0 && !ids.is_null() && !outs.is_null(),
            Error::INVALID_VALUE,
        )?;
        let driver = state::lock();
        (0..count as usize).try_for_each(|index| {
            // SAFETY: the caller gave `count` of each.
            let (id, out) = unsafe { (*ids.add(index), &*outs.add(index)) };
            write(&driver, out, id, address)
        })
    }

    // Accepted, and as on the GPU it does not make asynchronous copies block.
    fn cuPointerSetAttribute(_value: usize, id: u32, address: usize) {
        let known = state::lock().memory.find(address).is_some();
        require(known && id == SYNC_MEMOPS, Error::INVALID_VALUE)
    }
}
