//! Forks, and what they do to pages that a device holds.

use std::io::Read;
use std::os::fd::AsRawFd;

/// Runs `body` in a forked child while the parent runs `meanwhile`; the child's verdict must be true.
#[track_caller]
pub fn forked(body: impl FnOnce() -> bool, meanwhile: impl FnOnce()) {
    assert_eq!(wait_status_of(body, meanwhile), 0);
}

/// As [`forked`], but gives the child's status.
pub fn wait_status_of(body: impl FnOnce() -> bool, meanwhile: impl FnOnce()) -> i32 {
    let mut status = -1;
    // SAFETY: the child takes no lock but the heap's, and leaves without clean-up.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!body()).into()),
            child => {
                meanwhile();
                assert_eq!(libc::waitpid(child, &mut status, 0), child);
            }
        }
    }
    status
}

/// Whether a device that held the page of `byte` through a fork sees the parent's next write.
///
/// A pipe holds a spliced page as older drivers hold a pinned one: a fork does not copy it.
pub fn page_survives_a_fork(byte: &mut u8) -> bool {
    let (mut from_page, to_page) = std::io::pipe().unwrap();
    let (mut child_waits, let_child_go) = std::io::pipe().unwrap();
    let (byte, mut seen) = (std::ptr::from_mut(byte), [0]);
    let part = libc::iovec {
        iov_base: byte.cast(),
        iov_len: 1,
    };
    // SAFETY: the byte is borrowed exclusively until the pipe has been read.
    let write = |value| unsafe { byte.write_volatile(value) };
    write(1);
    // SAFETY: `part` describes that byte.
    let spliced = unsafe { libc::vmsplice(to_page.as_raw_fd(), &part, 1, 0) };
    assert_eq!(spliced, 1);
    forked(
        || child_waits.read_exact(&mut [0]).is_ok(),
        || {
            write(2);
            std::io::Write::write_all(&mut &let_child_go, &[0]).unwrap();
        },
    );
    from_page.read_exact(&mut seen).unwrap();
    seen == [2]
}
