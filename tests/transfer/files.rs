//! Ranges of a file to and from the GPU.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::cast_slice;
use cuheap::{Device, ErrorKind, Queue, Unified};
use cuheap_support::random;

use crate::common::*;

mod batched;
mod cold;

const SIZE: usize = 6 * MIB;

pub fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// Runs `body` with a ring that is smaller than the file, and with none.
#[track_caller]
fn staged_and_not(body: impl Fn(Queue, Vec<u8>, File)) {
    for variable in [("CUHEAP_BUFFER_SIZE", "256K"), ("CUHEAP_PINNED_LIMIT", "0")] {
        alone_with(&[variable], || {
            let bytes = random::bytes(1, SIZE);
            let file = file_of(&bytes);
            body(queue(), bytes, file);
        });
    }
}

#[test]
fn many_typed_ranges_load_with_rising_progress() {
    staged_and_not(|queue, bytes, mut file| {
        let mut doubles = queue.zeros::<f64>(MIB / 2).unwrap();
        let mut words = Device::<[u32]>::zeroed(&queue, 1000).unwrap();
        let mut small: Vec<_> = (0..200)
            .map(|len| queue.zeros::<u16>(len).unwrap())
            .collect();
        slow_add(queue.stream(), &mut words, 1);

        let mut inner = words.view_mut(1..999);
        let mut load = queue.load_file(&file);
        load.range((SIZE - 998 * 4) as u64, &mut inner)
            .range(3, &mut doubles);
        for (index, slice) in small.iter_mut().enumerate() {
            load.range(index as u64 * 101, slice);
        }
        let mut reports = Vec::new();
        load.run_with_progress(|done, total| reports.push((done, total)))
            .unwrap();

        let total = (4 * MIB + 998 * 4 + 199 * 200) as u64;
        assert!(reports.len() > 1 && reports.is_sorted_by(|a, b| a < b));
        assert_eq!(reports.last(), Some(&(total, total)));
        assert_same(
            cast_slice(&queue.download(&doubles).unwrap()),
            &bytes[3..][..4 * MIB],
        );
        let words = queue.download(&words).unwrap();
        assert_eq!((words[0], words[999]), (1, 1));
        assert_same(cast_slice(&words[1..999]), &bytes[SIZE - 998 * 4..]);
        for (index, slice) in small.iter().enumerate() {
            let loaded = queue.download(slice).unwrap();
            assert_same(cast_slice(&loaded), &bytes[index * 101..][..index * 2]);
        }
        assert_eq!(file.stream_position().unwrap(), SIZE as u64);
        queue.load_file(&file).run().unwrap();
    });
}

#[test]
fn a_short_file_or_a_host_destination_is_refused_before_anything_is_loaded() {
    let (queue, file) = (queue(), file_of(&[1; 100]));
    let [mut first, mut second] = [(); 2].map(|()| queue.zeros::<u32>(10).unwrap());
    for offset in [61, 1000, u64::MAX] {
        let mut load = queue.load_file(&file);
        load.range(0, &mut first).range(offset, &mut second);
        let words = ["range 1", &offset.to_string(), "100"];
        assert_error(
            load.run(),
            ErrorKind::Io(io::ErrorKind::UnexpectedEof),
            &words,
        );
    }
    let mut host = [0u8; 4];
    let mut load = queue.load_file(&file);
    load.range(0, &mut first).range(0, &mut host);
    assert_error(
        load.run(),
        ErrorKind::InvalidArgument,
        &["range 1", "device memory"],
    );
    assert_all(&queue.download(&first).unwrap(), 0);
}

#[test]
fn a_file_that_cannot_be_read_or_shrinks_is_an_error() {
    staged_and_not(|queue, _, file| {
        let mut on_gpu = queue.zeros::<u8>(SIZE).unwrap();
        let mut load = |file: &File, progress: &dyn Fn()| {
            let mut load = queue.load_file(file);
            load.range(0, &mut on_gpu);
            load.run_with_progress(|_, _| progress())
        };
        let folder = tempfile::tempdir().unwrap();
        let directory = File::open(folder.path()).unwrap();
        assert_error(
            load(&directory, &|| ()),
            ErrorKind::Io(io::ErrorKind::IsADirectory),
            &["read"],
        );

        let write_only = File::create(folder.path().join("weights")).unwrap();
        write_only.set_len(SIZE as u64).unwrap();
        assert!(matches!(
            load(&write_only, &|| ()).unwrap_err().kind(),
            ErrorKind::Io(_)
        ));

        let shrunk = load(&file, &|| file.set_len(10).unwrap());
        assert_error(
            shrunk,
            ErrorKind::Io(io::ErrorKind::UnexpectedEof),
            &["read"],
        );
    });
}

#[test]
fn the_progress_callback_may_panic_or_copy() {
    staged_and_not(|queue, bytes, file| {
        let mut on_gpu = queue.zeros::<u8>(SIZE).unwrap();
        // More often than there are lanes, so that a lost one would show.
        for _ in 0..10 {
            let mut load = queue.load_file(&file);
            load.range(0, &mut on_gpu);
            let cancelled = || load.run_with_progress(|_, _| panic!("cancelled"));
            assert!(catch_unwind(AssertUnwindSafe(cancelled)).is_err());
            assert!(queue.is_idle().unwrap());
        }
        let mut load = queue.load_file(&file);
        load.range(0, &mut on_gpu);
        load.run_with_progress(|_, _| {
            assert_same(
                &queue
                    .download(&queue.upload(&bytes[..MIB]).unwrap())
                    .unwrap(),
                &bytes[..MIB],
            );
            cuheap::trim();
        })
        .unwrap();
        assert_same(&queue.download(&on_gpu).unwrap(), &bytes);
    });
}

fn contents_of(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn ranges_are_saved_behind_queued_work_and_the_rest_of_the_file_is_kept() {
    staged_and_not(|queue, mut expected, mut file| {
        let large = random::bytes(2, 3 * MIB + 1);
        let on_gpu = queue.upload(&large).unwrap();
        let mut words = Device::<[u32]>::zeroed(&queue, 1000).unwrap();
        slow_add(queue.sibling().unwrap().stream(), &mut words, 0x0101_0101);
        let unified = Unified::from(vec![9u8; 77]);

        let mut save = queue.save_file(&file);
        save.range(SIZE as u64 - 5, &on_gpu)
            .range(3, &words)
            .range(4003, &unified);
        let mut reports = Vec::new();
        save.run_with_progress(|done, total| reports.push((done, total)))
            .unwrap();

        expected[3..4003].fill(1);
        expected[4003..4080].fill(9);
        expected.splice(SIZE - 5.., large);
        assert_same(&contents_of(&file), &expected);
        let total = 3 * MIB as u64 + 4078;
        assert!(reports.is_sorted_by(|a, b| a < b) && reports.last() == Some(&(total, total)));
        assert_eq!(file.stream_position().unwrap(), SIZE as u64);
    });
}

/// Large enough to be written through a mapping, where the file system suits that.
const LARGE: usize = 40 * MIB + 3;

#[test]
fn a_large_range_is_saved_to_a_file_that_was_opened_only_for_writing() {
    let (queue, bytes) = (queue(), random::bytes(3, LARGE));
    let (on_gpu, folder) = (queue.upload(&bytes).unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("weights");
    let mut file = File::create(&path).unwrap();
    file.write_all(b"header").unwrap();
    let mut save = queue.save_file(&file);
    save.range(6, &on_gpu);
    save.run().unwrap();
    assert_same(
        &std::fs::read(path).unwrap(),
        &[b"header", &bytes[..]].concat(),
    );
}

#[test]
fn a_file_that_is_cut_short_while_it_is_saved_raises_no_signal() {
    alone_with(&[("CUHEAP_BUFFER_SIZE", "1M")], || {
        let (queue, file, bytes) = (queue(), file_of(&[]), random::bytes(4, LARGE));
        let (on_gpu, mut is_cut) = (queue.upload(&bytes).unwrap(), false);
        let mut save = queue.save_file(&file);
        save.range(0, &on_gpu);
        let cut = |_, _| {
            if !std::mem::replace(&mut is_cut, true) {
                file.set_len(0).unwrap();
            }
        };
        save.run_with_progress(cut).unwrap();
        assert_same(&contents_of(&file)[LARGE - 100..], &bytes[LARGE - 100..]);
    });
}

#[test]
fn a_save_that_cannot_succeed_is_an_error_and_changes_nothing() {
    alone(|queue| {
        let on_gpu = queue.upload(&[7u8; 100]).unwrap();
        let save = |file: &File, offsets: &[u64]| {
            let mut save = queue.save_file(file);
            offsets
                .iter()
                .for_each(|&offset| _ = save.range(offset, &on_gpu));
            save.run()
        };
        let kept = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&kept, [1; 10]).unwrap();
        let (file, io) = (kept.as_file(), ErrorKind::Io);
        assert_error(
            save(file, &[0, 99]),
            ErrorKind::InvalidArgument,
            &["byte 99"],
        );
        let too_large = io(io::ErrorKind::FileTooLarge);
        assert_error(save(file, &[0, u64::MAX]), too_large, &["range 1"]);
        let appending = File::options().append(true).open(&kept).unwrap();
        assert_error(
            save(&appending, &[0]),
            io(io::ErrorKind::InvalidInput),
            &["appending"],
        );
        let read_only = save(&File::open(&kept).unwrap(), &[0]).unwrap_err();
        assert!(read_only.to_string().contains("could not be written"));
        let full = File::options().write(true).open("/dev/full").unwrap();
        assert_error(
            save(&full, &[0]),
            io(io::ErrorKind::StorageFull),
            &["written"],
        );

        let limit = libc::rlimit {
            rlim_cur: 1 << 30,
            rlim_max: 1 << 30,
        };
        // SAFETY: `limit` is a valid value, and this test has its process to itself.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        assert_error(save(file, &[0, 1 << 30]), too_large, &["ulimit -f"]);
        assert_eq!(contents_of(file), [1; 10]);
    });
}

/// Gives `fcntl` a command about a write lock on all of `file`, and tells the type of lock that it leaves.
fn control_lock(file: &File, command: i32) -> i32 {
    // SAFETY: all zeros are a valid `flock`, which covers the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    // SAFETY: the commands about locks take a `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    assert_eq!(status, 0);
    i32::from(lock.l_type)
}

/// A process loses its `fcntl` locks on a file when it closes any descriptor of that file.
#[test]
fn a_save_keeps_the_programs_lock_on_the_file() {
    let (queue, named) = (queue(), tempfile::NamedTempFile::new().unwrap());
    let file = File::create(named.path()).unwrap();
    control_lock(&file, libc::F_SETLK);
    let data = Device::<[u8]>::zeroed(&queue, 20 * MIB).unwrap();
    let mut save = queue.save_file(&file);
    save.range(0, &data);
    save.run().unwrap();
    assert_eq!(control_lock(&file, libc::F_OFD_GETLK), libc::F_WRLCK);
}

#[test]
fn buffers_that_lie_side_by_side_are_loaded_and_saved() {
    staged_and_not(|queue, bytes, file| {
        for size in [4096, 2 * MIB] {
            let mut parts = crate::batches::side_by_side(&queue, 3, size);
            let (offsets, saved) = ((0..).step_by(size), file_of(&[]));
            let mut load = queue.load_file(&file);
            for (offset, part) in offsets.clone().zip(&mut parts) {
                load.range(offset, part);
            }
            load.run().unwrap();
            let mut save = queue.save_file(&saved);
            for (offset, part) in offsets.zip(&parts) {
                save.range(offset, part);
            }
            save.run().unwrap();
            assert_same(&contents_of(&saved), &bytes[..3 * size]);
        }
    });
}
