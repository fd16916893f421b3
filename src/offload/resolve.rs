//! Where a kernel finds an argument, and what has to happen around the kernel for that.

use std::ptr;
use std::sync::{Arc, MutexGuard};

use smallvec::SmallVec;

use super::argument::{Argument, Mode};
use super::host_range::HostRange;
use super::mapping::{self, Mapping, State, overlap};
use super::table::{Entries, Found, Table};
use super::{fault, losses};
use crate::backing::{self, Ask, Lease, Memory};
use crate::buffer::DeviceMemory;
use crate::order::{Access, Fence};
use crate::transfer::{Call, End, Keeper, Shape, Timing, observe, require_own};
use crate::{Result, config, driver};

/// With no more pointer arguments than this, a launch keeps its lists on the stack.
pub(super) const USUAL: usize = 8;
/// A prefetch moves whole pages, so for less it would mostly move the neighbours.
const SMALLEST_PREFETCH: usize = 4096;

/// One pointer argument of a running launch.
pub(super) struct Resolved<'a> {
    /// The data as it was passed.
    data: End<'a>,
    host: HostRange,
    is_read: bool,
    place: Place,
}

enum Place {
    /// Host memory that nothing has been decided for, and the stale mapping that lay there.
    Unmapped(Option<Arc<Mapping>>),
    /// There are no bytes.
    Nowhere,
    Device,
    Mirror(Arc<Mapping>),
    Managed,
    Pinned {
        address: u64,
        lease: Option<Lease>,
    },
    /// An implicit copy.
    Temporary(Box<DeviceMemory>),
}

impl<'a> Resolved<'a> {
    /// `table` is locked at the first need, and left so for the launch's other arguments.
    #[inline(always)]
    pub(super) fn new(
        call: &Call,
        argument: &Argument,
        data: End<'a>,
        table: &mut Option<MutexGuard<'static, Entries>>,
    ) -> Result<Self> {
        let (gpu, site) = (call.stream().gpu(), call.site());
        let host = HostRange {
            start: data.address,
            size: data.size,
            element_size: argument.element.size(),
        };
        let place = match data.gpu(gpu) {
            _ if data.size == 0 => Place::Nowhere,
            Some(holder) if ptr::eq(holder, gpu) => Place::Device,
            Some(holder) => require_own(gpu, holder).map(|()| Place::Device)?,
            None if argument.mode == Mode::Linked => Place::Unmapped(None),
            None => {
                let entries = match table {
                    Some(entries) => entries,
                    None => table.insert(Table::of(call.queue()).lock()?),
                };
                match entries.find(site, &host)? {
                    Found::Present(mapping) => {
                        mapping.require_aligned(site, &host, argument.element.align())?;
                        Place::Mirror(mapping)
                    }
                    Found::Absent(stale) => Place::Unmapped(stale),
                }
            }
        };
        Ok(Self {
            data,
            host,
            is_read: argument.is_read,
            place,
        })
    }

    #[inline]
    pub(super) fn is_unmapped(&self) -> bool {
        matches!(self.place, Place::Unmapped(_))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.host.size == 0
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.data.access == Access::Read
    }

    /// Decides for host data that has no mirror.
    pub(super) fn settle(&mut self, call: &Call, argument: &Argument) -> Result<()> {
        if let Place::Unmapped(stale) = &self.place {
            self.place = self.place_without_mirror(call, argument.mode, stale.as_deref())?;
        }
        Ok(())
    }

    fn place_without_mirror(
        &self,
        call: &Call,
        mode: Mode,
        stale: Option<&Mapping>,
    ) -> Result<Place> {
        let (site, host) = (call.site(), &self.host);
        losses::check(site, host)?;
        let by_pointer =
            mode == Mode::Linked || !config::settings().fix(crate::config::Key::Strict).strict();
        if by_pointer && host.is_managed() {
            return Ok(Place::Managed);
        }
        match mode {
            Mode::Linked => Err(fault::not_managed(site, host)),
            Mode::RequirePresent => Err(fault::absent(site, host, call.queue().ordinal(), stale)),
            Mode::InPlace if let Some(pinned) = pinned_place(host) => Ok(pinned),
            _ => Ok(Place::Temporary(Box::new(DeviceMemory::new::<u8>(
                call.stream(),
                host.size,
            )?))),
        }
    }

    fn temporary(&self, access: Access) -> Option<End<'_>> {
        let Place::Temporary(memory) = &self.place else {
            return None;
        };
        Some(End::region(memory.region::<u8>(0, self.host.size), access))
    }

    /// Puts the kernel behind the work that conflicts with this argument.
    #[inline]
    pub(super) fn order(&self, call: &Call, locks: &mut [MirrorLock]) -> Result<()> {
        let access = self.data.access;
        let Place::Mirror(mapping) = &self.place else {
            return call.order(
                [self.temporary(access).as_ref().unwrap_or(&self.data)],
                Timing::Queued,
            );
        };
        let state = state_of(mapping, locks);
        if self.is_read {
            mapping.require_written(state, call.site(), &self.host)?;
        }
        mapping.order_kernel(state, call.stream(), &self.host, access)
    }

    /// Tells the memory that the kernel uses of `fence`.
    #[inline]
    pub(super) fn record(
        &self,
        call: &Call,
        locks: &mut [MirrorLock],
        fence: &Fence,
    ) -> Result<()> {
        let access = self.data.access;
        let Place::Mirror(mapping) = &self.place else {
            return call.record(self.temporary(access).as_ref().unwrap_or(&self.data), fence);
        };
        mapping.record_kernel(state_of(mapping, locks), &self.host, access, fence.clone());
        Ok(())
    }

    #[inline]
    pub(super) fn kernel_address(&self) -> u64 {
        match &self.place {
            Place::Nowhere | Place::Unmapped(_) => 0,
            Place::Device | Place::Managed => self.data.address,
            Place::Mirror(mapping) => mapping.device_address(self.host.start),
            Place::Pinned { address, .. } => *address,
            Place::Temporary(memory) => memory.bytes().start,
        }
    }

    /// Whether the kernel uses host memory that is safe only until the launch returns.
    pub(super) fn needs_wait(&self) -> bool {
        match &self.place {
            Place::Pinned { lease: Some(_), .. } => true,
            Place::Pinned { .. } | Place::Managed => !self.is_box(),
            _ => false,
        }
    }

    fn is_box(&self) -> bool {
        matches!(self.data.keeper, Keeper::Box(..))
    }

    /// Brings the data to where the kernel finds it.
    pub(super) fn bring(&self, call: &Call) -> Result<()> {
        match &self.place {
            Place::Temporary(_) if self.is_read => self.copy_implicitly(call, Access::Write),
            Place::Managed if self.host.size >= SMALLEST_PREFETCH => self.prefetch(call),
            _ => Ok(()),
        }
    }

    /// Takes the kernel's results back to the data.
    pub(super) fn take_back(&self, call: &Call) -> Result<()> {
        match (&self.place, self.data.access) {
            (Place::Temporary(_), Access::Write) => self.copy_implicitly(call, Access::Read),
            _ => Ok(()),
        }
    }

    /// Copies to or from the temporary, which is accessed as `access` says.
    fn copy_implicitly(&self, call: &Call, access: Access) -> Result<()> {
        let temporary = self.temporary(access).expect("the place is a temporary");
        let (src, dst) = match access {
            Access::Write => (&self.data, &temporary),
            Access::Read => (&temporary, &self.data),
        };
        let timing = if self.is_box() {
            Timing::Queued
        } else {
            Timing::Blocking
        };
        let shape = Shape::single(src.address, dst.address, src.size);
        // SAFETY: the shape is the two ends themselves, and only a box is left to a queued copy.
        unsafe { mapping::copy(call, src, dst, shape, timing) }.map(drop)
    }

    fn prefetch(&self, call: &Call) -> Result<()> {
        call.order([&self.data], Timing::Queued)?;
        let (stream, watch) = (call.stream(), observe::start(call));
        let (start, size) = (self.host.start as usize, self.host.size);
        // Only a hint: the kernel is right without it.
        if driver::prefetch(start, size, Some(stream.gpu().ordinal()), stream.raw()).is_ok() {
            observe::note_prefetch(call, watch, size);
        }
        Ok(())
    }
}

/// The locked state of a mapping that a launch uses.
pub(super) type MirrorLock<'r> = (&'r Mapping, MutexGuard<'r, State>);

/// Locks each mapping of `arguments` once. It holds none while it waits, so it cannot deadlock.
#[inline]
pub(super) fn lock_mirrors<'r>(
    arguments: &'r [Resolved],
    locks: &mut SmallVec<[MirrorLock<'r>; USUAL]>,
) {
    let is_used = |range: &_| {
        arguments
            .iter()
            .any(|used| overlap(range, &used.host.bytes()))
    };
    let mut rest = arguments.iter();
    while let Some(argument) = rest.next() {
        if let Place::Mirror(mapping) = &argument.place
            && !locks.iter().any(|(locked, _)| ptr::eq(*locked, &**mapping))
        {
            let state = mapping.try_lock_when(is_used).unwrap_or_else(|| {
                locks.clear();
                rest = arguments.iter();
                mapping.lock_when(is_used)
            });
            locks.push((mapping, state));
        }
    }
}

#[inline]
fn state_of<'l>(mapping: &Mapping, locks: &'l mut [MirrorLock]) -> &'l mut State {
    let lock = locks
        .iter_mut()
        .find(|(locked, _)| ptr::eq(*locked, mapping));
    &mut lock.expect("every mirror is locked").1
}

/// How a kernel reaches `host`, if one registration holds all of it.
fn pinned_place(host: &HostRange) -> Option<Place> {
    let stretch = backing::classify(host.start, 1, Ask::Driver);
    let address = stretch.driver_address(host.start);
    let fits = host.start + host.size as u64 <= stretch.addresses.end;
    let lease = stretch.lease;
    (stretch.memory != Memory::Pageable && fits).then_some(Place::Pinned { address, lease })
}
