//! Calls that pin, allocate, describe and steer memory.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;

use cudarc::driver::sys::CUstream;

use super::lifetime::table_for_queries;
use super::table::{EntryPoints, Location, check};
use super::{Refusal, Session, ready};
use crate::base::Kind;

const REGISTER_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
const REGISTER_READ_ONLY: c_uint = 8;
const ATTACH_GLOBAL: c_uint = 1;

const SET_READ_MOSTLY: c_uint = 1;
const UNSET_READ_MOSTLY: c_uint = 2;
const SET_PREFERRED_LOCATION: c_uint = 3;
const UNSET_PREFERRED_LOCATION: c_uint = 4;
const SET_ACCESSED_BY: c_uint = 5;
const UNSET_ACCESSED_BY: c_uint = 6;

/// A hint about how managed memory will be used, for [`advise`](crate::advise).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// It is mostly read, so each processor may keep a copy.
    ReadMostly,
    /// It should stay in host memory.
    PreferHost,
    /// It should stay on the GPU with this ordinal.
    PreferDevice(usize),
    /// The CPU should keep it mapped wherever it lies.
    AccessedByHost,
    /// The GPU with this ordinal should keep it mapped wherever it lies.
    AccessedByDevice(usize),
    /// Withdraws all earlier advice.
    Clear,
}

/// What the driver knows of an allocation or registration, whoever made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DriverRange {
    pub kind: Kind,
    pub range: Range<usize>,
    /// What a kernel uses for `range.start`.
    pub device_address: u64,
    pub ordinal: usize,
}

/// Asks the driver about `addr`; `None` for pageable memory. It does not start the driver, which
/// knows of no memory until somebody has.
pub(crate) fn describe(addr: usize) -> Option<DriverRange> {
    const MEMORY_TYPE_HOST: c_uint = 1;
    // Memory type, device pointer, is managed, device ordinal, range start, range size.
    let mut attributes: [c_uint; 6] = [2, 3, 8, 9, 11, 12];
    let table = table_for_queries()?;
    let (mut memory_type, mut managed, mut ordinal): (c_uint, c_uint, c_int) = (0, 0, 0);
    let (mut on_device, mut start, mut size) = (0u64, 0u64, 0usize);
    let mut results: [*mut c_void; 6] = [
        (&raw mut memory_type).cast(),
        (&raw mut on_device).cast(),
        (&raw mut managed).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut start).cast(),
        (&raw mut size).cast(),
    ];
    let (attributes, results) = (attributes.as_mut_ptr(), results.as_mut_ptr());
    // SAFETY: each result has room for its attribute's type.
    let code = unsafe { (table.pointer_attributes)(6, attributes, results, addr as u64) };
    let kind = match memory_type {
        _ if code != 0 => return None,
        _ if managed != 0 => Kind::Managed,
        0 => return None,
        MEMORY_TYPE_HOST => Kind::Pinned,
        _ => Kind::Device,
    };
    // A thread with no context is given no device pointer; addressing is unified.
    let on_device = if on_device == 0 {
        addr as u64
    } else {
        on_device
    };
    // Where a registration has two addresses, its range may be given in either.
    let offset = [addr as u64, on_device]
        .into_iter()
        .map(|address| address.wrapping_sub(start))
        .find(|&offset| offset < size as u64)?;
    let start = addr - offset as usize;
    Some(DriverRange {
        kind,
        range: start..start + size,
        device_address: on_device - offset,
        ordinal: ordinal.max(0) as usize,
    })
}

/// The CUDA version that the driver supports, as in 12040 for 12.4, if it will say.
pub(crate) fn version() -> Option<u32> {
    let (call, mut version) = (table_for_queries()?.version?, 0);
    // SAFETY: `version` is valid for writing.
    (unsafe { call(&mut version) } == 0).then_some(version as u32)
}

/// The two spellings of a processor: the GPU `ordinal`, or the CPU for `None`.
fn processor(ordinal: Option<usize>) -> Result<(Location, c_int), Refusal> {
    let count = ready()?;
    match ordinal {
        None => Ok((Location { kind: 2, id: 0 }, -1)),
        Some(ordinal) if ordinal < count => {
            let id = ordinal as c_int;
            Ok((Location { kind: 1, id }, id))
        }
        Some(ordinal) => Err(Refusal::NoSuchGpu { ordinal, count }),
    }
}

/// Queues the migration of managed memory to the GPU `to`, or to the CPU for `None`.
pub(crate) fn prefetch(
    addr: usize,
    len: usize,
    to: Option<usize>,
    stream: CUstream,
) -> crate::Result<()> {
    if len == 0 {
        return Ok(());
    }
    let (location, device) = processor(to)?;
    let table = EntryPoints::get()?;
    // SAFETY: a prefetch changes no byte, and the driver checks the range.
    let code = unsafe {
        match (table.prefetch_v2, table.prefetch_v1) {
            (Some(call), _) => call(addr as u64, len, location, 0, stream.cast()),
            (_, Some(call)) => call(addr as u64, len, device, stream.cast()),
            _ => return Err(Refusal::MissingSymbol(c"cuMemPrefetchAsync").into()),
        }
    };
    Ok(check("cuMemPrefetchAsync", code)?)
}

impl Session {
    /// Pins a range for every GPU, and gives the address that kernels use for its start.
    ///
    /// # Safety
    /// The range stays mapped to the same pages until it is unregistered.
    pub unsafe fn register(&self, addr: usize, len: usize, writable: bool) -> Result<u64, Refusal> {
        let access = if writable { 0 } else { REGISTER_READ_ONLY };
        let (start, mut on_device) = (addr as *mut c_void, 0);
        Kind::Pinned.counters().count_driver_call();
        // SAFETY: the caller keeps the pages mapped while they are registered. `on_device` is valid for
        // writing, and no work can use a registration that has only just been made.
        unsafe {
            let code = (self.table.register)(start, len, REGISTER_PORTABLE_AND_MAPPED | access);
            check("cuMemHostRegister", code)?;
            let code = (self.table.device_pointer)(&mut on_device, start, 0);
            check("cuMemHostGetDevicePointer", code).inspect_err(|_| {
                let _ = self.unregister(addr);
            })?;
        }
        Ok(on_device)
    }

    /// Undoes [`register`](Self::register). It waits for running kernels.
    ///
    /// # Safety
    /// No queued work uses the range.
    pub unsafe fn unregister(&self, addr: usize) -> Result<(), Refusal> {
        Kind::Pinned.counters().count_driver_call();
        // SAFETY: the caller has seen to it that no work uses the range, and the driver checks the address.
        check("cuMemHostUnregister", unsafe {
            (self.table.unregister)(addr as *mut c_void)
        })
    }

    pub fn allocate_managed(&self, len: usize) -> Result<usize, Refusal> {
        let mut addr = 0;
        Kind::Managed.counters().count_driver_call();
        // SAFETY: `addr` is valid for writing.
        check("cuMemAllocManaged", unsafe {
            (self.table.alloc_managed)(&mut addr, len, ATTACH_GLOBAL)
        })?;
        Ok(addr as usize)
    }

    /// # Safety
    /// `addr` came from [`allocate_managed`](Self::allocate_managed), and nothing uses it.
    pub unsafe fn free_managed(&self, addr: usize) -> Result<(), Refusal> {
        Kind::Managed.counters().count_driver_call();
        // SAFETY: the caller owns this allocation, and is done with it.
        check("cuMemFree", unsafe { (self.table.free)(addr as u64) })
    }

    pub fn free_device_memory(&self) -> Result<usize, Refusal> {
        let mut free = 0;
        // SAFETY: both results are valid for writing.
        check("cuMemGetInfo", unsafe {
            (self.table.memory_info)(&mut free, &mut 0)
        })?;
        Ok(free)
    }

    pub fn advise(&self, range: Range<usize>, advice: Advice) -> Result<(), Refusal> {
        let give = |advice, ordinal| {
            let (location, device) = processor(ordinal)?;
            let (addr, len) = (range.start as u64, range.len());
            if len == 0 {
                return Ok(());
            }
            // SAFETY: advice changes no byte, and the driver checks the range.
            let code = unsafe {
                match (self.table.advise_v2, self.table.advise_v1) {
                    (Some(call), _) => call(addr, len, advice, location),
                    (_, Some(call)) => call(addr, len, advice, device),
                    _ => return Err(Refusal::MissingSymbol(c"cuMemAdvise")),
                }
            };
            check("cuMemAdvise", code)
        };
        match advice {
            Advice::ReadMostly => give(SET_READ_MOSTLY, None),
            Advice::PreferHost => give(SET_PREFERRED_LOCATION, None),
            Advice::PreferDevice(ordinal) => give(SET_PREFERRED_LOCATION, Some(ordinal)),
            Advice::AccessedByHost => give(SET_ACCESSED_BY, None),
            Advice::AccessedByDevice(ordinal) => give(SET_ACCESSED_BY, Some(ordinal)),
            Advice::Clear => {
                give(UNSET_READ_MOSTLY, None)?;
                give(UNSET_PREFERRED_LOCATION, None)?;
                give(UNSET_ACCESSED_BY, None)?;
                (0..ready()?).try_for_each(|ordinal| give(UNSET_ACCESSED_BY, Some(ordinal)))
            }
        }
    }
}
