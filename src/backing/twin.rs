//! Twin mappings: the same pages at two addresses.
//!
//! cudarc's safe copies return early for memory that the driver knows as pinned. So the program
//! gets one view, the driver registers the other, and other libraries still see pageable memory.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::os::{self, MADV_COLLAPSE, MADV_POPULATE_WRITE, OsMapping};
use super::touch;
use crate::config::machine::{huge_page_size, page_size};
use crate::driver::{Refusal, numa};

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
    /// A twin that a fork can make copy-on-write, for the global heap. It has no pages yet.
    pub fn with_private_view(len: usize) -> Result<Self, Refusal> {
        let file = file(len)?;
        // Were it writable, `mlockall` would give it pages of its own, with the bytes of that moment.
        let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
        let private = OsMapping::new(len, libc::PROT_NONE, flags, file.as_raw_fd())?;
        private.advise(libc::MADV_DONTDUMP);
        // Then no later advice splits it, and `mremap` can move it again.
        private.advise(libc::MADV_NOHUGEPAGE);
        let twin = Self::new(len, Some(file), Some(private))?;
        twin.programs.advise(libc::MADV_NOHUGEPAGE);
        Ok(twin)
    }

    /// A twin that keeps its pages through a fork. It can do without a file.
    pub fn lasting(len: usize) -> Result<Self, Refusal> {
        let twin = Self::new(len, file(len).ok(), None)?;
        twin.programs.advise(libc::MADV_DONTFORK);
        // SAFETY: the twin owns the view.
        unsafe { populate(twin.drivers.range()) };
        Ok(twin)
    }

    fn new(len: usize, file: Option<OwnedFd>, private: Option<OsMapping>) -> Result<Self, Refusal> {
        let view =
            |flags, file| OsMapping::new(len, os::READ_WRITE, libc::MAP_SHARED | flags, file);
        let (programs, drivers) = match &file {
            Some(file) => (view(0, file.as_raw_fd())?, view(0, file.as_raw_fd())?),
            None => {
                let first = view(libc::MAP_ANONYMOUS, -1)?;
                (OsMapping::duplicate(first.range())?, first)
            }
        };
        drivers.advise(libc::MADV_DONTFORK);
        drivers.advise(libc::MADV_DONTDUMP);
        Ok(Self {
            programs,
            drivers,
            private,
        })
    }
}

/// Puts a shared view back in place of the private one that a fork gave the program. Gives a new,
/// untouched private view.
///
/// # Safety
/// The ranges are those views of one twin, and no byte of the program's is needed.
pub(super) unsafe fn share_again(
    programs: Range<usize>,
    drivers: Range<usize>,
) -> Option<OsMapping> {
    let shared = OsMapping::duplicate(drivers).ok()?;
    shared.advise(libc::MADV_DOFORK);
    shared.advise(libc::MADV_DODUMP);
    // SAFETY: the caller gives up the bytes in the program's view, which stays mapped throughout.
    unsafe {
        let mut private = OsMapping::duplicate_private(programs.clone()).ok()?;
        (private.close_up() && shared.move_to(programs.start).is_ok()).then_some(private)
    }
}

/// Gives a shared view all its pages, huge where they can be, and changes no byte. The other view
/// then costs one fault for each.
///
/// # Safety
/// The view stays mapped and readable meanwhile.
pub(super) unsafe fn populate(view: Range<usize>) {
    // The preference is kept with the pages, so it holds for both views.
    numa::prefer_home(view.clone());
    touch::in_parallel(view, |part| {
        let fault_in = |step| {
            for addr in part.clone().step_by(step) {
                // SAFETY: the byte is mapped. libc reads it, since another thread may be writing it.
                std::hint::black_box(unsafe { os::is_zero(addr..addr + 1) });
            }
        };
        // Shared memory gets huge pages only by being collapsed, and only where it has a page already.
        fault_in(huge_page_size());
        let is_huge = os::hint(part.clone(), MADV_COLLAPSE) && part.len() % huge_page_size() == 0;
        if !is_huge && !os::hint(part.clone(), MADV_POPULATE_WRITE) {
            fault_in(page_size());
        }
    });
}
