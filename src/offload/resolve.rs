//! Where a kernel finds an argument, and what has to happen around the kernel for that.

use std::ptr;
use std::sync::{Arc, MutexGuard};

use smallvec::SmallVec;

use super::argument::{Argument, Mode};
use super::mapping::{Mapping, overlap};
use super::mirror::MirrorState;
use super::section::{is_managed, is_shared};
use super::table::{Entries, Found, Table};
use super::{fault, linked, losses};
use crate::backing::{self, Ask, Lease, Memory};
use crate::config::machine::page_size;
use crate::copy::{Queue, Shape, Timing, require_reachable};
use crate::gpu::{Access, ByteRange, Call, DeviceMemory};
use crate::unified::{Holds, Target};
use crate::{Kind, Result};

/// With no more pointer arguments than this, a launch keeps its lists on the stack.
pub(super) const USUAL: usize = 8;

/// One pointer argument of a running launch.
pub(super) struct Resolved<'a> {
    argument: &'a Argument<'a>,
    place: Place,
}

enum Place {
    /// Host memory that nothing has been decided for, and the stale mapping that lay there.
    Unmapped(Option<Arc<Mapping>>),
    /// There are no bytes.
    Nowhere,
    Device,
    /// With its index among the launch's arguments of this sort.
    Unified(usize),
    Mirror(Arc<Mapping>),
    Managed,
    Pinned {
        address: u64,
        lease: Option<Lease>,
    },
    /// An implicit copy.
    Temporary(Box<DeviceMemory>),
}

impl Place {
    /// How a kernel reaches `host`, if one registration holds all of it.
    fn pinned(host: &ByteRange) -> Option<Self> {
        let stretch = backing::classify(host.address, host.size, Ask::Driver);
        let is_reached =
            stretch.memory != Memory::Pageable && host.bytes().end <= stretch.addresses.end;
        let (address, lease) = (stretch.driver_address(host.address), stretch.lease);
        is_reached.then_some(Self::Pinned { address, lease })
    }
}

impl<'a> Resolved<'a> {
    /// `table` is locked at the first need, and left so for the launch's other arguments.
    #[inline(always)]
    pub(super) fn new(
        queue: &Queue,
        call: &Call,
        argument: &'a Argument<'a>,
        table: &mut Option<MutexGuard<'static, Entries>>,
    ) -> Result<Self> {
        let (gpu, site, data) = (call.stream().gpu(), call.site(), &argument.data);
        let place = match data.gpu(gpu) {
            _ if data.size == 0 => Place::Nowhere,
            _ if data.is_unified() => Place::Unified(0),
            Some(holder) => require_reachable(gpu, holder, data.address).map(|()| Place::Device)?,
            None if argument.mode == Mode::Linked => Place::Unmapped(None),
            None => {
                let entries = match table {
                    Some(entries) => entries,
                    None => table.insert(Table::of(queue).lock()?),
                };
                match entries.find(site, data)? {
                    Found::Present(mapping) => {
                        mapping.require_aligned(site, data, argument.align)?;
                        Place::Mirror(mapping)
                    }
                    Found::Absent(stale) => Place::Unmapped(stale),
                }
            }
        };
        Ok(Self { argument, place })
    }

    #[inline]
    pub(super) fn is_unmapped(&self) -> bool {
        matches!(self.place, Place::Unmapped(_))
    }

    /// The data as it was passed.
    #[inline]
    pub(super) fn data(&self) -> &ByteRange<'a> {
        &self.argument.data
    }

    /// Decides for host data that has no mirror.
    pub(super) fn place_host_data(&mut self, queue: &Queue, call: &Call) -> Result<()> {
        let Place::Unmapped(stale) = &self.place else {
            return Ok(());
        };
        let (site, host, mode) = (call.site(), self.data(), self.argument.mode);
        losses::check(site, host)?;
        self.place = match mode {
            Mode::Linked => self.place_linked(queue, call)?,
            _ if is_shared(host) => Place::Managed,
            Mode::RequirePresent => {
                return Err(fault::absent(site, host, queue.ordinal(), stale.as_deref()));
            }
            _ => match matches!(mode, Mode::InPlace).then(|| Place::pinned(host)) {
                Some(Some(pinned)) => pinned,
                _ => Place::Temporary(Box::new(DeviceMemory::new::<u8>(queue.home(), host.size)?)),
            },
        };
        Ok(())
    }

    /// The pointers in the data are the program's, so the kernel must know it by the same addresses.
    fn place_linked(&self, queue: &Queue, call: &Call) -> Result<Place> {
        let (site, host) = (call.site(), self.data());
        let (place, kind) = match Place::pinned(host) {
            _ if is_managed(host) => (Place::Managed, Kind::Managed),
            Some(place @ Place::Pinned { address, .. }) if address == host.address => {
                (place, Kind::Pinned)
            }
            _ => return Err(fault::not_linkable(site, host)),
        };
        // SAFETY: the launch has borrowed its arguments.
        unsafe { linked::require_reachable_contents(queue, site, host, kind) }.map(|()| place)
    }

    /// What the kernel touches, given what [`hold_unified`] gave.
    #[inline]
    pub(super) fn touched_with<'h>(&'h self, holds: &'h Holds) -> ByteRange<'h> {
        match self.place {
            Place::Unified(index) => holds.range(index),
            _ => self.touched(),
        }
    }

    #[inline]
    fn touched(&self) -> ByteRange<'_> {
        match &self.place {
            Place::Mirror(mapping) => mapping.mirror_of(self.data()),
            Place::Temporary(memory) => memory
                .range::<u8>(0, self.data().size)
                .with(self.data().access),
            _ => *self.data(),
        }
    }

    #[inline]
    pub(super) fn kernel_address(&self, holds: &Holds) -> u64 {
        match &self.place {
            Place::Nowhere | Place::Unmapped(_) => 0,
            Place::Pinned { address, .. } => *address,
            _ => self.touched_with(holds).address,
        }
    }

    /// Whether the kernel uses host memory that is safe only until the launch returns.
    #[inline]
    pub(super) fn needs_wait(&self) -> bool {
        match &self.place {
            Place::Pinned { lease: Some(_), .. } => true,
            Place::Pinned { .. } | Place::Managed => self.data().is_borrowed(),
            _ => false,
        }
    }

    /// Refuses a read of a mirror that nothing has written, or that the host has left behind.
    #[inline]
    pub(super) fn check_mirror(&self, call: &Call, locks: &mut [MirrorLock]) -> Result<()> {
        match &self.place {
            Place::Mirror(mapping) if self.argument.is_read => {
                let state = state_of(mapping, locks);
                // SAFETY: the launch has borrowed its arguments.
                unsafe { mapping.require_readable(state, call.site(), self.data()) }
            }
            _ => Ok(()),
        }
    }

    /// Notes what the kernel, which is now queued, does to the data.
    #[inline]
    pub(super) fn note_launch(&self, locks: &mut [MirrorLock]) {
        match (&self.place, self.data().access, self.data().uses()) {
            (Place::Mirror(mapping), Access::Write, _) => {
                state_of(mapping, locks).note_result(&mapping.host, self.data().bytes());
                if !self.argument.is_read {
                    // SAFETY: the launch has borrowed the data exclusively, so only its box's work
                    // can be writing it.
                    unsafe { mapping.note_overwritten(self.data()) };
                }
            }
            (_, Access::Read, Some(uses)) if self.argument.mode == Mode::Linked => {
                uses.guard_interior_mutability();
            }
            _ => {}
        }
    }

    /// Brings the data to where the kernel finds it.
    pub(super) fn bring(&self, queue: &Queue, call: &Call) -> Result<()> {
        let data = self.data().with(Access::Read);
        match &self.place {
            Place::Temporary(_) if self.argument.is_read => {
                copy_implicitly(queue, call, [data, self.touched().with(Access::Write)])
            }
            // Only a hint: the kernel is right without it. It moves whole pages, so for less than
            // one it would mostly move the neighbours.
            Place::Managed if data.size >= page_size() => {
                call.prefetch(data, Some(queue.ordinal())).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Takes the kernel's results back to the data.
    pub(super) fn take_back(&self, queue: &Queue, call: &Call) -> Result<()> {
        match (&self.place, self.data().access) {
            (Place::Temporary(_), Access::Write) => copy_implicitly(
                queue,
                call,
                [self.touched().with(Access::Read), *self.data()],
            ),
            _ => Ok(()),
        }
    }
}

/// Makes the `Unified` data among `arguments` resident, and keeps it so in `holds`.
#[inline]
pub(super) fn hold_unified<'a>(
    queue: &Queue,
    call: &Call,
    arguments: &mut [Resolved<'a>],
    holds: &mut Holds<'a>,
) -> Result<()> {
    for resolved in arguments {
        if let Place::Unified(index) = &mut resolved.place {
            *index = holds.add(&resolved.argument.data, resolved.argument.is_read);
        }
    }
    holds.take(&Target::of(queue, call))
}

fn copy_implicitly(queue: &Queue, call: &Call, [src, dst]: [ByteRange; 2]) -> Result<()> {
    let timing = match src.is_borrowed() || dst.is_borrowed() {
        true => Timing::Blocking,
        false => Timing::Queued,
    };
    // SAFETY: the shape is the two ends themselves, and a queued copy has no borrowed end.
    unsafe { queue.copy_shape(call, [src, dst], Shape::whole(&src, &dst), timing) }.map(drop)
}

/// The locked state of a mapping that a launch uses.
pub(super) type MirrorLock<'r> = (&'r Mapping, MutexGuard<'r, MirrorState>);

/// Locks each mapping of `arguments` once. It holds none while it waits, so it cannot deadlock.
#[inline]
pub(super) fn lock_mirrors<'r>(
    arguments: &'r [Resolved],
    locks: &mut SmallVec<[MirrorLock<'r>; USUAL]>,
) {
    let is_used = |range: &_| {
        arguments
            .iter()
            .any(|used| overlap(range, &used.data().bytes()))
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
fn state_of<'l>(mapping: &Mapping, locks: &'l mut [MirrorLock]) -> &'l mut MirrorState {
    let lock = locks
        .iter_mut()
        .find(|(locked, _)| ptr::eq(*locked, mapping));
    &mut lock.expect("every mirror is locked").1
}
