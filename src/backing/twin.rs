//! Twin mappings: the same pages at two addresses.
//!
//! cudarc's safe copies return early for memory that the driver knows as pinned. So the program
//! gets one view, the driver registers the other, and other libraries still see pageable memory.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::os::{self, OsMapping};
use super::touch;
use crate::driver::Refusal;
use crate::registry::CHUNK;

/// In Linux from 6.1; an older kernel refuses it, and the segment stays on small pages.
const MADV_COLLAPSE: c_int = 25;
/// In Linux from 5.14; on an older kernel the first use of each page maps it.
const MADV_POPULATE_WRITE: c_int = 23;

pub(super) struct Twin {
    pub programs: OsMapping,
    pub drivers: OsMapping,
    /// An untouched private view, which takes the place of the program's at a fork.
    pub private: Option<OsMapping>,
}

/// A file in memory of `len` bytes.
pub(crate) fn file(len: usize) -> Result<OwnedFd, Refusal> {
    // Passing this limit would raise SIGXFSZ.
    if len > os::limit_on(libc::RLIMIT_FSIZE as _) {
        return Err(Refusal::System {
            call: "ftruncate",
            errno: libc::EFBIG,
        });
    }
    // SAFETY: a new descriptor has no other owner.
    unsafe {
        let file = match libc::memfd_create(c"cuheap".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => return Err(Refusal::system("memfd_create")),
            descriptor => OwnedFd::from_raw_fd(descriptor),
        };
        match libc::ftruncate(file.as_raw_fd(), len as libc::off_t) {
            0 => Ok(file),
            _ => Err(Refusal::system("ftruncate")),
        }
    }
}

impl Twin {
    /// A twin that a fork can make copy-on-write, for the global heap.
    pub fn with_private_view(len: usize) -> Result<Self, Refusal> {
        let file = file(len)?;
        // Were it writable, `mlockall` would give it pages of its own, with the bytes of that moment.
        let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
        let private = OsMapping::new(len, libc::PROT_NONE, flags, file.as_raw_fd())?;
        Self::new(len, Some(file), Some(private))
    }

    /// A twin that keeps its pages through a fork. It can do without a file.
    pub fn lasting(len: usize) -> Result<Self, Refusal> {
        let twin = Self::new(len, file(len).ok(), None)?;
        twin.programs.advise(libc::MADV_DONTFORK);
        Ok(twin)
    }

    fn new(len: usize, file: Option<OwnedFd>, private: Option<OsMapping>) -> Result<Self, Refusal> {
        let view =
            |flags, file| OsMapping::new(len, os::READ_WRITE, libc::MAP_SHARED | flags, file);
        let (programs, drivers) = match &file {
            Some(file) => (view(0, file.as_raw_fd())?, view(0, file.as_raw_fd())?),
            None => {
                let first = view(libc::MAP_ANONYMOUS, -1)?;
                (first.duplicate()?, first)
            }
        };
        drivers.advise(libc::MADV_DONTFORK);
        let (base, second) = (programs.range().start, drivers.range().start);
        // The pages are made once. The driver would map them into its view on one thread, so a view
        // that is about to be registered is mapped here, on several.
        let registers_at_once = private.is_none();
        touch::in_parallel(programs.range(), |part| {
            let (same, len) = ((second + (part.start - base)) as *mut c_void, part.len());
            // SAFETY: both views are fresh, and mapping pages changes no byte.
            unsafe {
                make_huge(part);
                if registers_at_once {
                    libc::madvise(same, len, MADV_POPULATE_WRITE);
                }
            }
        });
        Ok(Self {
            programs,
            drivers,
            private,
        })
    }
}

/// Shared memory gets huge pages only by being collapsed, and only where it has a page already.
///
/// # Safety
/// The range is mapped, zeroed and not in use.
unsafe fn make_huge(range: Range<usize>) {
    // SAFETY: zeros are written over zeros that nobody uses, and collapsing changes no byte.
    unsafe {
        for chunk in range.clone().step_by(CHUNK) {
            (chunk as *mut u8).write_volatile(0);
        }
        if libc::madvise(range.start as *mut c_void, range.len(), MADV_COLLAPSE) != 0 {
            touch::every_page(range);
        }
    }
}
