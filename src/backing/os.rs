//! Mappings, straight from the system. memmap2 cannot place or move a mapping.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;

use crate::config::machine::page_size;
use crate::driver::Refusal;
use crate::registry::CHUNK;

pub(super) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const MOVE_TO: c_int = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;

/// A mapping that starts on a chunk, and is unmapped on drop unless it is kept.
pub(super) struct OsMapping(Range<usize>);

impl OsMapping {
    /// Zeroed private memory, on huge pages where the system gives them.
    pub fn anonymous(len: usize) -> Result<Self, Refusal> {
        let mapping = Self::new(len, READ_WRITE, ANONYMOUS, -1)?;
        mapping.advise(libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// `len` is a multiple of the system's page size.
    pub fn new(len: usize, access: c_int, flags: c_int, file: c_int) -> Result<Self, Refusal> {
        let map = |at: usize, len, protection, flags, file| {
            // SAFETY: the only fixed address passed here is inside our own reservation.
            match unsafe { libc::mmap(at as *mut c_void, len, protection, flags, file, 0) } {
                libc::MAP_FAILED => Err(Refusal::system("mmap")),
                start => Ok(start as usize),
            }
        };
        let padded = len.saturating_add(CHUNK);
        let start = map(0, padded, libc::PROT_NONE, ANONYMOUS, -1)?;
        let base = start.next_multiple_of(CHUNK);
        drop((Self(start..base), Self(base + len..start + padded)));
        let mapping = Self(base..base + len);
        map(base, len, access, flags | libc::MAP_FIXED, file)?;
        Ok(mapping)
    }

    /// A second view of the pages of this mapping, which is shared.
    pub fn duplicate(&self) -> Result<Self, Refusal> {
        let (from, len) = (self.0.start as *mut c_void, self.0.len());
        let view = Self::new(len, libc::PROT_NONE, ANONYMOUS, -1)?;
        // SAFETY: with an old length of 0 nothing is unmapped but the target, which is ours and unused.
        match unsafe { libc::mremap(from, 0, len, MOVE_TO, view.0.start) } {
            libc::MAP_FAILED => Err(Refusal::system("mremap")),
            _ => Ok(view),
        }
    }

    /// Takes back a mapping that was kept.
    ///
    /// # Safety
    /// Nothing else owns or uses it.
    pub unsafe fn adopt(base: usize, len: usize) -> Self {
        Self(base..base + len)
    }

    pub fn range(&self) -> Range<usize> {
        self.0.clone()
    }

    pub fn keep(self) -> usize {
        std::mem::ManuallyDrop::new(self).0.start
    }

    /// Gives a hint that changes no byte.
    pub fn advise(&self, hint: c_int) {
        // SAFETY: the range is ours.
        unsafe { libc::madvise(self.0.start as *mut c_void, self.0.len(), hint) };
    }

    /// Makes it readable and writable without faulting any page in, and says whether it could.
    pub fn open_up(&self) -> bool {
        let (start, len) = (self.0.start as *mut c_void, self.0.len());
        // SAFETY: the range is ours, and neither call changes a byte.
        unsafe { libc::munlock(start, len) == 0 && libc::mprotect(start, len, READ_WRITE) == 0 }
    }

    /// Moves the mapping to `base`, in one step, in place of whatever is there. The error is the
    /// mapping, where it was.
    ///
    /// # Safety
    /// What is there is ours and holds the same bytes, or nothing is there.
    pub unsafe fn move_to(self, base: usize) -> Result<(), Self> {
        let (from, len) = (self.0.start as *mut c_void, self.0.len());
        // SAFETY: the mapping is ours to move, and whoever uses `base` finds the same bytes there.
        if unsafe { libc::mremap(from, len, len, MOVE_TO, base) } == libc::MAP_FAILED {
            return Err(self);
        }
        self.keep();
        Ok(())
    }
}

impl Drop for OsMapping {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the range is ours, and nothing uses it any more.
            unsafe { libc::munmap(self.0.start as *mut c_void, self.0.len()) };
        }
    }
}

/// The limit that `ulimit -v` sets.
pub(crate) fn address_space() -> usize {
    limit_on(libc::RLIMIT_AS as _)
}

pub(super) fn limit_on(resource: c_int) -> usize {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    limit.rlim_cur as usize
}

/// Gives the pages of `range` back to the system, after which it reads as zeros.
///
/// # Safety
/// The range is in a plain segment, and its bytes are not needed.
pub(crate) unsafe fn purge(range: Range<usize>) {
    let page = page_size();
    let start = range.start.next_multiple_of(page).min(range.end);
    let end = (range.end / page * page).max(start);
    // SAFETY: all three parts lie within the range, which is mapped and whose bytes nobody needs.
    unsafe {
        // The kernel refuses for pages that the program has locked.
        if libc::madvise(start as *mut c_void, end - start, libc::MADV_DONTNEED) != 0 {
            (start as *mut u8).write_bytes(0, end - start);
        }
        (range.start as *mut u8).write_bytes(0, start - range.start);
        (end as *mut u8).write_bytes(0, range.end - end);
    }
}

/// Makes any access to `range` fault, and keeps other mappings out of it.
///
/// # Safety
/// The range is ours, and its bytes are not needed.
pub(super) unsafe fn wall_off(range: Range<usize>) {
    let (start, flags) = (range.start as *mut c_void, ANONYMOUS | libc::MAP_FIXED);
    // SAFETY: this replaces only the range, which the caller gives up.
    unsafe { libc::mmap(start, range.len(), libc::PROT_NONE, flags, -1, 0) };
}

/// Whether `addr` is on the calling thread's stack.
pub(crate) fn is_stack(addr: usize) -> bool {
    let (mut attributes, mut low, mut len) = (MaybeUninit::uninit(), null_mut(), 0);
    // SAFETY: `attributes` is read and destroyed only once it has been filled in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    addr.wrapping_sub(low as usize) < len
}
