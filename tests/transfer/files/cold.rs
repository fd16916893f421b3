//! Loads of files that are not in the page cache.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use cuheap::Queue;
use cuheap_support::{random, skip};

use super::file_of;
use crate::common::*;

const LEN: usize = 24 * MIB + 777;

/// How many of the file's bytes are in the page cache.
fn cached(file: &File) -> usize {
    let map = memmap2::MmapOptions::new().map_raw_read_only(file).unwrap();
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut pages = vec![0; map.len().div_ceil(page)];
    // SAFETY: there is a byte for each page of the mapping.
    let status = unsafe { libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr()) };
    assert_eq!(status, 0);
    pages.iter().filter(|&state| state & 1 != 0).count() * page
}

fn open_directly(file: &File) -> Option<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    File::options()
        .read(true)
        .custom_flags(libc::O_DIRECT)
        .open(path)
        .ok()
}

/// Runs `body` with a file that is on the disk only, where the file system shows that and reads directly.
fn with_cold_file(body: impl FnOnce(Queue, Vec<u8>, File)) {
    let bytes = random::bytes(1, LEN);
    let file = file_of(&bytes);
    let (mut byte, fd) = (0u8, file.as_raw_fd());
    let part = libc::iovec {
        iov_base: (&raw mut byte).cast(),
        iov_len: 1,
    };
    file.sync_data().unwrap();
    // SAFETY: the first call writes only `byte`, and the second touches no memory.
    let tells = unsafe {
        libc::preadv2(fd, &part, 1, 0, libc::RWF_NOWAIT) == 1
            && libc::posix_fadvise(fd, 0, 0, libc::POSIX_FADV_DONTNEED) == 0
    };
    match tells && cached(&file) == 0 && open_directly(&file).is_some() {
        true => body(queue(), bytes, file),
        false => skip("the temporary folder has no page cache to read past"),
    }
}

/// Loads all but the first few bytes, as ranges of odd lengths with a gap between two of them.
fn load_and_check(queue: &Queue, file: &File, bytes: &[u8]) {
    let ranges = [13..5000, 5000..9 * MIB + 1, 9 * MIB + 70..LEN];
    let mut slices = (ranges.clone()).map(|range| queue.zeros::<u8>(range.len()).unwrap());
    let mut load = queue.load_file(file);
    for (range, slice) in ranges.iter().zip(&mut slices) {
        load.range(range.start as u64, slice);
    }
    load.run().unwrap();
    for (range, slice) in ranges.into_iter().zip(&slices) {
        assert_same(&queue.download(slice).unwrap(), &bytes[range]);
    }
}

#[test]
fn a_first_load_goes_past_the_page_cache_and_a_second_fills_it() {
    with_cold_file(|queue, bytes, file| {
        load_and_check(&queue, &file, &bytes);
        assert!(cached(&file) < LEN / 2);
        load_and_check(&queue, &file, &bytes);
        assert!(cached(&file) > LEN / 2);
    });
}

#[test]
fn a_cold_load_sees_writes_that_have_not_reached_the_disk() {
    with_cold_file(|queue, mut bytes, file| {
        for at in [MIB / 2 + 1, 17 * MIB] {
            bytes[at..at + 5000].fill(9);
            file.write_all_at(&bytes[at..at + 5000], at as u64).unwrap();
        }
        load_and_check(&queue, &file, &bytes);
    });
}

#[test]
fn a_file_that_was_opened_for_direct_reads_loads_from_any_offset_and_is_never_cached() {
    with_cold_file(|queue, bytes, file| {
        let direct = open_directly(&file).unwrap();
        load_and_check(&queue, &direct, &bytes);
        load_and_check(&queue, &direct, &bytes);
        assert_eq!(cached(&file), 0);
    });
}

/// A process loses its `fcntl` locks on a file when it closes any descriptor of that file.
#[test]
fn a_cold_load_keeps_a_lock_that_the_program_takes_meanwhile() {
    with_cold_file(|queue, _, file| {
        let (mut on_gpu, mut is_locked) = (queue.zeros::<u8>(LEN).unwrap(), false);
        let mut load = queue.load_file(&file);
        load.range(0, &mut on_gpu);
        let lock = |_, _| {
            if !std::mem::replace(&mut is_locked, true) {
                super::control_lock(&file, libc::F_SETLK);
            }
        };
        load.run_with_progress(lock).unwrap();
        assert_eq!(super::control_lock(&file, libc::F_OFD_GETLK), libc::F_WRLCK);
    });
}

#[test]
fn a_cold_load_leaves_no_descriptor_open_and_breaks_no_lease() {
    alone_with(&[], || {
        let count_open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        with_cold_file(|queue, bytes, file| {
            // SAFETY: the call touches no memory.
            if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) } != 0 {
                skip("the file system has no leases");
            }
            load_and_check(&queue, &file, &bytes);
        });
        with_cold_file(|queue, bytes, file| {
            super::control_lock(&file, libc::F_OFD_SETLK);
            let before = count_open();
            load_and_check(&queue, &file, &bytes);
            assert_eq!(count_open(), before);
        });
    });
}
