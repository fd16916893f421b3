//! Starts cuheap's own threads.
//!
//! They block every signal, so that a program's handlers run on its own threads, and may use
//! all the process's CPUs, whichever thread starts them. They come straight from libc, because
//! `std`'s threads allocate, and the allocator starts some.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, null_mut};
use std::time::Duration;

use super::process::{self, Affinity, PerProcess};

/// What a thread is called, and what it runs.
pub(crate) struct Task<F = fn()>(pub &'static CStr, pub F);

type Main = extern "C" fn(*mut c_void) -> *mut c_void;

/// # Safety
/// `main` may use `argument` until the thread ends.
unsafe fn start(main: Main, argument: *const c_void) -> Option<libc::pthread_t> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let mut thread = MaybeUninit::uninit();
    // SAFETY: each out-parameter is written before it is read. The thread inherits the mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let code = libc::pthread_create(thread.as_mut_ptr(), ptr::null(), main, argument as _);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
        (code == 0).then(|| thread.assume_init())
    }
}

fn run(Task(name, body): Task<impl FnOnce()>) -> *mut c_void {
    // SAFETY: the name is a C string, of which the kernel keeps 15 bytes.
    unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
    Affinity::of_process().inspect(Affinity::apply_to_this_thread);
    // The panic hook has reported a panic by now, and unwinding into libc would abort.
    process::as_our_thread(|| drop(catch_unwind(AssertUnwindSafe(body))));
    null_mut()
}

/// A process ends with its last thread, and ours must not put that off. So one of them looks out for
/// the end of the program's last, and then does what libc would have done.
fn end_with_the_program() {
    static STARTED: PerProcess = PerProcess::new();
    static LOOKOUT: Task = Task(c"cuheap-exit", || {
        while process::program_threads() != Some(0) {
            std::thread::sleep(Duration::from_secs(1));
        }
        let mut none = MaybeUninit::uninit();
        // SAFETY: the set is written before it is read, and no thread of the program's is left to
        // exit at the same time. A signal that found no thread to take it is delivered first.
        unsafe {
            libc::sigemptyset(none.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, none.as_ptr(), null_mut());
            libc::exit(0);
        }
    });
    if STARTED.change(|_| 1) == 0 && !spawn_static(&LOOKOUT) {
        STARTED.change(|_| 0);
    }
}

/// Runs `body` on a thread that nobody joins, and that does not keep the process alive. If none can
/// start, it drops `body` and gives false.
pub(crate) fn spawn<F: FnOnce() + Send + 'static>(name: &'static CStr, body: F) -> bool {
    extern "C" fn main<F: FnOnce()>(task: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` gave this box up to the thread.
        run(*unsafe { Box::from_raw(task.cast::<Task<F>>()) })
    }
    end_with_the_program();
    let task = Box::into_raw(Box::new(Task(name, body)));
    // SAFETY: the box goes to the thread if one starts, and is taken back only if none does.
    unsafe {
        let thread = start(main::<F>, task.cast());
        match thread {
            Some(thread) => _ = libc::pthread_detach(thread),
            None => drop(Box::from_raw(task)),
        }
        thread.is_some()
    }
}

/// As [`spawn`], without allocating. The task must end by itself once the program's threads have.
pub(crate) fn spawn_static(task: &'static Task) -> bool {
    extern "C" fn main(task: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn_static` passes a `&'static Task`.
        let &Task(name, body) = unsafe { &*task.cast::<Task>() };
        run(Task(name, body))
    }
    // SAFETY: the task lives for good, and a thread that has just started is joinable.
    unsafe {
        let thread = start(main, ptr::from_ref(task).cast());
        thread.map(|thread| libc::pthread_detach(thread)).is_some()
    }
}

/// The most threads that [`run_on_several`] uses.
pub(crate) const SEVERAL_MAX: usize = 16;

/// Runs `task` here and on up to `threads - 1` new threads, and waits for them. It does not allocate.
pub(crate) fn run_on_several<F: Fn() + Sync>(threads: usize, task: &Task<F>) {
    extern "C" fn main<F: Fn()>(task: *mut c_void) -> *mut c_void {
        // SAFETY: `run_on_several` joins this thread before its borrow of the task ends.
        let Task(name, body) = unsafe { &*task.cast::<Task<F>>() };
        run(Task(name, body))
    }
    let helpers: [_; SEVERAL_MAX - 1] = std::array::from_fn(|index| {
        // SAFETY: the task is `Sync`, and the thread is joined below even if the task panics.
        (index + 1 < threads).then(|| unsafe { start(main::<F>, ptr::from_ref(task).cast()) })?
    });
    let _ = catch_unwind(AssertUnwindSafe(&task.1));
    for helper in helpers.into_iter().flatten() {
        // SAFETY: each thread is joinable, and is joined once.
        unsafe { libc::pthread_join(helper, null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_thread_has_its_name_and_takes_no_signals() {
        let (send, receive) = std::sync::mpsc::channel();
        let status = || std::fs::read_to_string("/proc/thread-self/status").unwrap();
        assert!(super::spawn(c"cuheap-probe", move || send
            .send(status())
            .unwrap()));
        let status = receive.recv().unwrap();
        assert!(status.contains("Name:\tcuheap-probe") && status.contains("SigBlk:\tffff"));
    }

    #[test]
    fn a_thread_may_use_more_cpus_than_the_one_that_starts_it() {
        let cpus = || std::thread::available_parallelism().unwrap();
        let (all, (send, receive)) = (cpus(), std::sync::mpsc::channel());
        // SAFETY: an all-zero set is valid, and the call is given its size.
        unsafe {
            let mut one = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
        }
        super::spawn(c"cuheap-probe", move || send.send(cpus()).unwrap());
        assert_eq!(receive.recv(), Ok(all));
    }
}
