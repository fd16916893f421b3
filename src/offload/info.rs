//! The present table, as a program sees it.

use std::fmt;
use std::ops::{Deref, Range};
use std::panic::{AssertUnwindSafe, Location};
use std::sync::{Arc, Weak};

use super::mapping::Mapping;
use super::section::Section;
use super::table::{Counter, Table};
use crate::base::lock;
use crate::gpu::Access;
use crate::{Queue, Result};

/// One entry of a present table, as [`Queue::mappings`] found it.
///
/// It dereferences to the [address of the mirror](MirrorAddress), so `info.device_address` reads as
/// a field does.
#[derive(Clone)]
pub struct MappingInfo {
    /// The host addresses.
    pub host: Range<usize>,
    /// How many regions hold it.
    pub structured: usize,
    /// How many calls of [`Queue::enter`] hold it.
    pub dynamic: usize,
    /// The call that made it.
    pub site: &'static Location<'static>,
    address: MirrorAddress,
    origin: Arc<AssertUnwindSafe<(Queue, Weak<Mapping>)>>,
}

/// The address of a mirror, which a [`MappingInfo`] gives.
///
/// cuheap cannot see what a kernel does through it. So once it has been read, all of the mirror
/// counts as written, and a clause downloads all that it names. Parts that nothing had written get
/// zeros first, which waits for the queue. Work on the address is ordered only by its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MirrorAddress {
    /// The address of the mirror of `host.start`.
    pub device_address: u64,
}

impl Deref for MappingInfo {
    type Target = MirrorAddress;

    fn deref(&self) -> &MirrorAddress {
        let (queue, mapping) = &self.origin.0;
        if let Some(mapping) = mapping.upgrade().filter(|mapping| !mapping.is_exposed()) {
            mapping.note_exposed();
            // After a failure the gaps stay unwritten, so using them is an error.
            let _ = fill_gaps(queue, &mapping);
        }
        &self.address
    }
}

fn fill_gaps(queue: &Queue, mapping: &Mapping) -> Result<()> {
    let (call, whole) = (queue.call()?, Section::whole(mapping.host));
    let filling = mapping.begin_filling(whole);
    // The program's kernel may run on any stream, and must come after the zeros.
    for gap in filling.clear_unwritten(&call)? {
        let zeros = mapping.mirror_of(&mapping.host.at(gap));
        zeros.with(Access::Write).wait()?;
    }
    lock(&mapping.state).note_written(&mapping.host, &whole);
    Ok(())
}

impl PartialEq for MappingInfo {
    fn eq(&self, other: &Self) -> bool {
        let fields = |it: &Self| (it.address, it.structured, it.dynamic, it.site);
        self.host == other.host && fields(self) == fields(other)
    }
}

impl Eq for MappingInfo {}

impl fmt::Debug for MappingInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MappingInfo")
            .field("host", &self.host)
            .field("device_address", &self.address.device_address)
            .field("structured", &self.structured)
            .field("dynamic", &self.dynamic)
            .field("site", &self.site)
            .finish()
    }
}

impl Queue {
    /// The present table of this queue's GPU, in order of host address.
    pub fn mappings(&self) -> Vec<MappingInfo> {
        let Ok(entries) = Table::of(self).lock() else {
            return Vec::new();
        };
        let describe = |mapping: &Arc<Mapping>| MappingInfo {
            host: mapping.host.address as usize..mapping.host.bytes().end as usize,
            structured: entries.count(mapping, Counter::Structured),
            dynamic: entries.count(mapping, Counter::Dynamic),
            site: mapping.site,
            address: MirrorAddress {
                device_address: mapping.device_address(mapping.host.address),
            },
            origin: Arc::new(AssertUnwindSafe((self.clone(), Arc::downgrade(mapping)))),
        };
        entries.live().map(describe).collect()
    }
}
