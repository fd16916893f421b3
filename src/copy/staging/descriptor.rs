//! The program's descriptor of a file, and second ones that are opened in another way.

use std::fs::{File, OpenOptions};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::{io, process};

/// The flags that `file` was opened with.
pub(super) fn flags(file: &File) -> libc::c_int {
    // SAFETY: this only reads the descriptor's flags.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) }
}

/// A second descriptor of a file.
///
/// Closing any descriptor of a file releases the process's `fcntl` locks on it, and opening one breaks
/// a lease. So a file that has either gets none, and one that the process has locked meanwhile stays open.
pub(super) struct Reopened(ManuallyDrop<File>);

impl Reopened {
    pub(super) fn new(file: &File, options: &OpenOptions) -> Option<Self> {
        // SAFETY: this only reads the state of the lease.
        let lease = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) };
        let is_free = lease == libc::F_UNLCK && matches!(lock_holder(file), Ok(None));
        let open = || options.open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let file = is_free.then(open)?.ok()?;
        Some(Self(ManuallyDrop::new(file)))
    }
}

impl Deref for Reopened {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for Reopened {
    fn drop(&mut self) {
        if !lock_holder(self).is_ok_and(|holder| holder == Some(process::id() as libc::pid_t)) {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// A process that has a lock on the file, or -1 for a lock that belongs to another open file. Of several,
/// the kernel tells only one.
fn lock_holder(file: &File) -> io::Result<Option<libc::pid_t>> {
    // SAFETY: all zeros are a valid `flock`, which covers the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    // Unlike `F_GETLK`, this command sees the process's own locks.
    // SAFETY: it writes only to `lock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) } {
        0 => Ok((i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid)),
        _ => Err(io::Error::last_os_error()),
    }
}
