//! Writes to a file from many threads at once.
//!
//! The kernel lets one thread at a time `write` to a file, and any number fill a mapping of it. That
//! is four times as quick where the page cache has huge pages, and slower where it has not.

use std::fs::File;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::{io, process};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};

use super::descriptor::{self, Reopened};

/// The size of the page cache's huge pages, and so of the pieces that threads take.
pub(super) const HUGE_PAGE: usize = 2 << 20;
/// Fewer new bytes than this do not earn back the making of a mapping.
const WORTH_MAPPING: u64 = 8 * HUGE_PAGE as u64;

/// A file that is being saved to.
pub(in crate::copy) struct Sink<'a> {
    file: &'a File,
    /// A mapping of the file's new part, and the offset at which that starts. A write through a mapping
    /// of older parts would first read them from the disk.
    mapping: Option<(MmapRaw, u64)>,
}

impl<'a> Sink<'a> {
    /// Makes room for `ranges` of `file`, which are in order. If that fails, no byte has changed.
    pub(in crate::copy) fn new(file: &'a File, ranges: &[Range<u64>]) -> io::Result<Self> {
        let (metadata, end) = (file.metadata()?, ranges.last().map_or(0, |last| last.end));
        let flags = descriptor::flags(file);
        if flags & libc::O_APPEND != 0 {
            let message = "it is open for appending, which ignores offsets";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let mut mapping = None;
        if metadata.is_file() {
            require_within_size_limit(end)?;
            let has_room = ranges.iter().try_fold(true, |all, range| {
                Ok::<_, io::Error>(all && reserve(file, range)?)
            })?;
            let start = ranges.first().map_or(0, |first| first.start);
            let start = (start.max(metadata.len())).next_multiple_of(HUGE_PAGE as u64);
            // These ask for writes that reach the disk, and a mapping stops at the page cache.
            let is_cached = flags & (libc::O_DSYNC | libc::O_DIRECT) == 0;
            if has_room && is_cached && end >= start + WORTH_MAPPING {
                mapping = match flags & libc::O_ACCMODE {
                    libc::O_RDWR => map_huge(file, start..end),
                    // A mapping needs the right to read, which `File::create` does not ask for.
                    _ => Reopened::new(file, File::options().read(true).write(true))
                        .and_then(|file| map_huge(&file, start..end)),
                }
                .map(|mapping| (mapping, start));
            }
        }
        Ok(Self { file, mapping })
    }

    pub(in crate::copy) fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mapped = (self.mapping.as_ref()).filter(|(_, start)| offset >= *start);
        match mapped.is_some_and(|(mapping, start)| fill(mapping, (offset - start) as usize, bytes))
        {
            true => Ok(()),
            // This also finds the cause if the mapping has failed.
            false => self.file.write_all_at(bytes, offset),
        }
    }
}

/// The kernel answers a write past this limit with a signal.
fn require_within_size_limit(end: u64) -> io::Result<()> {
    let mut limit = MaybeUninit::<libc::rlimit>::uninit();
    // SAFETY: the call cannot fail for this resource, and it fills `limit`.
    let limit = unsafe {
        libc::getrlimit(libc::RLIMIT_FSIZE, limit.as_mut_ptr());
        limit.assume_init().rlim_cur
    };
    match end <= limit {
        true => Ok(()),
        false => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("it would have {end} bytes, and `ulimit -f` allows {limit}"),
        )),
    }
}

/// Takes disk space for `range`. False if the file system cannot do that ahead of the writes.
fn reserve(file: &File, range: &Range<u64>) -> io::Result<bool> {
    let (offset, len) = (range.start as i64, (range.end - range.start) as i64);
    // SAFETY: the call touches no memory.
    if unsafe { libc::fallocate(file.as_raw_fd(), 0, offset, len) } == 0 {
        return Ok(true);
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EINTR) => Ok(false),
        _ => Err(error),
    }
}

/// Maps `range` of `file`, if the page cache then gives it huge pages.
fn map_huge(file: &File, range: Range<u64>) -> Option<MmapRaw> {
    let len = (range.end - range.start) as usize;
    let mapping = (MmapOptions::new()
        .offset(range.start)
        .len(len)
        .map_raw(file))
    .ok()?;
    mapping.advise(Advice::HugePage).ok()?;
    // Reading ahead would have one thread clear the pages of the others.
    mapping.advise(Advice::Random).ok()?;
    let before = page_faults();
    (mapping.advise_range(Advice::PopulateWrite, 0, HUGE_PAGE)).ok()?;
    (page_faults() - before < 8).then_some(mapping)
}

fn page_faults() -> libc::c_long {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: `usage` is valid for writing, and all zeros are a valid value of it.
    let usage = unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init()
    };
    usage.ru_minflt + usage.ru_majflt
}

/// Copies `bytes` to offset `at` of `mapping`, and tells whether all arrived.
///
/// A store to a page that the file system cannot supply raises a signal, where a system call only
/// fails. So it is the kernel that makes the copy.
fn fill(mapping: &MmapRaw, at: usize, bytes: &[u8]) -> bool {
    assert!(at + bytes.len() <= mapping.len());
    let part = |start: *const u8| libc::iovec {
        iov_base: start.cast_mut().cast(),
        iov_len: bytes.len(),
    };
    let (to, from) = (
        part(mapping.as_ptr().wrapping_add(at)),
        part(bytes.as_ptr()),
    );
    // SAFETY: it writes only within the mapping, to which no reference exists.
    let copied =
        unsafe { libc::process_vm_readv(process::id() as libc::pid_t, &to, 1, &from, 1, 0) };
    // Unmapping takes half as long as filling, so it too is shared out between the threads.
    // SAFETY: the pages of a shared mapping keep their contents.
    let _ = unsafe { mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, at, bytes.len()) };
    copied == bytes.len() as isize
}
