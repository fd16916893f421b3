//! The queued work that uses one box or mirror.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use once_cell::race::OnceBox;

use super::context::Gpu;
use super::fence::Fence;
use super::fences::Fences;
use super::intervals::{Access, Intervals};
use super::loan::{Borrower, Loan, Props};
use super::stream::{self, Stream};
use crate::Result;
use crate::base::lock;
use crate::heap::Scope;

/// Past this many loans, a borrower's next one widens an earlier one, so that the list stays short.
const MOST_LOANS: usize = 64;

/// Remembers queued work by address range, so that later work waits for just what conflicts.
///
/// The owner must keep a write exclusive, from the call that orders it to the one that adds it.
/// Boxes do so by Rust's borrows, and mirrors by their locks.
#[derive(Default)]
pub(crate) struct Uses(OnceBox<Record>);

/// Made at the first use, so that a box which no queue sees stays small and quick.
#[derive(Default)]
struct Record {
    /// The strongest pending `Access`, or 0, so that the host's check is one load.
    strongest: AtomicU8,
    /// The timeline of a stream that is behind every pending write, or 0. It is odd if the stream is
    /// behind every read too. A loop on one stream then takes no lock to order its work.
    latest_user: AtomicUsize,
    /// Whether the program has had the bare address, on which it may have queued work of its own.
    is_exposed: AtomicBool,
    state: Mutex<Usage>,
}

impl Record {
    /// Brings what is read without the lock up to date with `state`, which is locked.
    #[inline]
    fn publish(&self, state: &Usage, latest_user: usize) {
        let of_loans = state.loans.iter().map(|loan| loan.access).max();
        let strongest = state.intervals.strongest().max(of_loans);
        let strongest = strongest.map_or(0, |access| state.on_host(access) as u8);
        self.strongest.store(strongest, Ordering::Release);
        self.latest_user.store(latest_user, Ordering::Release);
    }
}

#[derive(Default)]
struct Usage {
    intervals: Intervals,
    loans: Vec<Loan>,
    /// In a box, a conflicting access proves that a loan's borrow is over. A mirror can be reached
    /// through its host data while views of it are lent; this counts the bodies that have some.
    lending_bodies: usize,
    /// Whether a pending read is of values that the host can change through a shared reference.
    has_interior_mutability: bool,
}

/// Who is about to use some bytes.
#[derive(Clone, Copy)]
enum User<'a> {
    Host,
    Stream(&'a Stream),
    /// Code that borrows these bytes. Its loan may have been widened to more.
    Borrower(&'a Range<u64>),
}

impl Usage {
    /// The work that conflicts, but for that which the user's stream is behind anyway.
    #[inline]
    fn conflicts(&mut self, bytes: &Range<u64>, access: Access, by: User) -> Result<Fences> {
        let mut fences = Fences::default();
        let (access, ends_loans) = match by {
            User::Host if self.on_host(access) != access => (Access::Write, false),
            _ => (access, self.lending_bodies == 0),
        };
        if bytes.is_empty() {
            return Ok(fences);
        }
        let borrowed = match by {
            User::Borrower(borrowed) => borrowed,
            User::Host | User::Stream(_) => bytes,
        };
        self.intervals.for_each_conflict(bytes, access, |fence| {
            if !matches!(by, User::Stream(stream) if stream.is_behind(fence)) {
                fences.insert(fence);
            }
        });
        for loan in (self.loans.iter_mut()).filter(|loan| loan.conflicts(bytes, access)) {
            let fence = loan.fence()?;
            fences.insert(&fence);
            if ends_loans && loan.is_ended_by(borrowed) {
                loan.end = Some(fence);
            }
        }
        Ok(fences)
    }

    /// Forgets the loans that are over, and that have ended or that a write to `written` came after.
    #[inline]
    fn prune_loans(&mut self, written: Option<&Range<u64>>) {
        self.loans.retain(|loan| {
            let covers =
                |all: &Range<u64>| all.start <= loan.bytes.start && loan.bytes.end <= all.end;
            !(loan.end.as_ref()).is_some_and(|end| end.has_passed() || written.is_some_and(covers))
        });
    }

    fn on_host(&self, access: Access) -> Access {
        match self.has_interior_mutability {
            true => Access::Write,
            false => access,
        }
    }
}

/// All the work that may still use memory which has been dropped.
#[derive(Default)]
pub(crate) struct Outstanding {
    pub(super) fences: Fences,
    /// The GPUs on whose default or per-thread streams it has work that no fence stands for yet.
    pub(super) unfenced: Vec<&'static Gpu>,
}

impl Outstanding {
    pub(crate) fn is_empty(&self) -> bool {
        self.fences.is_empty() && self.unfenced.is_empty()
    }

    /// Gives the unfenced work fences. That could ruin a capture which begins at this very moment,
    /// so it is for the program's own threads to do.
    pub(super) fn fence_the_rest(&mut self) -> Result<()> {
        while let Some(gpu) = self.unfenced.last() {
            let fence = stream::fence_foreign(gpu, Stream::DEFAULT)?;
            fence.iter().for_each(|fence| self.fences.insert(fence));
            self.unfenced.pop();
        }
        Ok(())
    }
}

impl From<&Fence> for Outstanding {
    fn from(fence: &Fence) -> Self {
        let mut work = Self::default();
        work.fences.insert(fence);
        work
    }
}

impl Uses {
    /// Whether nothing was ever recorded, so that it owns no memory.
    #[inline]
    pub(crate) fn is_blank(&self) -> bool {
        self.0.get().is_none()
    }

    /// Notes that the program has the bare address.
    pub(crate) fn note_exposed(&self) {
        let _own = Scope::for_own_state();
        self.record().is_exposed.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        (self.0.get()).is_some_and(|record| record.is_exposed.load(Ordering::Relaxed))
    }

    /// Whether some remembered work may conflict with `access`.
    #[inline]
    pub(crate) fn may_conflict(&self, access: Access) -> bool {
        let strongest = |record: &Record| record.strongest.load(Ordering::Acquire);
        self.0.get().map_or(0, strongest) + access as u8 > Access::Write as u8
    }

    /// Puts later work on `stream`, whose context must be current, behind the conflicting work.
    #[inline]
    pub(super) fn order(&self, stream: &Stream, bytes: Range<u64>, access: Access) -> Result<()> {
        if !self.may_conflict(access) {
            return Ok(());
        }
        let latest = self.record().latest_user.load(Ordering::Acquire);
        if Some(latest & !1) == stream.timeline_id() && (access == Access::Read || latest & 1 != 0)
        {
            return Ok(());
        }
        let fences = lock(&self.record().state).conflicts(&bytes, access, User::Stream(stream))?;
        (fences.iter()).try_for_each(|fence| fence.hold_back(stream.raw()))
    }

    /// Remembers `fence`, whose work must have been ordered after what it conflicts with.
    #[inline]
    pub(crate) fn add(&self, bytes: Range<u64>, access: Access, fence: &Fence) {
        if bytes.is_empty() {
            return;
        }
        let record = self.record();
        let mut state = lock(&record.state);
        if !state.loans.is_empty() {
            state.prune_loans((access == Access::Write).then_some(&bytes));
        }
        state.intervals.add(bytes.clone(), access, fence);
        // Where these bytes are all that is in use, this work came after all that conflicts with it.
        let is_alone = state.loans.is_empty() && state.intervals.lies_within(&bytes);
        let user = fence.timeline_id().filter(|_| is_alone);
        record.publish(
            &state,
            user.map_or(0, |id| id | usize::from(access == Access::Write)),
        );
    }

    /// Makes the host's reads wait for the reads that are pending, as its writes do. It is for values
    /// that may hold atomics or cells.
    pub(crate) fn guard_interior_mutability(&self) {
        self.edit(|state| state.has_interior_mutability = true);
    }

    /// Puts the borrower's stream behind the conflicting work, and remembers that it will use `bytes`.
    /// None if it was capturing a graph.
    ///
    /// The props stay in place until a conflicting access, which ends the caller's borrow first.
    pub(super) fn lend(
        &self,
        bytes: Range<u64>,
        access: Access,
        borrower: Borrower,
    ) -> Result<Option<&Props>> {
        let _bound = borrower.gpu.bind()?;
        self.note_exposed();
        if borrower.ruin_capture()? {
            return Ok(None);
        }
        self.wait_for_host_work(&bytes, access);
        let props = self.edit(|state| {
            let is_crowded = state.loans.len() >= MOST_LOANS;
            let renewed = state.loans.iter().rposition(|loan| {
                let is_alike = loan.borrower.is(&borrower) && loan.access == access;
                is_alike && loan.end.is_none() && (is_crowded || loan.bytes == bytes)
            });
            let old = renewed.map_or(&bytes, |index| &state.loans[index].bytes);
            let (borrowed, bytes) = (&bytes, old.start.min(bytes.start)..old.end.max(bytes.end));

            // Renewing a loan orders the new work after the old, so it is set aside as no conflict.
            let mut loan = renewed.map(|index| state.loans.remove(index));
            let lent =
                (state.conflicts(&bytes, access, User::Borrower(borrowed))).and_then(|fences| {
                    (fences.iter()).try_for_each(|fence| fence.hold_back(borrower.stream()))?;
                    match &mut loan {
                        Some(loan) => loan.renew(borrowed, borrower),
                        None => {
                            Loan::new(bytes.clone(), access, borrower).map(|new| loan = Some(new))
                        }
                    }
                });
            if is_crowded {
                let ends = state.loans.iter().filter_map(|loan| loan.end.as_ref());
                ends.for_each(|end| drop(end.poll()));
            }
            state.prune_loans((lent.is_ok() && access == Access::Write).then_some(&bytes));
            state.loans.extend(loan);
            lent.map(|()| state.loans.last().map(|loan| Arc::as_ptr(&loan.props)))
        })?;
        // SAFETY: `prune_loans` drops a loan only once it has an end, and only an access that
        // conflicts with it gives it one. Such an access cannot overlap the borrow that the caller
        // holds, except in a mirror, whose loans get no end while it has a lending body.
        Ok(props.map(|props| unsafe { &*props }))
    }

    /// Waits for the conflicting work that no stream can wait for, without the lock, which the users of
    /// other bytes need. A failure stays on record.
    fn wait_for_host_work(&self, bytes: &Range<u64>, access: Access) {
        let mut on_host = Fences::default();
        if self.may_conflict(access) {
            let state = lock(&self.record().state);
            state.intervals.for_each_conflict(bytes, access, |fence| {
                if !fence.is_event() {
                    on_host.insert(fence);
                }
            });
        }
        let _ = on_host.wait();
    }

    /// Keeps loans from being taken for over, until the guard drops.
    pub(crate) fn keep_loans_open(&self) -> impl Drop + use<'_> {
        struct Open<'a>(&'a Uses);
        impl Drop for Open<'_> {
            fn drop(&mut self) {
                self.0.edit(|state| state.lending_bodies -= 1);
            }
        }
        self.edit(|state| state.lending_bodies += 1);
        Open(self)
    }

    /// Waits until the host may touch `bytes`.
    #[inline]
    pub(crate) fn wait(&self, bytes: Range<u64>, access: Access) -> Result<()> {
        match self.may_conflict(access) {
            true => self.ask(bytes, access, Fences::wait),
            false => Ok(()),
        }
    }

    /// Whether the host may touch `bytes` now.
    pub(crate) fn is_free(&self, bytes: Range<u64>, access: Access) -> Result<bool> {
        match self.may_conflict(access) {
            true => self.ask(bytes, access, Fences::poll),
            false => Ok(true),
        }
    }

    /// Applies `ask` to the work that conflicts with the host, and then forgets what has ended.
    #[cold]
    fn ask<R>(
        &self,
        bytes: Range<u64>,
        access: Access,
        ask: impl FnOnce(&Fences) -> Result<R>,
    ) -> Result<R> {
        let fences = self.edit(|state| state.conflicts(&bytes, access, User::Host))?;
        let answer = ask(&fences);
        self.edit(|state| {
            state.intervals.prune(bytes, Fence::has_passed);
            state.prune_loans(None);
            state.has_interior_mutability &=
                state.intervals.strongest().is_some() || !state.loans.is_empty();
        });
        answer
    }

    /// The uses of a part of the memory that gets an owner of its own.
    pub(crate) fn of_part(&self, bytes: Range<u64>) -> Self {
        let part = Self::default();
        if let Some(record) = self.0.get() {
            let whole = lock(&record.state);
            let overlaps = |loan: &&Loan| loan.conflicts(&bytes, Access::Write);
            part.edit(|state| {
                state.intervals = whole.intervals.of_part(&bytes);
                state.loans = whole.loans.iter().filter(overlaps).cloned().collect();
                state.has_interior_mutability = whole.has_interior_mutability;
            });
        }
        part
    }

    /// Takes the work that may still be running. No driver call.
    pub(crate) fn take(&mut self) -> Outstanding {
        let mut work = Outstanding::default();
        if let Some(record) = std::mem::take(&mut self.0).get() {
            let state = lock(&record.state);
            let mut keep = |fence: &Fence| work.fences.insert(fence);
            (state.intervals).for_each_conflict(&(0..u64::MAX), Access::Write, &mut keep);
            for loan in &state.loans {
                match loan.known_fence() {
                    Some(fence) => keep(&fence),
                    None => work.unfenced.push(loan.borrower.gpu),
                }
            }
        }
        work
    }

    fn record(&self) -> &Record {
        self.0.get_or_init(Box::default)
    }

    #[inline]
    fn edit<R>(&self, change: impl FnOnce(&mut Usage) -> R) -> R {
        let record = self.record();
        let mut state = lock(&record.state);
        let value = change(&mut state);
        record.publish(&state, 0);
        value
    }
}
