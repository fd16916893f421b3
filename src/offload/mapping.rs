//! One host range, and its mirror on a GPU.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

use super::mirror::{MirrorMemory, MirrorState};
use super::section::HostRange;
use super::shadow::Shadow;
use super::{Site, fault};
use crate::Result;
use crate::base::lock;
use crate::gpu::{Access, ByteRange, Uses};
use crate::heap::Watch;

pub(super) struct Mapping {
    /// A key. It is never dereferenced: every copy and comparison brings a borrow of its own.
    pub(super) host: HostRange,
    pub(super) site: Site,
    /// Indexed by `Counter`, and changed only under the table's lock.
    pub(super) counts: [AtomicUsize; 2],
    /// Set by the first `enter`. Any other holder keeps the host data alive.
    pub(super) watch: OnceLock<Watch>,
    pub(super) mirror: MirrorMemory,
    pub(super) state: Mutex<MirrorState>,
    pub(super) filling_ended: Condvar,
    /// Whether the program has the mirror's bare address, through which it may write at any time.
    is_exposed: AtomicBool,
    /// Its lock is taken last.
    shadow: Option<Arc<Mutex<Shadow>>>,
}

impl Mapping {
    /// A mapping that nobody holds, with a mirror that nothing has written.
    pub(super) fn new(
        site: Site,
        host: HostRange,
        mirror: MirrorMemory,
        is_compared: bool,
    ) -> Self {
        let shadow = is_compared.then(|| Shadow::new(&host)).flatten();
        Self {
            host,
            site,
            counts: Default::default(),
            watch: OnceLock::new(),
            mirror,
            state: Mutex::default(),
            filling_ended: Condvar::new(),
            is_exposed: AtomicBool::new(false),
            shadow: shadow.map(|shadow| Arc::new(Mutex::new(shadow))),
        }
    }

    /// What stands for this mapping, which is stale, once its mirror has been freed.
    pub(super) fn without_mirror(&self) -> Self {
        Self {
            watch: self.watch.clone(),
            ..Self::new(self.site, self.host, MirrorMemory::Freed, false)
        }
    }

    #[inline]
    pub(super) fn is_stale(&self) -> bool {
        self.watch.get().is_some_and(|watch| !watch.is_live())
    }

    pub(super) fn has_results(&self) -> bool {
        !lock(&self.state).results().is_empty()
    }

    pub(super) fn is_exposed(&self) -> bool {
        self.is_exposed.load(Relaxed)
    }

    pub(super) fn note_exposed(&self) {
        self.is_exposed.store(true, Relaxed);
        if !matches!(self.mirror, MirrorMemory::Freed) {
            self.uses().note_exposed();
        }
    }

    /// The parts of `part` that the GPU may have written since the last copy.
    pub(super) fn possible_results(&self, part: &ByteRange) -> Vec<Range<u64>> {
        let mut state = self.lock(part);
        match self.is_exposed() {
            true => state.written().within(part.bytes()).collect(),
            false => state.results().within(part.bytes()).collect(),
        }
    }

    #[inline]
    pub(super) fn device_address(&self, host: u64) -> u64 {
        let offset = (host - self.host.address) as usize;
        self.mirror.range(offset, 0).address
    }

    /// The mirror of `part`, which must lie within the mapping, for the same access.
    #[inline]
    pub(super) fn mirror_of(&self, part: &ByteRange) -> ByteRange<'_> {
        let offset = (part.address - self.host.address) as usize;
        ByteRange {
            len: part.len,
            access: part.access,
            ..self.mirror.range(offset, part.size)
        }
    }

    pub(super) fn uses(&self) -> &Uses {
        (self.mirror.range(0, 0).uses()).expect("device memory tracks its uses")
    }

    /// A mirror starts at an aligned address, wherever its host range does.
    pub(super) fn require_aligned(&self, site: Site, part: &ByteRange, align: usize) -> Result<()> {
        match self.device_address(part.address) & (align as u64 - 1) {
            0 => Ok(()),
            _ => Err(fault::misaligned(site, part, align, self)),
        }
    }

    /// Locks the state, once no upload is filling a range that `is_used`.
    pub(super) fn lock_when(
        &self,
        is_used: impl Fn(&Range<u64>) -> bool,
    ) -> MutexGuard<'_, MirrorState> {
        let is_busy = |state: &mut MirrorState| state.being_filled.iter().any(&is_used);
        let state = self.filling_ended.wait_while(lock(&self.state), is_busy);
        state.unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`lock_when`](Self::lock_when), if that would not wait.
    #[inline]
    pub(super) fn try_lock_when(
        &self,
        is_used: impl Fn(&Range<u64>) -> bool,
    ) -> Option<MutexGuard<'_, MirrorState>> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        (!state.being_filled.iter().any(is_used)).then_some(state)
    }

    /// Locks the state, once no upload is filling any of `part`.
    pub(super) fn lock(&self, part: &ByteRange) -> MutexGuard<'_, MirrorState> {
        self.lock_when(|filled| overlap(filled, &part.bytes()))
    }

    /// None where host and mirror are not compared. After a write that cuheap did not see, an
    /// earlier change by the host would be no mistake.
    #[inline]
    pub(super) fn shadow(&self) -> Option<&Arc<Mutex<Shadow>>> {
        self.shadow.as_ref().filter(|_| !self.is_exposed())
    }

    /// Refuses a read of the mirror of `part` if it lacks values, or the host's have changed.
    ///
    /// # Safety
    /// `part` is borrowed.
    #[inline]
    pub(super) unsafe fn require_readable(
        &self,
        state: &MirrorState,
        site: Site,
        part: &ByteRange,
    ) -> Result<()> {
        if let Some(gap) = state.first_gap(part) {
            return Err(fault::never_written(site, gap, self));
        }
        match self.shadow() {
            // SAFETY: the caller has borrowed the part.
            Some(shadow) => unsafe { self.require_unchanged(shadow, site, part) },
            None => Ok(()),
        }
    }

    /// # Safety
    /// `part` is borrowed.
    #[cold]
    unsafe fn require_unchanged(
        &self,
        shadow: &Mutex<Shadow>,
        site: Site,
        part: &ByteRange,
    ) -> Result<()> {
        if may_be_written(part) {
            return Ok(());
        }
        // SAFETY: the part is borrowed and its box has no write queued. A download forgets its
        // bytes until it has ended.
        let change = unsafe { lock(shadow).first_change(part.bytes()) };
        change.map_or(Ok(()), |at| Err(fault::old_mirror(site, part, at, self)))
    }

    /// Notes that work on the GPU overwrites `part`, so that what the host did before is moot.
    ///
    /// # Safety
    /// `part` is borrowed, and nothing writes it but work that its tracker knows of.
    #[inline]
    pub(super) unsafe fn note_overwritten(&self, part: &ByteRange) {
        match self.shadow() {
            Some(shadow) if may_be_written(part) => lock(shadow).forget(part.bytes()),
            // SAFETY: the part is borrowed, and its tracker knows of no write.
            Some(shadow) => unsafe { lock(shadow).record(part.bytes()) },
            None => {}
        }
    }
}

/// Whether `part` lies in a box that queued work may be writing. A comparison must not wait for that.
pub(super) fn may_be_written(part: &ByteRange) -> bool {
    part.with(Access::Read).may_be_in_use()
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the mapping of {} from {}", self.host, self.site)
    }
}

pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
