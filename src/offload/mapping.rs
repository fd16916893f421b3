//! One host range, its mirror on a GPU, and the copies between the two.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

use super::host_range::{Face, HostRange};
use super::range_set::RangeSet;
use super::{Site, fault};
use crate::Result;
use crate::buffer::{DeviceMemory, Region};
use crate::heap::Watch;
use crate::order::{Access, Fence, Stream, Work, lock};
use crate::transfer::{Call, Direction, End, Run, Shape, Timing};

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
    streak: Streak,
}

/// The latest kernels, while they keep to one part of the mirror and one stream, whose order then
/// does all that is needed. The mirror's `Uses` hears of them before any other work is ordered.
#[derive(Default)]
struct Streak {
    part: Range<u64>,
    write: Option<Fence>,
    /// Later than `write`.
    read: Option<Fence>,
}

impl Streak {
    /// Whether a kernel on `stream` is already behind all the work that it conflicts with.
    fn covers(&self, stream: &Stream, part: &HostRange, access: Access) -> bool {
        let read = self.read.as_ref().filter(|_| access == Access::Read);
        let ordered = self.write.as_ref().or(read);
        self.part == part.bytes() && ordered.is_some_and(|fence| fence.is_on(stream))
    }
}

impl Mapping {
    /// A mapping that nobody holds, with a mirror that nothing has written.
    pub(super) fn new(call: &Call, host: HostRange) -> Result<Self> {
        Ok(Self {
            host,
            site: call.site(),
            counts: Default::default(),
            watch: OnceLock::new(),
            mirror: DeviceMemory::new::<u8>(call.stream(), host.size)?,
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
        self.mirror.bytes().start + (host - self.host.start)
    }

    /// The mirror of `part`, which must lie within the mapping, as bytes.
    pub(super) fn region(&self, part: &HostRange) -> Region<'_> {
        (self.mirror).region::<u8>((part.start - self.host.start) as usize, part.size)
    }

    /// A mirror starts at an aligned address, wherever its host range does.
    pub(super) fn require_aligned(&self, site: Site, part: &HostRange, align: usize) -> Result<()> {
        match self.device_address(part.start) & (align as u64 - 1) {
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

    /// Locks the state for work on `part` that is ordered by the mirror's `Uses`.
    pub(super) fn lock(&self, part: &HostRange) -> MutexGuard<'_, State> {
        let mut state = self.lock_when(|claimed| overlap(claimed, &part.bytes()));
        self.end_streak(&mut state.streak);
        state
    }

    /// Puts a kernel that is about to use `part` behind the work that it conflicts with.
    #[inline]
    pub(super) fn order_kernel(
        &self,
        state: &mut State,
        stream: &Stream,
        part: &HostRange,
        access: Access,
    ) -> Result<()> {
        if state.streak.covers(stream, part, access) {
            return Ok(());
        }
        self.end_streak(&mut state.streak);
        let region = self.region(part);
        region.uses.order(stream, region.bytes(), access)
    }

    /// Remembers a kernel. `state` has stayed locked since it was ordered.
    #[inline]
    pub(super) fn record_kernel(
        &self,
        state: &mut State,
        part: &HostRange,
        access: Access,
        fence: Fence,
    ) {
        if state.streak.part != part.bytes() {
            self.end_streak(&mut state.streak);
            state.streak.part = part.bytes();
        }
        match access {
            Access::Read => state.streak.read = Some(fence),
            Access::Write => {
                (state.streak.write, state.streak.read) = (Some(fence), None);
                self.note_result(state, part);
            }
        }
    }

    fn end_streak(&self, Streak { part, write, read }: &mut Streak) {
        for (access, fence) in [(Access::Write, write.take()), (Access::Read, read.take())] {
            if let Some(fence) = fence {
                let bytes = self.device_address(part.start)..self.device_address(part.end);
                (self.region(&self.host).uses).add(bytes, access, Work::Fenced(fence));
            }
        }
    }

    #[inline]
    pub(super) fn require_written(
        &self,
        state: &State,
        site: Site,
        part: &HostRange,
    ) -> Result<()> {
        match state.first_gap(part) {
            None => Ok(()),
            Some(gap) => Err(fault::never_written(site, gap, self)),
        }
    }

    /// Notes that work on the GPU writes all of `part`.
    #[inline]
    pub(super) fn note_result(&self, state: &mut State, part: &HostRange) {
        state.is_ahead_of_host = true;
        if !state.is_full {
            self.note_written(state, &Face::whole(*part));
        }
    }

    fn note_written(&self, state: &mut State, face: &Face) {
        if state.first_gap(&face.span).is_some() {
            face.rows().for_each(|row| state.written.insert(row));
            state.is_full = state.first_gap(&self.host).is_none();
        }
    }

    /// Keeps other threads off the mirror of `face`, which must lie within the mapping.
    pub(super) fn claim(&self, face: Face) -> Claim<'_> {
        self.lock(&face.span).claimed.push(face.span.bytes());
        Claim {
            mapping: self,
            face,
        }
    }

    /// Copies the mirror of `face` to the host. Where nothing has written the mirror, the host keeps
    /// its values; if that is everywhere, it is an error.
    ///
    /// # Safety
    /// `face` is borrowed exclusively until the copy has ended.
    pub(super) unsafe fn download(
        &self,
        call: &Call,
        face: &Face,
        timing: Timing,
    ) -> Result<Fence> {
        let span = &face.span;
        let state = self.lock(span);
        let shape = if state.first_gap(span).is_none() {
            face.shape(self.device_address(span.start), Direction::Down)
        } else {
            let written = face.rows().flat_map(|row| state.written.within(row));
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
        let mirror = End::region(self.region(span), Access::Read);
        // SAFETY: by the caller's promise.
        let fence = unsafe { copy(call, &mirror, &span.as_end(Access::Write), shape, timing) }?;
        lock(&self.state).is_ahead_of_host &= size < self.host.size;
        Ok(fence)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.end_streak(&mut lock(&self.state).streak);
    }
}

impl State {
    #[inline]
    pub(super) fn first_gap(&self, part: &HostRange) -> Option<Range<u64>> {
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

/// The sole right to fill a face of a mirror.
pub(super) struct Claim<'a> {
    mapping: &'a Mapping,
    face: Face,
}

impl Claim<'_> {
    /// # Safety
    /// The face is borrowed until the copy has ended.
    pub(super) unsafe fn upload(self, call: &Call, timing: Timing) -> Result<Fence> {
        let host = self.face.span.as_end(Access::Read);
        let mirror = End::region(self.mapping.region(&self.face.span), Access::Write);
        let shape = self.face.shape(mirror.address, Direction::Up);
        // SAFETY: by the caller's promise.
        unsafe { copy(call, &host, &mirror, shape, timing) }.inspect(|_| self.note_written())
    }

    /// Writes zeros wherever nothing else has written.
    pub(super) fn fill_with_zeros(self, call: &Call) -> Result<()> {
        self.clear_unwritten(call).inspect(|()| self.note_written())
    }

    /// As [`fill_with_zeros`](Self::fill_with_zeros), but the zeros do not count as written.
    pub(super) fn clear_unwritten(&self, call: &Call) -> Result<()> {
        let first_gap = |part: &HostRange| lock(&self.mapping.state).first_gap(part);
        let mut rest = self.face.span;
        while let Some(gap) = first_gap(&rest) {
            let mirror = self.mapping.region(&rest.part(gap.clone()));
            call.fill_with_zeros(&End::region(mirror, Access::Write), Timing::Queued)?;
            rest = rest.part(gap.end..rest.bytes().end);
        }
        Ok(())
    }

    fn note_written(&self) {
        (self.mapping).note_written(&mut lock(&self.mapping.state), &self.face);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let span = self.face.span.bytes();
        (lock(&self.mapping.state).claimed).retain(|claimed| *claimed != span);
        self.mapping.claim_ended.notify_all();
    }
}

pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// # Safety
/// As for [`Call::queue_copy`].
pub(super) unsafe fn copy(
    call: &Call,
    src: &End,
    dst: &End,
    shape: Shape,
    timing: Timing,
) -> Result<Fence> {
    // SAFETY: by the caller's promise.
    unsafe {
        match timing {
            Timing::Blocking => call.copy(src, dst, shape).map(|()| Fence::passed()),
            Timing::Queued => call.queue_copy(src, dst, shape),
        }
    }
}
