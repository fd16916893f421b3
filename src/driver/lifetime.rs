//! When the driver may be called: after it starts, before exit, outside forked children, and not
//! on threads that forbid it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::Refusal;
use super::context::CONTEXTS;
use super::table::{EntryPoints, is_loaded};
use crate::base::lock;
use crate::base::sync::Gate;
use crate::{Error, ErrorKind};

/// How long exit waits for calls in flight. One may be stuck behind a kernel that never ends.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const NO_DEVICE: u32 = 100;

/// The number of GPUs, or why there is none to use.
static STARTED: OnceLock<Result<usize, Refusal>> = OnceLock::new();
/// The threads that hold a [`Permit`].
static CALLERS: Gate = Gate::new();
/// The threads that are inside [`unless_exiting`].
static COPIERS: Gate = Gate::new();
static EXIT_HOOKS: Mutex<Vec<fn()>> = Mutex::new(Vec::new());
static FORK_HOOK: OnceLock<fn()> = OnceLock::new();
/// Says that `CALLERS` is shut, from a cache line that permits do not write.
static CLOSED: AtomicBool = AtomicBool::new(false);
/// Somebody in this process, perhaps another library, had started the driver by the latest fork.
static FOUND_STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static FORBIDDEN: Cell<bool> = const { Cell::new(false) };
    static IS_COPYING: Cell<bool> = const { Cell::new(false) };
}

/// Loads and starts the driver. After `Ok`, cudarc's loader finds it too.
#[inline]
pub(crate) fn start() -> crate::Result<()> {
    ready()?;
    Ok(())
}

/// As [`start`], without allocating. Gives the number of GPUs.
#[inline]
pub(crate) fn ready() -> Result<usize, Refusal> {
    if !usable() {
        return Err(Refusal::Closed);
    }
    STARTED.get().copied().unwrap_or_else(start_now)
}

/// Racing threads all get here. Each step may be repeated, so none waits on a lock of ours.
#[cold]
fn start_now() -> Result<usize, Refusal> {
    may_call()?;
    let _reentry = forbid_on_this_thread();
    let _permit = permit().ok_or(Refusal::Closed)?;
    let outcome = EntryPoints::get().and_then(|table| {
        watch_for_fork();
        let mut count = 0;
        // SAFETY: `count` is valid for writing.
        let code = unsafe {
            match (table.init)(0) {
                0 => (table.device_count)(&mut count),
                code => code,
            }
        };
        match code {
            0 if count > 0 => Ok(count as usize),
            0 | NO_DEVICE => Err(Refusal::NoGpu),
            _ => Err(Refusal::InitFailed(code)),
        }
    });
    if outcome.is_ok() {
        watch_for_exit();
    }
    *STARTED.get_or_init(|| outcome)
}

/// The table for a question that needs no start. A child that inherited it may ask only once it
/// has started the driver itself.
#[inline]
pub(super) fn table_for_queries() -> Option<&'static EntryPoints> {
    may_call().ok()?;
    let table = EntryPoints::get().ok()?;
    match STARTED.get() {
        Some(started) => started.is_ok().then_some(table),
        None => (table.loaded_by == std::process::id()).then_some(table),
    }
}

/// Before a fork: whether anyone in this process has started the driver. This does not start it.
pub(crate) fn look_for_start() -> bool {
    // SAFETY: the count is valid for writing.
    let answers = |table: &EntryPoints| unsafe { (table.device_count)(&mut 0) } == 0;
    if !FOUND_STARTED.load(Relaxed) && is_loaded() && table_for_queries().is_some_and(answers) {
        FOUND_STARTED.store(true, Relaxed);
    }
    FOUND_STARTED.load(Relaxed)
}

/// In a forked child: keeps away from a driver that [`look_for_start`] found started.
pub(crate) fn close_if_inherited() {
    if FOUND_STARTED.load(Relaxed) {
        close_in_child();
    }
}

/// Why the driver is known to be of no use, found without calling it.
pub(crate) fn absence() -> Option<Refusal> {
    if !usable() {
        return Some(Refusal::Closed);
    }
    STARTED.get()?.err().or_else(|| CONTEXTS.standing())
}

/// Whether cuheap has started the driver, and it has a GPU.
pub(crate) fn is_started() -> bool {
    usable() && STARTED.get().is_some_and(Result::is_ok)
}

/// False once exit has begun, and in a child forked after the driver was started.
#[inline]
pub(crate) fn usable() -> bool {
    !CLOSED.load(Relaxed)
}

/// Whether this thread may call the driver now.
#[inline]
pub(crate) fn may_call() -> Result<(), Refusal> {
    match (usable(), FORBIDDEN.get()) {
        (false, _) => Err(Refusal::Closed),
        (_, true) => Err(Refusal::Forbidden),
        _ => Ok(()),
    }
}

/// Holds exit back during a short run of driver calls.
pub(crate) struct Permit(());

#[inline]
pub(crate) fn permit() -> Option<Permit> {
    (usable() && CALLERS.enter()).then(|| Permit(()))
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        CALLERS.leave();
    }
}

/// Runs `copy`, which touches memory that another thread is waiting to have back.
///
/// Once exit has begun a wait fails at once, and its caller may then free that memory. So no such
/// copy starts any more, and [`out_of_reach`] holds the error back until those under way are over.
pub(crate) fn unless_exiting<R>(copy: impl FnOnce() -> R) -> crate::Result<R> {
    struct Leave(bool);
    impl Drop for Leave {
        fn drop(&mut self) {
            IS_COPYING.set(self.0);
            COPIERS.leave();
        }
    }
    if !(usable() && COPIERS.enter()) {
        return Err(out_of_reach());
    }
    let _leave = Leave(IS_COPYING.replace(true));
    Ok(copy())
}

/// The error for a driver that is no longer usable. Once it is made, no other thread is copying.
#[cold]
pub(crate) fn out_of_reach() -> Error {
    // A thread that is itself copying would wait for itself. Its waiter is the one to hold back.
    if !usable() && !IS_COPYING.get() {
        COPIERS.shut(Some(EXIT_PATIENCE));
    }
    Error::new(
        ErrorKind::NoDriver,
        "the GPU cannot be used in a forked child or once the process is exiting",
    )
}

/// Has `hook` run at exit, while the driver is still open. The latest runs first.
pub(crate) fn at_exit(hook: fn()) {
    lock(&EXIT_HOOKS).push(hook);
}

/// Has `hook` run at each fork, before the child's memory is copied. There is one hook, and the first wins.
pub(crate) fn before_fork(hook: fn()) {
    let _ = FORK_HOOK.set(hook);
}

pub(crate) fn run_fork_hook() {
    FORK_HOOK.get().inspect(|hook| hook());
}

/// See [`forbid_on_this_thread`].
pub(crate) struct Forbidden {
    before: bool,
    on_this_thread: PhantomData<*const ()>,
}

/// While the guard lives, the heap makes no driver call on this thread.
#[must_use]
pub(crate) fn forbid_on_this_thread() -> Forbidden {
    Forbidden {
        before: FORBIDDEN.replace(true),
        on_this_thread: PhantomData,
    }
}

impl Drop for Forbidden {
    fn drop(&mut self) {
        FORBIDDEN.set(self.before);
    }
}

/// Exit handlers run newest first, so this one runs before those that the driver has set so far.
pub(super) fn watch_for_exit() {
    extern "C" fn on_exit() {
        // This is set more than once, and a forked child inherits it.
        if usable() {
            let hooks = std::mem::take(&mut *lock(&EXIT_HOOKS));
            hooks.iter().rev().for_each(|hook| hook());
            CLOSED.store(true, Relaxed);
            CALLERS.shut(Some(EXIT_PATIENCE));
        }
    }
    // SAFETY: the handler stays mapped, by `stay_loaded`.
    unsafe { libc::atexit(on_exit) };
}

extern "C" fn close_in_child() {
    CLOSED.store(true, Relaxed);
    // The child has the count of copying threads, but not the threads.
    COPIERS.reopen();
}

fn watch_for_fork() {
    stay_loaded();
    // SAFETY: the handler stays mapped, and only stores to atomics.
    unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) };
}

/// Keeps `dlclose` from unmapping a shared library that holds cuheap, whose threads and
/// destructors would outlive it.
pub(crate) fn stay_loaded() {
    // SAFETY: `dladdr` fills in `info`, and `RTLD_NOLOAD` runs no code.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(stay_loaded as *const _, &mut info) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(info.dli_fname, flags);
        }
    }
}
