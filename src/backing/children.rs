//! Tells whether forked children still have this process's mappings.
//!
//! The kernel counts the processes that have a System V segment attached. A fork adds one, and `exec`
//! or exit takes it away, whatever the child does with its descriptors. All calls here are made with
//! the list of segments locked.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

const UNMADE: i32 = -2;
/// What `shmget` gives where it is refused. Children may then be anywhere.
const UNKNOWN: i32 = -1;

/// The ids of the segments. There are few, since the whole machine has only some thousands.
static COUNTERS: [AtomicI32; 16] = [const { AtomicI32::new(UNMADE) }; 16];

/// Gives a counter for the next fork's children. If it can, it is one that no earlier child holds up.
pub(super) fn watch() -> usize {
    let is_unmade = |counter: usize| COUNTERS[counter].load(Relaxed) == UNMADE;
    let counter = (0..COUNTERS.len()).find(|&it| is_unmade(it) || are_gone(it));
    if let Some(new) = counter.filter(|&it| is_unmade(it)) {
        // SAFETY: the segment is new, and is mapped where the system chooses. Once it is marked as
        // removed it lasts only while it is attached, and Linux still answers for its id.
        let id = unsafe {
            let id = libc::shmget(libc::IPC_PRIVATE, 1, 0o600);
            let is_attached = libc::shmat(id, std::ptr::null(), libc::SHM_RDONLY) as isize != -1;
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            if is_attached { id } else { UNKNOWN }
        };
        COUNTERS[new].store(id, Relaxed);
    }
    counter.unwrap_or(COUNTERS.len() - 1)
}

/// Whether all that were forked since [`watch`] gave `counter`, and their own children, have ended or
/// called `exec`.
pub(super) fn are_gone(counter: usize) -> bool {
    // SAFETY: all zeros are a valid record, which the call only writes.
    unsafe {
        let mut record: libc::shmid_ds = std::mem::zeroed();
        libc::shmctl(COUNTERS[counter].load(Relaxed), libc::IPC_STAT, &mut record) == 0
            && record.shm_nattch == 1
            && record.shm_cpid == libc::getpid()
    }
}

/// A child keeps its parent's segments attached, and makes its own when it needs them.
pub(super) fn forget() {
    COUNTERS.iter().for_each(|id| id.store(UNMADE, Relaxed));
}
