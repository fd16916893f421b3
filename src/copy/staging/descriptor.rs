//! The program's descriptor of a file, and second ones that are opened in another way.

use std::fs::{File, OpenOptions};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::AsRawFd;

/// The flags that `file` was opened with.
pub(super) fn flags(file: &File) -> libc::c_int {
    // SAFETY: this only reads the descriptor's flags.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) }
}

/// A second descriptor of a file.
///
/// Closing any descriptor of a file releases the process's `fcntl` locks on it. So a locked file gets
/// none, and one whose file has been locked meanwhile is left open.
pub(super) struct Reopened(ManuallyDrop<File>);

impl Reopened {
    pub(super) fn new(file: &File, options: &OpenOptions) -> Option<Self> {
        let open = || options.open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let file = is_unlocked(file).then(open)?.ok()?;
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
        if is_unlocked(self) {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

fn is_unlocked(file: &File) -> bool {
    // SAFETY: all zeros are a valid `flock`, which covers the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    // Unlike `F_GETLK`, this command sees the process's own locks.
    // SAFETY: it writes only to `lock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) };
    status == 0 && i32::from(lock.l_type) == libc::F_UNLCK
}
