//! Reads a file from many threads at once, through the page cache or past it.
//!
//! Direct reads are the quickest from a disk, because the kernel need not find and fill pages. But a
//! file that is only ever read directly never becomes quicker to read. So a load asks for one page of each
//! region. Where that is not cached, it reads the region directly and leaves just that page in the cache.
//! A later load then finds the page, and reads the region through the cache, where it stays.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::descriptor::{self, Reopened};
use crate::copy::shape::Tape;

/// What direct reads align their offsets, lengths and memory to. Few disks have larger blocks.
const BLOCK: usize = 4096;
/// A smaller load does not earn back the opening of its file.
const WORTH_REOPENING: usize = 4 << 20;
/// Each region costs a system call, and a small read if it is cold.
const REGION: usize = 16 << 20;
const MOST_REGIONS: usize = 128;
/// Shorter reads gain more from the kernel's read-ahead than they lose to the cache.
const SHORTEST_DIRECT_READ: usize = 64 << 10;

/// A file that is being loaded from.
pub(in crate::copy) struct Reader<'a> {
    file: &'a File,
    /// Whether the program has opened it with `O_DIRECT`.
    is_direct: bool,
    direct: Option<Reopened>,
    /// The offset at which each region starts, in order, and whether it is on the disk only.
    regions: Vec<(u64, bool)>,
}

impl<'a> Reader<'a> {
    /// One that reads `file` in the way that the program has opened it.
    pub(in crate::copy) fn as_opened(file: &'a File) -> Self {
        Self {
            file,
            is_direct: descriptor::flags(file) & libc::O_DIRECT != 0,
            direct: None,
            regions: Vec::new(),
        }
    }

    /// For the sources of `tape`, which are offsets in `file`, in order.
    pub(in crate::copy) fn new(file: &'a File, tape: &Tape) -> Self {
        let mut reader = Self::as_opened(file);
        let count = match tape.len() >= WORTH_REOPENING && !reader.is_direct {
            true => tape.len().div_ceil(REGION).min(MOST_REGIONS),
            false => 0,
        };
        let offset_of = |halves: usize| offset_in_file(tape, tape.len() / (2 * count) * halves);
        for region in 0..count {
            let middle = offset_of(2 * region + 1);
            let is_cold = is_on_disk_only(file, middle);
            if is_cold {
                advise(file, middle, 1, libc::POSIX_FADV_WILLNEED);
            }
            reader.regions.push((offset_of(2 * region), is_cold));
        }
        if reader.regions.iter().any(|&(_, is_cold)| is_cold) {
            let mut options = File::options();
            reader.direct = Reopened::new(file, options.read(true).custom_flags(libc::O_DIRECT));
        }
        if reader.direct.is_none() {
            // It doubles the kernel's read-ahead, which a cold disk needs to keep busy.
            advise(file, 0, 0, libc::POSIX_FADV_SEQUENTIAL);
        }
        reader
    }

    /// How far into a block of memory to put `bytes` of `tape`, so that direct reads of most of them are
    /// aligned on both sides.
    pub(super) fn lead(&self, tape: &Tape, bytes: Range<usize>) -> usize {
        if !self.is_direct && self.direct.is_none() {
            return 0;
        }
        let half = bytes.len() / 2;
        (offset_in_file(tape, bytes.start + half) as usize).wrapping_sub(half) % BLOCK
    }

    pub(super) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let regions = &self.regions[..self.regions.partition_point(|it| it.0 <= offset)];
        let is_cold = regions.last().is_some_and(|&(_, is_cold)| is_cold);
        if self.is_direct {
            return read_directly(self.file, buffer, offset);
        }
        let direct =
            (self.direct.as_deref()).filter(|_| is_cold && buffer.len() >= SHORTEST_DIRECT_READ);
        match direct.map(|file| read_directly(file, buffer, offset)) {
            Some(Ok(())) => Ok(()),
            // This also serves a file system that refuses direct reads.
            _ => self.file.read_exact_at(buffer, offset),
        }
    }
}

fn offset_in_file(tape: &Tape, at: usize) -> u64 {
    let mut offset = 0;
    tape.for_each_run(at..at + 1, |_, run| offset = run.src);
    offset
}

fn advise(file: &File, offset: u64, len: i64, advice: libc::c_int) {
    // SAFETY: the call touches no memory.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), offset as i64, len, advice) };
}

/// False also where the file system cannot tell. Unlike `mincore`, this needs no right to write the file.
fn is_on_disk_only(file: &File, offset: u64) -> bool {
    let read = read_vectored(file, [&mut [0]], offset, libc::RWF_NOWAIT);
    read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Fills `buffer` from `offset`, though neither need be aligned.
///
/// The blocks that hold the bytes go to the aligned part of the buffer, and the few that do not fit there
/// to the stack. The bytes are then moved to their places, unless both sides were aligned.
fn read_directly(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    /// The file's blocks reach past both ends of the bytes, and the buffer's fall short of both.
    #[repr(align(4096))]
    struct Overflow([u8; 4 * BLOCK]);

    let (len, skipped) = (buffer.len(), offset as usize % BLOCK);
    let start = buffer.as_ptr().align_offset(BLOCK).min(len);
    let fitting = (len - start) / BLOCK * BLOCK;
    let overflow = &mut Overflow([0; 4 * BLOCK]).0;
    let overflow = &mut overflow[..(skipped + len).next_multiple_of(BLOCK) - fitting];
    let parts = [&mut buffer[start..start + fitting], &mut *overflow];
    // The last block of a file may be short.
    if read_vectored(file, parts, offset - skipped as u64, 0)? < skipped + len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let head = start + skipped.min(fitting)..start + fitting;
    let (head_len, tail) = (head.len(), &overflow[skipped.saturating_sub(fitting)..]);
    if head.start > 0 {
        buffer.copy_within(head, 0);
    }
    buffer[head_len..].copy_from_slice(&tail[..len - head_len]);
    Ok(())
}

fn read_vectored<const N: usize>(
    file: &File,
    parts: [&mut [u8]; N],
    offset: u64,
    flags: libc::c_int,
) -> io::Result<usize> {
    // A direct read wants even an empty part to be aligned, as null is.
    let parts = parts.map(|part| libc::iovec {
        iov_base: match part.is_empty() {
            true => std::ptr::null_mut(),
            false => part.as_mut_ptr().cast(),
        },
        iov_len: part.len(),
    });
    let (file, count) = (file.as_raw_fd(), N as libc::c_int);
    // SAFETY: it writes only to the parts, which are borrowed exclusively.
    let read = unsafe { libc::preadv2(file, parts.as_ptr(), count, offset as i64, flags) };
    usize::try_from(read).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_direct_read_needs_no_alignment() {
        let bytes = cuheap_support::random::bytes(1, 8 * BLOCK + 5);
        let named = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&named, &bytes).unwrap();
        let mut options = File::options();
        let Ok(file) = options.read(true).custom_flags(libc::O_DIRECT).open(&named) else {
            return cuheap_support::skip("the file system has no direct reads");
        };
        let mut memory = memmap2::MmapMut::map_anon(bytes.len() + 2 * BLOCK).unwrap();
        let edges = [0, 1, 512, BLOCK - 1, BLOCK];
        for (at, offset) in edges.iter().flat_map(|&at| edges.map(|it| (at, it))) {
            let to_end = bytes.len() - offset;
            for len in [1, 2, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK - 2, to_end] {
                memory.fill(0);
                let buffer = &mut memory[at..at + len];
                read_directly(&file, buffer, offset as u64).unwrap();
                assert!(*buffer == bytes[offset..offset + len]);
                let mut outside = memory[..at].iter().chain(&memory[at + len..]);
                assert!(outside.all(|&byte| byte == 0));
            }
            let too_long = &mut memory[at..=at + to_end];
            let error = read_directly(&file, too_long, offset as u64).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
        }
    }
}
