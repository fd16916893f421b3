//! The simulated GPUs, which describe themselves like an H100.

use crate::entry::Out;
use crate::error::{Error, Result, require};
use crate::faults;
use crate::settings::{self, PLATFORM};

const NAME: &[u8] = b"Simulated GPU";
pub const MAX_PITCH: usize = i32::MAX as usize;

pub fn ordinal(device: i32) -> Result<usize> {
    let gpu = usize::try_from(device)
        .ok()
        .filter(|&gpu| gpu < PLATFORM.gpus);
    gpu.ok_or(Error::INVALID_DEVICE)
}

fn attribute(id: u32) -> Result<i32> {
    Ok(match id {
        1..=3 => 1024,          // threads in a block, and in its x and y
        4 => 64,                // block z
        5 => i32::MAX,          // grid x
        6 | 7 => 65535,         // grid y and z
        8 => 48 << 10,          // shared memory of a block
        10 => 32,               // warp size
        11 => MAX_PITCH as i32, // pitch of a copy
        16 => 132,              // multiprocessors
        39 => 2048,             // threads of a multiprocessor
        40 => 3,                // copy engines
        75 => 9,                // compute capability, major
        // Overlap, mapped host memory, concurrent kernels, unified addressing, managed memory, host
        // pointers for registered memory.
        15 | 19 | 31 | 41 | 83 | 91 => 1,
        88 | 100 => PLATFORM.shares_page_tables.into(),
        89 => PLATFORM.has_concurrent_managed_access.into(),
        // Registration, and read-only registration.
        99 | 113 => (faults::refusal(c"cuMemHostRegister_v2") != Some(Error::NOT_SUPPORTED)).into(),
        115 => PLATFORM.has_pools.into(),
        9..150 => 0,
        _ => return Err(Error::INVALID_VALUE),
    })
}

fn uuid(device: i32) -> Result<[u8; 16]> {
    Ok([ordinal(device)? as u8 + 1; 16])
}

/// # Safety
/// `out` is null, or has `room` writable bytes.
unsafe fn write_text(text: &[u8], out: *mut u8, room: i32) -> Result {
    require(!out.is_null() && room > 0, Error::INVALID_VALUE)?;
    let len = text.len().min(room as usize - 1);
    // SAFETY: `len` is less than `room`.
    unsafe {
        out.copy_from(text.as_ptr(), len);
        out.add(len).write(0);
    }
    Ok(())
}

driver_calls! {
    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(PLATFORM.gpus as i32)
    }

    fn cuDeviceGet(out: Out<i32>, device: i32) {
        ordinal(device)?;
        out.set(device)
    }

    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        ordinal(device)?;
        // SAFETY: the caller gave `room` bytes.
        unsafe { write_text(NAME, name, room) }
    }

    fn cuDeviceGetPCIBusId(id: *mut u8, room: i32, device: i32) {
        // No machine has this domain, so the GPU is on no NUMA node.
        let text = format!("FFFE:{:02X}:00.0", 0xCA + ordinal(device)?);
        // SAFETY: the caller gave `room` bytes.
        unsafe { write_text(text.as_bytes(), id, room) }
    }

    fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) {
        out.set(uuid(device)?)
    }

    fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: i32) {
        out.set(uuid(device)?)
    }

    fn cuDeviceGetAttribute(value: Out<i32>, id: u32, device: i32) {
        ordinal(device)?;
        value.set(attribute(id)?)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        ordinal(device)?;
        bytes.set(settings::device_bytes())
    }
}
