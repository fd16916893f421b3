//! Mappings, straight from the system. memmap2 cannot place or move a mapping.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;

use crate::config::machine::{huge_page_size, page_size};
use crate::driver::Refusal;
use crate::registry::CHUNK;

pub(super) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const MOVE_TO: c_int = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
const MREMAP_DONTUNMAP: c_int = 4;
/// In Linux from 6.1; an older kernel refuses it.
const MADV_COLLAPSE: c_int = 25;
/// In Linux from 5.14; an older kernel refuses it.
pub(super) const MADV_POPULATE_WRITE: c_int = 23;

/// A chunk, or a huge page where that is larger and `len` bytes hold one.
pub(super) fn alignment_for(len: usize) -> usize {
    match huge_page_size() {
        size if size <= len => size.max(CHUNK),
        _ => CHUNK,
    }
}

/// A mapping that starts on a chunk, and is unmapped on drop unless it is kept.
pub(super) struct OsMapping(Range<usize>);

impl OsMapping {
    /// Zeroed private memory, on huge pages where the system gives them.
    pub fn dense(len: usize) -> Result<Self, Refusal> {
        Self::new(len, READ_WRITE, ANONYMOUS, -1).inspect(|it| it.advise(libc::MADV_HUGEPAGE))
    }

    /// Zeroed private memory, on small pages.
    pub fn sparse(len: usize) -> Result<Self, Refusal> {
        Self::new(len, READ_WRITE, ANONYMOUS, -1).inspect(|it| it.advise(libc::MADV_NOHUGEPAGE))
    }

    /// As [`sparse`](Self::sparse), at `base` if nothing is in the way.
    pub fn sparse_at(base: usize, len: usize) -> Option<Self> {
        // SAFETY: without `MAP_FIXED` the address is only a hint, and no mapping is replaced.
        let start = unsafe { libc::mmap(base as *mut c_void, len, READ_WRITE, ANONYMOUS, -1, 0) };
        let mapping =
            (start != libc::MAP_FAILED).then(|| Self(start.addr()..start.addr() + len))?;
        mapping.advise(libc::MADV_NOHUGEPAGE);
        (mapping.0.start == base).then_some(mapping)
    }

    /// Addresses with no memory.
    pub fn reserve(len: usize) -> Result<Self, Refusal> {
        Self::new(len, libc::PROT_NONE, ANONYMOUS, -1)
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
        let align = alignment_for(len);
        let padded = len.saturating_add(align);
        let start = map(0, padded, libc::PROT_NONE, ANONYMOUS, -1)?;
        let base = start.next_multiple_of(align);
        drop((Self(start..base), Self(base + len..start + padded)));
        let mapping = Self(base..base + len);
        map(base, len, access, flags | libc::MAP_FIXED, file)?;
        Ok(mapping)
    }

    /// A second view of the pages of a shared mapping.
    pub fn duplicate(shared: Range<usize>) -> Result<Self, Refusal> {
        // SAFETY: with an old length of 0, the old mapping does not change.
        unsafe { Self::remap(shared, 0, MOVE_TO) }
    }

    /// A second mapping like a private one, which takes that one's own pages. Linux can do this from 5.13.
    ///
    /// # Safety
    /// The mapping is ours, and its bytes are not needed.
    pub unsafe fn duplicate_private(private: Range<usize>) -> Result<Self, Refusal> {
        // SAFETY: the old mapping stays in place, and the caller gives up its bytes.
        unsafe { Self::remap(private.clone(), private.len(), MOVE_TO | MREMAP_DONTUNMAP) }
    }

    /// # Safety
    /// The caller allows what `old_len` and `flags` do to `old`.
    unsafe fn remap(old: Range<usize>, old_len: usize, flags: c_int) -> Result<Self, Refusal> {
        let (from, view) = (old.start as *mut c_void, Self::reserve(old.len())?);
        // SAFETY: the target is ours and unused, and the caller answers for the source.
        match unsafe { libc::mremap(from, old_len, old.len(), flags, view.0.start) } {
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
    pub fn advise(&self, advice: c_int) {
        hint(self.range(), advice);
    }

    /// Makes it readable and writable without faulting any page in, and says whether it could.
    pub fn open_up(&self) -> bool {
        let (start, len) = (self.0.start as *mut c_void, self.0.len());
        self.advise(libc::MADV_DODUMP);
        // SAFETY: the range is ours, and neither call changes a byte.
        unsafe { libc::munlock(start, len) == 0 && libc::mprotect(start, len, READ_WRITE) == 0 }
    }

    /// Makes a private mapping inaccessible and drops its pages, and says whether it could.
    pub fn close_up(&mut self) -> bool {
        let (start, len) = (self.0.start as *mut c_void, self.0.len());
        self.advise(libc::MADV_DONTDUMP);
        // SAFETY: the range is ours, and is not borrowed.
        unsafe {
            libc::mprotect(start, len, libc::PROT_NONE) == 0
                && libc::munlock(start, len) == 0
                && discard(self.range(), libc::MADV_DONTNEED)
        }
    }

    /// Moves the mapping to `base`, in one step, in place of whatever is there. The error is the
    /// mapping, where it was.
    ///
    /// # Safety
    /// What is there is ours, and holds the same bytes or none that are needed. Or nothing is there.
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

pub(super) fn limit_on(resource: c_int) -> usize {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    limit.rlim_cur as usize
}

/// Gives `advice`, which changes no byte, and says whether the kernel took it.
pub(super) fn hint(range: Range<usize>, advice: c_int) -> bool {
    debug_assert!(![libc::MADV_DONTNEED, libc::MADV_REMOVE, libc::MADV_FREE].contains(&advice));
    // SAFETY: no byte changes, and the kernel checks the range.
    unsafe { libc::madvise(range.start as *mut c_void, range.len(), advice) == 0 }
}

/// Moves `range` to huge pages, and says whether it could. A page that another thread is faulting in
/// makes the kernel ask for another try.
pub(super) fn collapse(range: Range<usize>) -> bool {
    let may_retry = || std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN);
    hint(range.clone(), MADV_COLLAPSE) || may_retry() && hint(range, MADV_COLLAPSE)
}

/// The system's pages that lie wholly in `range`. If there are none, it is an empty part of `range`.
pub(crate) fn pages_within(range: Range<usize>) -> Range<usize> {
    let page = page_size();
    let start = range.start.next_multiple_of(page).min(range.end);
    start..(range.end / page * page).max(start)
}

/// Gives whole pages back by `MADV_DONTNEED` if they are private, or by `MADV_REMOVE` if they are
/// shared. It fails for pages that the program has locked.
///
/// # Safety
/// The range is ours, and its bytes are not needed.
pub(super) unsafe fn discard(pages: Range<usize>, advice: c_int) -> bool {
    // SAFETY: only the range changes, which the caller gives up.
    unsafe { libc::madvise(pages.start as *mut c_void, pages.len(), advice) == 0 }
}

/// As [`discard`], for any range, and with zeros written wherever no page goes back.
///
/// # Safety
/// The range is ours and writable, and its bytes are not needed.
pub(super) unsafe fn purge(range: Range<usize>, advice: c_int) {
    let Range { start, end } = pages_within(range.clone());
    // SAFETY: all three parts lie within the range, which is mapped and whose bytes nobody needs.
    unsafe {
        if start < end && !discard(start..end, advice) {
            (start as *mut u8).write_bytes(0, end - start);
        }
        (range.start as *mut u8).write_bytes(0, start - range.start);
        (end as *mut u8).write_bytes(0, range.end - end);
    }
}

/// Each page that holds any of `range`, and whether it is resident, if the kernel says.
pub(super) fn residence(range: Range<usize>) -> impl Iterator<Item = (usize, Option<bool>)> {
    const BATCH: usize = 512;
    let page = page_size();
    let batches = (range.start / page * page..range.end).step_by(BATCH * page);
    batches.flat_map(move |start| {
        let (len, mut states) = ((range.end - start).min(BATCH * page), [0u8; BATCH]);
        // SAFETY: there is a byte for each page, and the kernel checks the range.
        let is_known =
            unsafe { libc::mincore(start as *mut c_void, len, states.as_mut_ptr()) } == 0;
        (start..start + len)
            .step_by(page)
            .zip(states.map(|it| is_known.then_some(it & 1 != 0)))
    })
}

/// Whether seven eighths of the pages of `range` are resident.
pub(crate) fn is_dense(range: Range<usize>) -> bool {
    let may_miss = range.len() / page_size() / 8;
    let mut missing = residence(range).filter(|&(_, is_resident)| is_resident != Some(true));
    missing.nth(may_miss).is_none()
}

/// Whether a page that is not resident may still hold bytes.
pub(super) fn has_swap() -> bool {
    // SAFETY: all zeros are a valid record, which the call only writes.
    unsafe {
        let mut record: libc::sysinfo = std::mem::zeroed();
        libc::sysinfo(&mut record) != 0 || record.totalswap > 0
    }
}

/// # Safety
/// The range is readable, and is not empty.
pub(crate) unsafe fn is_zero(range: Range<usize>) -> bool {
    let first = range.start as *const c_void;
    // SAFETY: both comparisons stay in the range. libc's, since Rust may count the bytes as uninitialised.
    unsafe {
        libc::memcmp(first, [0u8].as_ptr().cast(), 1) == 0
            && libc::memcmp(first, first.byte_add(1), range.len() - 1) == 0
    }
}

/// Has every thread of the process pass a memory fence, and says whether the kernel could (Linux 4.14).
pub(crate) fn fence_all_threads() -> bool {
    // SAFETY: the call takes no pointer.
    let call = |command: c_int| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) } == 0;
    let fence = || call(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    fence() || call(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) && fence()
}

/// Makes any access to `range` fault, and keeps other mappings out of it. Says whether it could.
///
/// # Safety
/// The range is ours, and its bytes are not needed.
pub(super) unsafe fn wall_off(range: Range<usize>) -> bool {
    let (start, flags) = (range.start as *mut c_void, ANONYMOUS | libc::MAP_FIXED);
    // SAFETY: this replaces only the range, which the caller gives up.
    unsafe { libc::mmap(start, range.len(), libc::PROT_NONE, flags, -1, 0) == start }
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
