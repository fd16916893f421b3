//! Pages from the operating system.

use crate::error::{Error, Result, require};

/// What fresh and freed memory is filled with.
const DIRT: u8 = 0xDB;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub fn page_size() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// An anonymous mapping, unmapped on drop.
pub struct Mapping {
    start: usize,
    len: usize,
}

impl Mapping {
    fn new(len: usize, protection: i32, flags: i32) -> Result<Self> {
        let flags = flags | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping at an address of the kernel's choice.
        Self::adopt(
            unsafe { libc::mmap(std::ptr::null_mut(), len, protection, flags, -1, 0) },
            len,
        )
    }

    fn adopt(start: *mut libc::c_void, len: usize) -> Result<Self> {
        require(start != libc::MAP_FAILED, Error::OUT_OF_MEMORY)?;
        Ok(Self {
            start: start as usize,
            len,
        })
    }

    pub fn private(len: usize) -> Result<Self> {
        Ok(Self::new(len, READ_WRITE, libc::MAP_PRIVATE)?.advised(libc::MADV_HUGEPAGE))
    }

    pub fn shared(len: usize) -> Result<Self> {
        Self::new(len, READ_WRITE, libc::MAP_SHARED | libc::MAP_POPULATE)
    }

    pub fn inaccessible(len: usize) -> Result<Self> {
        Self::new(len, libc::PROT_NONE, libc::MAP_PRIVATE)
    }

    /// The pages of a shared mapping again, at another address.
    pub fn alias(&self) -> Result<Self> {
        // SAFETY: an old size of 0 makes a new view and leaves this one alone.
        let start = unsafe { libc::mremap(self.start as _, 0, self.len, libc::MREMAP_MAYMOVE) };
        Self::adopt(start, self.len)
    }

    pub fn absent_after_fork(self) -> Self {
        self.advised(libc::MADV_DONTFORK)
    }

    fn advised(self, advice: i32) -> Self {
        // SAFETY: the range is ours, and no advice given here changes its contents.
        unsafe { libc::madvise(self.start as _, self.len, advice) };
        self
    }

    pub fn set_accessible(&self, accessible: bool) {
        let protection = if accessible {
            READ_WRITE
        } else {
            libc::PROT_NONE
        };
        // SAFETY: the range is ours, and the simulator reaches these pages through an alias.
        unsafe { libc::mprotect(self.start as _, self.len, protection) };
    }

    pub fn dirty(&self, offset: usize, len: usize) {
        assert!(offset + len <= self.len);
        // SAFETY: in bounds, and no Rust reference points into a mapping.
        unsafe { ((self.start + offset) as *mut u8).write_bytes(DIRT, len) };
    }

    pub fn start(&self) -> usize {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and queued work keeps its mappings alive.
        unsafe { libc::munmap(self.start as _, self.len) };
    }
}

fn whole_pages(address: usize, len: usize) -> (*mut libc::c_void, usize) {
    let offset = address % page_size();
    ((address - offset) as _, len + offset)
}

pub fn is_mapped(address: usize, len: usize) -> bool {
    let (start, len) = whole_pages(address, len);
    // SAFETY: an asynchronous `msync` only checks the range.
    unsafe { libc::msync(start, len, libc::MS_ASYNC) == 0 }
}

/// Faults the program's pages in, as pinning does. Fails where they lack the access.
pub fn populate(address: usize, len: usize, write: bool) -> bool {
    let (start, len) = whole_pages(address, len);
    let advice = if write {
        libc::MADV_POPULATE_WRITE
    } else {
        libc::MADV_POPULATE_READ
    };
    // SAFETY: populating changes no contents.
    unsafe { libc::madvise(start, len, advice) == 0 }
}
