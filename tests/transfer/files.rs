//! Ranges of a file to the GPU.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::cast_slice;
use cuheap::{Device, ErrorKind, Queue};
use cuheap_support::random;

use crate::common::*;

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
