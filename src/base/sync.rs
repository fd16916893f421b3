//! Waiting and locking that never allocate and that can be carried through a fork.
//!
//! The protocols are written over [`Word`], so that loom checks the very code that runs.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crossbeam::utils::Backoff;

/// Locks `mutex` even after a panic: every critical section in this crate leaves its data whole.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Polls `done`, less and less often, until it holds or `patience` has run out. Says whether it held.
pub(crate) fn wait_until(patience: Option<Duration>, mut done: impl FnMut() -> bool) -> bool {
    /// It spins and then yields for so many rounds. Then it sleeps, so that a thread of lower priority gets
    /// to run too.
    const ROUNDS_AWAKE: u64 = 24;

    let (mut began, mut round, backoff) = (None, 0, Backoff::new());
    while !done() {
        if patience.is_some_and(|most| began.get_or_insert_with(Instant::now).elapsed() >= most) {
            return false;
        }
        match round {
            ..ROUNDS_AWAKE => backoff.snooze(),
            _ => std::thread::sleep(Duration::from_micros(round.min(500))),
        }
        round += 1;
    }
    true
}

/// The time since the machine started, to some milliseconds. It costs a few nanoseconds.
#[inline]
pub(crate) fn coarse_time() -> Duration {
    read_clock(libc::CLOCK_MONOTONIC_COARSE)
}

/// The CPU time that this thread has used.
pub(crate) fn cpu_time() -> Duration {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

#[inline]
fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut now = libc::timespec::default();
    // SAFETY: `now` is valid for writing.
    unsafe { libc::clock_gettime(clock, &mut now) };
    Duration::from_secs(now.tv_sec as u64) + Duration::from_nanos(now.tv_nsec as u64)
}

/// An atomic `usize`: `std`'s, or loom's.
pub(crate) trait Word {
    fn get(&self, order: Ordering) -> usize;
    fn set(&self, value: usize, order: Ordering);
    /// Changes `old` to `new`, with `Acquire`, and says whether it did.
    fn exchange(&self, old: usize, new: usize) -> bool;
    fn change(&self, order: Ordering, new: impl Fn(usize) -> Option<usize>) -> Option<usize>;
    /// Lets others run until `done` holds.
    fn wait_until(done: impl FnMut() -> bool);
}

macro_rules! impl_word {
    ($atomic:ty, $wait_until:expr) => {
        impl Word for $atomic {
            #[inline]
            fn get(&self, order: Ordering) -> usize {
                self.load(order)
            }
            #[inline]
            fn set(&self, value: usize, order: Ordering) {
                self.store(value, order);
            }
            #[inline]
            fn exchange(&self, old: usize, new: usize) -> bool {
                self.compare_exchange(old, new, Acquire, Relaxed).is_ok()
            }
            #[inline]
            fn change(
                &self,
                order: Ordering,
                new: impl Fn(usize) -> Option<usize>,
            ) -> Option<usize> {
                self.fetch_update(order, Relaxed, new).ok()
            }
            fn wait_until(done: impl FnMut() -> bool) {
                $wait_until(done);
            }
        }
    };
}

impl_word!(AtomicUsize, |done| wait_until(None, done));
#[cfg(test)]
impl_word!(loom::sync::atomic::AtomicUsize, yield_to_loom_until);

#[cfg(test)]
fn yield_to_loom_until(mut done: impl FnMut() -> bool) {
    while !done() {
        loom::thread::yield_now();
    }
}

/// A lock for short holds. It costs one atomic operation where a mutex costs two.
pub(crate) struct Lock<T, W = AtomicUsize> {
    held: W,
    value: UnsafeCell<T>,
}

// SAFETY: the lock lends the value to one thread at a time.
unsafe impl<T: Send, W: Sync> Sync for Lock<T, W> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            held: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
        }
    }
}

impl<T, W: Word> Lock<T, W> {
    #[inline]
    pub fn lock(&self) -> Guard<'_, T, W> {
        if !self.held.exchange(0, 1) {
            self.wait();
        }
        Guard(self)
    }

    /// # Safety
    /// The calling thread, or the one that it was forked from, forgot a guard of this lock.
    pub unsafe fn resume(&self) -> Guard<'_, T, W> {
        Guard(self)
    }

    #[cold]
    fn wait(&self) {
        W::wait_until(|| self.held.get(Relaxed) == 0 && self.held.exchange(0, 1));
    }
}

/// A lock that is held across `fork`, so that the child finds what it guards in one piece.
pub(crate) trait ForkLock {
    fn hold(&self);
    /// # Safety
    /// The calling thread, or the one that it was forked from, called `hold`.
    unsafe fn release(&self);
}

impl<T> ForkLock for Lock<T> {
    fn hold(&self) {
        std::mem::forget(self.lock());
    }

    unsafe fn release(&self) {
        // SAFETY: `hold` took the lock and forgot its guard.
        drop(unsafe { self.resume() });
    }
}

pub(crate) struct Guard<'a, T, W: Word = AtomicUsize>(&'a Lock<T, W>);

impl<T, W: Word> Deref for Guard<'_, T, W> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.0.value.get() }
    }
}

impl<T, W: Word> DerefMut for Guard<'_, T, W> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T, W: Word> Drop for Guard<'_, T, W> {
    #[inline]
    fn drop(&mut self) {
        self.0.held.set(0, Release);
    }
}

/// Counts those inside, and can be shut to newcomers. The low bit says that it is shut.
pub(crate) struct Gate<W = AtomicUsize>(W);

impl Gate {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Shuts the gate, and waits until everyone has left or `patience` has run out.
    pub fn shut(&self, patience: Option<Duration>) {
        self.close();
        wait_until(patience, || self.is_empty());
    }
}

impl<W: Word> Gate<W> {
    #[inline]
    pub fn enter(&self) -> bool {
        let join = |word| (word & 1 == 0).then_some(word + 2);
        self.0.change(Acquire, join).is_some()
    }

    #[inline]
    pub fn leave(&self) {
        self.0.change(Release, |word| word.checked_sub(2));
    }

    fn close(&self) {
        self.0.change(Relaxed, |word| Some(word | 1));
    }

    fn is_empty(&self) -> bool {
        self.0.get(Acquire) <= 1
    }

    /// Opens a gate that everyone has left.
    pub fn reopen(&self) {
        self.0.set(0, Release);
    }
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicUsize;

    use super::{Gate, Lock};

    #[test]
    fn loom_lock_lends_to_one_thread_at_a_time() {
        loom::model(|| {
            let lock = Arc::new(Lock {
                held: AtomicUsize::new(0),
                value: UnsafeCell::new(0).into(),
            });
            // SAFETY: loom fails the test if two of these overlap.
            let bump = |count: &UnsafeCell<u32>| count.with_mut(|count| unsafe { *count += 1 });
            let theirs = lock.clone();
            let other = loom::thread::spawn(move || bump(&theirs.lock()));
            bump(&lock.lock());
            other.join().unwrap();
            // SAFETY: the other thread has ended.
            assert_eq!(lock.lock().with(|count| unsafe { *count }), 2);
        });
    }

    #[test]
    fn loom_nobody_is_inside_a_gate_that_was_shut() {
        loom::model(|| {
            let shared = Arc::new((Gate(AtomicUsize::new(0)), UnsafeCell::new(false)));
            let theirs = shared.clone();
            let visitor = loom::thread::spawn(move || {
                let (gate, torn_down) = &*theirs;
                if gate.enter() {
                    // SAFETY: loom fails the test if this overlaps a write.
                    assert!(!torn_down.with(|flag| unsafe { *flag }));
                    gate.leave();
                }
            });
            let (gate, torn_down) = &*shared;
            gate.close();
            while !gate.is_empty() {
                loom::thread::yield_now();
            }
            for value in [true, false] {
                // SAFETY: loom fails the test if this overlaps a read.
                torn_down.with_mut(|flag| unsafe { *flag = value });
            }
            gate.reopen();
            visitor.join().unwrap();
        });
    }
}
