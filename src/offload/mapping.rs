//! One host range, its mirror on a GPU, and the copies between the two.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

use super::section::{HostRange, Section};
use super::{Site, fault};
use crate::Result;
use crate::base::RangeSet;
use crate::base::lock;
use crate::copy::{Direction, Queue, Run, Shape, Timing};
use crate::gpu::{Access, ByteRange, Call, DeviceMemory, Fence, Uses};
use crate::heap::Watch;

pub(super) struct Mapping {
    /// A key. It is never dereferenced: every copy brings a borrow of its own.
    pub(super) host: HostRange,
    pub(super) site: Site,
    /// Indexed by `Counter`, and changed only under the table's lock.
    pub(super) counts: [AtomicUsize; 2],
    /// Set by the first `enter`. Any other holder keeps the host data alive.
    pub(super) watch: OnceLock<Watch>,
    mirror: DeviceMemory,
    state: Mutex<State>,
    claim_ended: Condvar,
}

/// What a mirror holds, in host addresses. A launch locks it from ordering to recording.
#[derive(Default)]
pub(super) struct State {
    written: RangeSet,
    /// Whether `written` is the whole mapping.
    is_full: bool,
    /// Whether kernels have written results since the last download of the whole.
    is_ahead_of_host: bool,
    /// Being uploaded. An upload needs only a shared borrow, so Rust does not make it exclusive.
    claimed: Vec<Range<u64>>,
}

impl Mapping {
    /// A mapping that nobody holds, with a mirror that nothing has written.
    pub(super) fn new(queue: &Queue, call: &Call, host: HostRange) -> Result<Self> {
        Ok(Self {
            host,
            site: call.site(),
            counts: Default::default(),
            watch: OnceLock::new(),
            mirror: DeviceMemory::new::<u8>(queue.home(), host.size)?,
            state: Mutex::default(),
            claim_ended: Condvar::new(),
        })
    }

    pub(super) fn is_stale(&self) -> bool {
        self.watch.get().is_some_and(|watch| !watch.is_live())
    }

    pub(super) fn is_ahead_of_host(&self) -> bool {
        lock(&self.state).is_ahead_of_host
    }

    pub(super) fn device_address(&self, host: u64) -> u64 {
        self.mirror.bytes().start + (host - self.host.address)
    }

    /// The mirror of `part`, which must lie within the mapping, for the same access.
    #[inline]
    pub(super) fn mirror_of(&self, part: &ByteRange) -> ByteRange<'_> {
        let offset = (part.address - self.host.address) as usize;
        ByteRange {
            len: part.len,
            access: part.access,
            ..self.mirror.range::<u8>(offset, part.size)
        }
    }

    pub(super) fn uses(&self) -> &Uses {
        self.mirror.uses()
    }

    /// A mirror starts at an aligned address, wherever its host range does.
    pub(super) fn require_aligned(&self, site: Site, part: &ByteRange, align: usize) -> Result<()> {
        match self.device_address(part.address) & (align as u64 - 1) {
            0 => Ok(()),
            _ => Err(fault::misaligned(site, part, align, self)),
        }
    }

    /// Locks the state, once no upload has a claim on a range that `is_used`.
    pub(super) fn lock_when(&self, is_used: impl Fn(&Range<u64>) -> bool) -> MutexGuard<'_, State> {
        let is_claimed = |state: &mut State| state.claimed.iter().any(&is_used);
        let state = self.claim_ended.wait_while(lock(&self.state), is_claimed);
        state.unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`lock_when`](Self::lock_when), if that would not wait.
    #[inline]
    pub(super) fn try_lock_when(
        &self,
        is_used: impl Fn(&Range<u64>) -> bool,
    ) -> Option<MutexGuard<'_, State>> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        (!state.claimed.iter().any(is_used)).then_some(state)
    }

    /// Locks the state, once no upload has a claim on any of `part`.
    pub(super) fn lock(&self, part: &ByteRange) -> MutexGuard<'_, State> {
        self.lock_when(|claimed| overlap(claimed, &part.bytes()))
    }

    #[inline]
    pub(super) fn require_written(
        &self,
        state: &State,
        site: Site,
        part: &ByteRange,
    ) -> Result<()> {
        match state.first_gap(part) {
            None => Ok(()),
            Some(gap) => Err(fault::never_written(site, gap, self)),
        }
    }

    /// Notes that work on the GPU writes all of `part`.
    #[inline]
    pub(super) fn note_result(&self, state: &mut State, part: &ByteRange) {
        state.is_ahead_of_host = true;
        if !state.is_full {
            self.note_written(state, &Section::whole(self.host.at(part.bytes())));
        }
    }

    fn note_written(&self, state: &mut State, section: &Section) {
        if state.first_gap(&section.span).is_some() {
            section.rows().for_each(|row| state.written.insert(row));
            state.is_full = state.first_gap(&self.host).is_none();
        }
    }

    /// Keeps other threads off the mirror of `section`, which must lie within the mapping.
    pub(super) fn claim(&self, section: Section) -> Claim<'_> {
        self.lock(&section.span).claimed.push(section.span.bytes());
        Claim {
            mapping: self,
            section,
        }
    }

    /// Copies the mirror of `section` to the host. Where nothing has written the mirror, the host keeps
    /// its values; if that is everywhere, it is an error.
    ///
    /// # Safety
    /// `section` is borrowed exclusively until the copy has ended.
    pub(super) unsafe fn download(
        &self,
        queue: &Queue,
        call: &Call,
        section: &Section,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        let span = &section.span;
        let state = self.lock(span);
        let shape = if state.first_gap(span).is_none() {
            section.shape(self.device_address(span.address), Direction::Down)
        } else {
            let written = section.rows().flat_map(|row| state.written.within(row));
            let runs = written.map(|part| Run {
                src: self.device_address(part.start),
                dst: part.start,
                len: (part.end - part.start) as usize,
            });
            Shape::of_runs(runs.collect())
        };
        drop(state);
        let size = shape.size();
        if size == 0 {
            return Err(fault::never_written(call.site(), span.bytes(), self));
        }
        let ends = [self.mirror_of(span), span.with(Access::Write)];
        // SAFETY: the shape lies within the section and its mirror, and the caller keeps the section.
        let fence = unsafe { queue.copy_shape(call, ends, shape, timing) }?;
        lock(&self.state).is_ahead_of_host &= size < self.host.size;
        Ok(fence)
    }
}

impl State {
    #[inline]
    pub(super) fn first_gap(&self, part: &ByteRange) -> Option<Range<u64>> {
        if self.is_full {
            None
        } else {
            self.written.first_gap(part.bytes())
        }
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the mapping of {} from {}", self.host, self.site)
    }
}

/// The sole right to fill a section of a mirror.
pub(super) struct Claim<'a> {
    mapping: &'a Mapping,
    section: Section,
}

impl Claim<'_> {
    /// # Safety
    /// The section is borrowed until the copy has ended.
    pub(super) unsafe fn upload(
        self,
        queue: &Queue,
        call: &Call,
        timing: Timing,
    ) -> Result<Option<Fence>> {
        let host = self.section.span;
        let mirror = self.mapping.mirror_of(&host).with(Access::Write);
        let shape = self.section.shape(mirror.address, Direction::Up);
        // SAFETY: the shape joins the section to its mirror, and the caller keeps the section.
        unsafe { queue.copy_shape(call, [host, mirror], shape, timing) }
            .inspect(|_| self.note_written())
    }

    /// Writes zeros wherever nothing else has written.
    pub(super) fn fill_with_zeros(self, call: &Call) -> Result<()> {
        self.clear_unwritten(call).inspect(|()| self.note_written())
    }

    /// As [`fill_with_zeros`](Self::fill_with_zeros), but the zeros do not count as written.
    pub(super) fn clear_unwritten(&self, call: &Call) -> Result<()> {
        let first_gap = |part: &ByteRange| lock(&self.mapping.state).first_gap(part);
        let mut rest = self.section.span;
        while let Some(gap) = first_gap(&rest) {
            let mirror = self.mapping.mirror_of(&rest.at(gap.clone()));
            call.fill_with_zeros(mirror.with(Access::Write))?;
            rest = rest.at(gap.end..rest.bytes().end);
        }
        Ok(())
    }

    fn note_written(&self) {
        (self.mapping).note_written(&mut lock(&self.mapping.state), &self.section);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let span = self.section.span.bytes();
        (lock(&self.mapping.state).claimed).retain(|claimed| *claimed != span);
        self.mapping.claim_ended.notify_all();
    }
}

pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
