//! The unified address space: which ranges the driver knows, and where their bytes really are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::device::Slab;
use super::managed::ManagedState;
use super::mapping::{Mapping, is_mapped};
use super::placement::Placement;
use crate::abi::{Memory, Usage};
use crate::context::{self, Context};
use crate::error::{Error, Result, require};
use crate::faults::violation;
use crate::state::{self, Handle};
use crate::sync::Mutex;

/// Pages that the driver owns.
pub struct Pages {
    /// The addresses that the program is given.
    pub front: Mapping,
    /// Where the bytes are, if the CPU may be shut out of `front`.
    pub back: Option<Mapping>,
}

impl Pages {
    fn bytes(&self) -> &Mapping {
        self.back.as_ref().unwrap_or(&self.front)
    }
}

/// One allocation or registration.
pub struct Region {
    pub memory: Memory,
    pub start: usize,
    pub len: usize,
    pub gpu: usize,
    /// The context that takes it along when destroyed, or the pool that it came from.
    pub owner: Handle,
    pub read_only: bool,
    /// Those that `cuMemHostAlloc` was given.
    pub host_flags: u32,
    /// `None` for a registration, whose pages are the program's.
    pub pages: Option<Arc<Pages>>,
    /// Unfinished operations that name it.
    pub queued: AtomicUsize,
}

impl Region {
    pub fn new(memory: Memory, context: &Context, start: usize, len: usize) -> Self {
        let (gpu, owner) = (context.gpu, context.handle);
        Self {
            memory,
            start,
            len,
            gpu,
            owner,
            read_only: false,
            host_flags: 0,
            pages: None,
            queued: 0.into(),
        }
    }

    /// Dirty memory at `offset` in the driver's own pages.
    pub fn fresh(
        memory: Memory,
        context: &Context,
        pages: Arc<Pages>,
        offset: usize,
        len: usize,
    ) -> Self {
        let start = pages.front.start() + offset;
        let region = Self {
            pages: Some(pages),
            ..Self::new(memory, context, start, len)
        };
        region.dirty();
        region
    }

    pub fn dirty(&self) {
        if let Some(pages) = &self.pages {
            pages
                .bytes()
                .dirty(self.start - pages.front.start(), self.len);
        }
    }

    pub fn is_host(&self) -> bool {
        matches!(self.memory, Memory::HostAllocated | Memory::Registered)
    }

    /// Where the simulator finds a range that starts in this region, if the access is allowed.
    pub fn resolve(&self, address: usize, len: usize, write: bool) -> Option<usize> {
        let allowed = len <= self.start + self.len - address && !(write && self.read_only);
        allowed.then(|| match &self.pages {
            Some(pages) => pages.bytes().start() + (address - pages.front.start()),
            None => address,
        })
    }

    /// Hardware would go on using the old pages of a registration that was unmapped.
    pub fn check_mapped(&self) -> Result {
        if self.memory == Memory::Registered && !is_mapped(self.start, self.len) {
            violation("memory was unmapped while registered", self.start);
            return Err(Error::ILLEGAL_ADDRESS);
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct AddressSpace {
    /// By start, and disjoint. It includes the freed blocks that pools keep.
    regions: BTreeMap<usize, Arc<Region>>,
    /// By [`Memory`].
    usage: [Usage; 4],
    /// Device bytes taken, by GPU.
    pub(super) taken: BTreeMap<usize, usize>,
    pub(super) slab: Option<Slab>,
    pub(super) managed: ManagedState,
    pub placement: Placement,
}

impl AddressSpace {
    pub fn find(&self, address: usize) -> Option<&Arc<Region>> {
        self.overlapping(address, 1)
    }

    pub(super) fn overlapping(&self, address: usize, len: usize) -> Option<&Arc<Region>> {
        let (_, last) = self
            .regions
            .range(..address.saturating_add(len))
            .next_back()?;
        (last.start + last.len > address).then_some(last)
    }

    pub(super) fn starting_at(&self, address: usize) -> Option<Arc<Region>> {
        self.regions.get(&address).cloned()
    }

    pub(super) fn insert(&mut self, region: Region) -> Arc<Region> {
        let region = Arc::new(region);
        self.count_allocation(&region);
        self.regions.insert(region.start, region.clone());
        region
    }

    /// Takes a region out of the address space. Its free is counted separately.
    pub(super) fn forget(&mut self, region: &Region) {
        self.regions.remove(&region.start);
        if region.memory == Memory::Managed {
            self.managed.forget(region);
            self.placement.forget(region);
        }
        if region.memory == Memory::Device {
            *self.taken.entry(region.gpu).or_default() -= region.len;
        }
    }

    fn remove(&mut self, region: &Region) {
        self.count_free(region);
        self.forget(region);
    }

    pub fn remove_owned_by(&mut self, context: Handle) {
        let owned = self
            .regions
            .values()
            .filter(|region| region.owner == context);
        for region in owned.cloned().collect::<Vec<_>>() {
            self.remove(&region);
        }
    }

    pub(super) fn count_allocation(&mut self, region: &Region) {
        let usage = &mut self.usage[region.memory as usize];
        usage.bytes += region.len;
        usage.peak_bytes = usage.peak_bytes.max(usage.bytes);
        usage.live += 1;
        usage.total += 1;
    }

    pub(super) fn count_free(&mut self, region: &Region) {
        let usage = &mut self.usage[region.memory as usize];
        usage.bytes -= region.len;
        usage.live -= 1;
    }

    pub fn usage(&self, memory: Memory) -> Usage {
        self.usage[memory as usize]
    }
}

/// The context for a call that allocates or frees at once, which a capture may forbid.
pub(super) fn allocating_context() -> Result<Arc<Context>> {
    let mut driver = state::lock();
    let context = driver.current()?;
    driver.check_safe_during_capture()?;
    Ok(context)
}

/// Held by a release for as long as it waits for the GPU.
static RELEASING: Mutex<()> = Mutex::new(());

/// Holds a launch or a registration up while another thread releases memory, as the driver does.
pub fn wait_for_releases() {
    drop(RELEASING.lock());
}

/// Waits for the GPU, as the driver does before it takes memory back. It does not promise to, so
/// relying on that is a violation.
pub(super) fn await_release(region: &Region, context: &Context) -> Result {
    if region.queued.load(SeqCst) > 0 {
        violation("memory was released under queued work", region.start);
    }
    let _releasing = RELEASING.lock();
    context::drain(context.handle);
    if region.owner != context.handle {
        context::drain(region.owner);
    }
    context.health()
}

/// Frees or unregisters the region at `address`, which must be of one of the given sorts.
pub(super) fn release(address: usize, sorts: &[Memory], context: &Context) -> Result {
    let region = state::lock().memory.starting_at(address);
    let region = region.filter(|region| sorts.contains(&region.memory));
    let region = region.ok_or(Error::INVALID_VALUE)?;
    await_release(&region, context)?;
    // The violation is on record, and the registration goes all the same.
    _ = region.check_mapped();
    let mut driver = state::lock();
    require(
        driver.memory.starting_at(address).is_some(),
        Error::INVALID_VALUE,
    )?;
    driver.memory.remove(&region);
    // The last reference unmaps the pages, which is slow.
    drop(driver);
    Ok(())
}
