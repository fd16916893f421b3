//! Registrations of the program's own buffers, which other threads' copies may be using too.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

use super::release::{self, DROPPED_BYTES};
use super::segment::KeptShared;
use super::{limit, pinned};
use crate::base::sync::Gate;
use crate::base::{Kind, lock, wait_until};
use crate::config::machine;
use crate::driver::{self, Refusal, Session};

type DroppedBuffer = Option<Box<dyn Send>>;
type ByEnd = BTreeMap<usize, Arc<Registration>>;

pub(super) struct Registration {
    pub range: Range<usize>,
    /// What kernels use for `range.start`.
    pub on_device: u64,
    writable: bool,
    /// The copies that hold a lease. It is shut while the range is, or is being, unregistered.
    pub users: Gate,
    /// The buffer, once the program has dropped it. The lock is held while that is unpinned.
    dropped: Mutex<DroppedBuffer>,
    _pages: Option<KeptShared>,
}

static REGISTERED: RwLock<ByEnd> = RwLock::new(BTreeMap::new());
/// Says that `REGISTERED` is not empty, so that most programs' copies never lock it.
static ANY: AtomicBool = AtomicBool::new(false);
/// The threads that are registering or unregistering. A fork that has to do the same shuts it.
static CHANGING: Gate = Gate::new();
static SUSPENDED: AtomicBool = AtomicBool::new(false);

/// `None` if there are none. That includes a forked child, where the lock may be held for good.
#[inline]
fn registered() -> Option<RwLockReadGuard<'static, ByEnd>> {
    let any = ANY.load(Acquire) && driver::usable();
    any.then(|| REGISTERED.read().unwrap_or_else(PoisonError::into_inner))
}

fn edit(change: impl FnOnce(&mut ByEnd)) {
    let mut all = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    release::without_waiting(|| change(&mut all));
    ANY.store(!all.is_empty(), Release);
}

/// The lowest registration that has any of `range`.
#[inline]
pub(super) fn first_in(range: Range<usize>) -> Option<Arc<Registration>> {
    let all = registered()?;
    let (_, next) = (all.range((Bound::Excluded(range.start), Bound::Unbounded))).next()?;
    (next.range.start < range.end).then(|| next.clone())
}

fn each_in(mut range: Range<usize>) -> impl Iterator<Item = Arc<Registration>> {
    std::iter::from_fn(move || {
        first_in(range.clone()).inspect(|found| range.start = found.range.end)
    })
}

fn between_forks<T>(change: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
    driver::may_call()?;
    wait_until(None, || CHANGING.enter());
    let outcome = change();
    CHANGING.leave();
    outcome
}

impl Registration {
    /// # Safety
    /// `range` stays mapped to the same pages until the registration has been unpinned.
    pub unsafe fn new(range: Range<usize>, writable: bool) -> Result<Arc<Self>, Refusal> {
        // A buffer that was dropped may share its bytes with this one, and is still registered.
        for old in each_in(range.clone()) {
            let dropped = lock(&old.dropped);
            if dropped.is_some() && old.range == range && old.writable == writable {
                old.let_go(dropped);
                return Ok(old.clone());
            }
            drop(dropped);
            old.unpin_if_dropped()?;
        }
        between_forks(|| {
            let (session, len) = (Session::open()?, range.len());
            let _pages = KeptShared::at(range.start);
            // SAFETY: the caller keeps the pages mapped until `unpin` has succeeded.
            let register = || unsafe { session.register(range.start, len, writable) };
            let on_device = pinned::within_limit(len, register)?;
            drop(session);
            let (users, dropped) = (Gate::new(), Mutex::new(None));
            let this = Arc::new(Self {
                range,
                on_device,
                writable,
                users,
                dropped,
                _pages,
            });
            edit(|all| drop(all.insert(this.range.end, this.clone())));
            Ok(this)
        })
    }

    /// Ends the registration, which waits for running kernels. After an error it is as it was.
    pub fn unpin(&self) -> Result<(), Refusal> {
        let unpinned = between_forks(|| {
            self.suspend()?;
            // Another thread may have registered the same bytes by now.
            let is_this = |entry: &Arc<Self>| std::ptr::eq(&**entry, self);
            edit(|all| {
                if all.get(&self.range.end).is_some_and(is_this) {
                    all.remove(&self.range.end);
                }
            });
            Ok(())
        });
        match unpinned {
            // A forked child has no registrations, and at exit no more work starts.
            Ok(()) | Err(Refusal::Closed) => limit::refund(Kind::Pinned, self.range.len()),
            Err(refusal) => return Err(refusal),
        }
        Ok(())
    }

    /// Turns new copies away, waits for the others, and unregisters the range.
    fn suspend(&self) -> Result<(), Refusal> {
        let len = self.range.len();
        release::blocking(len, || self.users.shut(None));
        // SAFETY: work that names the buffer borrows or owns it, and all other work held a lease.
        unsafe { pinned::unregister(self.range.start, len) }.inspect_err(|_| self.users.reopen())
    }

    /// Keeps `owner`, which holds the memory, until that has been unpinned or pinned again.
    pub fn leave_with(&self, owner: Box<dyn Send>) {
        DROPPED_BYTES.fetch_add(self.range.len(), Relaxed);
        *lock(&self.dropped) = Some(owner);
    }

    /// Drops the buffer that was left, with no lock held, since its destructor is the program's.
    fn let_go(&self, mut dropped: MutexGuard<DroppedBuffer>) {
        let owner = dropped.take();
        drop(dropped);
        DROPPED_BYTES.fetch_sub(self.range.len(), Relaxed);
        owner.into_iter().for_each(release::drop_owner);
    }

    fn unpin_if_dropped(&self) -> Result<(), Refusal> {
        let dropped = lock(&self.dropped);
        if dropped.is_some() {
            self.unpin()?;
            self.let_go(dropped);
        }
        Ok(())
    }
}

/// Unpins the buffers that were dropped. One that the driver refuses is kept for the next time.
pub(super) fn unpin_dropped() {
    each_in(0..usize::MAX).for_each(|registration| _ = registration.unpin_if_dropped());
}

/// Before a fork, unregisters the buffers that the fork could take from the GPU.
///
/// A fork makes private pages copy-on-write, so the parent's next write moves it to a new page and
/// the GPU keeps the old one. Linux from 5.12 prevents that by copying pinned pages at once, and
/// drivers from 525 (CUDA 12) pin in the way that it recognises. A read-only buffer keeps its bytes
/// on either page.
pub(super) fn suspend_for_fork() {
    let fork_copies_pins = || machine::kernel() >= (5, 12) && driver::version() >= Some(12000);
    if registered().is_some() && !fork_copies_pins() {
        CHANGING.shut(None);
        SUSPENDED.store(true, Relaxed);
        each_in(0..usize::MAX)
            .filter(|each| each.writable)
            .for_each(|each| _ = each.suspend());
    }
}

/// In the parent, undoes [`suspend_for_fork`]. A buffer that the driver refuses stays pageable.
pub(super) fn resume_after_fork() {
    if SUSPENDED.swap(false, Relaxed) {
        for each in each_in(0..usize::MAX).filter(|each| each.writable) {
            let (start, len) = (each.range.start, each.range.len());
            // SAFETY: the range's owner keeps it mapped until `unpin`, which `CHANGING` holds back.
            let again = Session::open().and_then(|it| unsafe { it.register(start, len, true) });
            if again == Ok(each.on_device) {
                each.users.reopen();
            }
        }
        CHANGING.reopen();
    }
}
