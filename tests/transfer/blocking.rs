//! `upload`, `download` and `copy`, and the paths that they take.

use std::borrow::Cow;
use std::sync::Arc;

use cuheap::{Device, Managed, Path, Pinned, Route, stats};
use cuheap_support::sim::{self, Place};
use cuheap_support::{managed_allowed, random, skip};

use crate::buffer::Sort;
use crate::common::*;

#[test]
fn uploads_and_downloads_agree_with_cudarc() {
    on_every_stream(|queue| {
        for len in [0, 1, 1000, 64 * KIB - 1, 64 * KIB, MIB + 3] {
            let values = random::values::<u32>(len as u64, len);
            let ours = queue.upload(&values).unwrap();
            assert_same(&queue.stream().clone_dtoh(&ours).unwrap(), &values);
            let theirs = queue.stream().clone_htod(&values).unwrap();
            assert_same(&queue.download(&theirs).unwrap(), &values);
            assert_same(&queue.download_pinned(&theirs).unwrap(), &values);
            assert_all(
                &queue.download(&queue.zeros::<u32>(len).unwrap()).unwrap(),
                0,
            );
        }
        queue.context().check_err().unwrap();
    });
}

#[test]
fn every_pair_of_sorts_copies_a_part_and_nothing_else() {
    let (queue, size) = (queue(), 1200 * KIB);
    let bytes = random::bytes(1, size);
    for from in Sort::all() {
        let src = from.holding(&queue, &bytes);
        for to in Sort::all() {
            let mut expected = random::bytes(2, size);
            let mut dst = to.holding(&queue, &expected);
            for (start, len) in [
                (9, size - 20),
                (0, 0),
                (5, 1),
                (size / 2 - 100, 4099),
                (70, 300 * KIB),
            ] {
                println!("{len} bytes from {from:?} to {to:?}");
                let (read, written) = (start..start + len, start / 2 + 3..start / 2 + 3 + len);
                expected[written.clone()].copy_from_slice(&bytes[read.clone()]);
                queue
                    .copy(&*src.part(read), &mut *dst.part_mut(written))
                    .unwrap();
                assert_same(&dst.read(&queue, 0..size), &expected);
            }
        }
    }
}

#[test]
fn stack_data_and_the_usual_containers_are_ends() {
    static CONSTANT: [u16; 3] = [1, 2, 3];
    let queue = queue();
    let uploads = [
        queue.upload(&CONSTANT),
        queue.upload(&[0, 1, 2, 3, 4][1..4]),
        queue.upload(&Box::<[u16]>::from(CONSTANT)),
        queue.upload(&Arc::<[u16]>::from(CONSTANT)),
        queue.upload(&Arc::new(CONSTANT.to_vec())),
        queue.upload(&Cow::Borrowed(&CONSTANT[..])),
        queue.upload(&allocator_api2::vec![1, 2, 3]),
    ];
    for on_gpu in uploads {
        let mut on_stack = [0; 3];
        queue.copy(&on_gpu.unwrap(), &mut on_stack).unwrap();
        assert_eq!(on_stack, CONSTANT);
    }
}

#[test]
fn a_copy_has_finished_with_host_memory_when_it_returns() {
    on_every_stream(|queue| {
        for len in [100, 300 * KIB] {
            let (mut pageable, mut pinned) = (vec![1u32; len], Pinned::from(vec![1u32; len]));
            for host in [&mut pageable[..], &mut pinned[..]] {
                let mut on_gpu = queue.zeros(len).unwrap();
                stall(&queue, BRIEF / 4);
                queue.copy(host, &mut on_gpu).unwrap();
                host.fill(0);
                slow_add(queue.stream(), &mut on_gpu, 2);
                queue.copy(&on_gpu, host).unwrap();
                assert_all(host, 3);
            }
        }
    });
}

#[test]
fn the_path_can_be_asked_for_before_and_after() {
    alone(|queue| {
        assert_eq!(queue.last_path(), None);
        for (from, to, len, path) in [
            (Sort::Vec, Sort::Slice, 0, Path::Empty),
            (Sort::Vec, Sort::Slice, 100, Path::Small),
            (Sort::Vec, Sort::Device, 4 * MIB, Path::Pageable),
            (Sort::Slice, Sort::Vec, 4 * MIB, Path::Pageable),
            (Sort::Pinned, Sort::Slice, 100, Path::Pinned),
            (Sort::Device, Sort::Pinned, 4 * MIB, Path::Pinned),
            (
                Sort::Registered,
                Sort::Device,
                4 * MIB,
                Path::PinnedElsewhere,
            ),
            (Sort::Slice, Sort::Device, 100, Path::SameGpu),
            (Sort::Vec, Sort::Pinned, 4 * MIB, Path::HostToHost),
        ] {
            let [src, mut dst] = [from, to].map(|sort| sort.holding(&queue, &vec![1; len]));
            let (src, mut dst) = (src.part(0..len), dst.part_mut(0..len));
            let before = stats().transfers(path.route()).bytes;
            assert_eq!(queue.path(&*src, &*dst).unwrap(), path);
            queue.copy(&*src, &mut *dst).unwrap();
            assert_eq!(queue.last_path(), Some(path));
            assert_eq!(stats().transfers(path.route()).bytes - before, len as u64);
        }
        assert_eq!(Path::Pageable.route(), Route::Staged);
        assert_eq!(
            Path::Pageable.to_string(),
            "staged (the host memory is pageable)"
        );
    });
}

#[test]
fn managed_memory_is_prefetched_to_where_it_is_needed_next() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let queue = queue();
        // SAFETY: cudarc's copies are given no bare slice of it.
        let mut managed = unsafe { Managed::from_slice(&vec![7u8; MIB]) };
        let on_gpu = Device::from_slice(&queue, &managed).unwrap();
        assert_eq!(queue.last_path(), Some(Path::Managed));
        queue.copy(&on_gpu, &mut managed).unwrap();
        queue.prefetch(&managed.view(..4 * KIB)).unwrap();
        queue.prefetch_to_host(&managed.view(..4 * KIB)).unwrap();
        queue.prefetch(&vec![0u8; MIB]).unwrap();

        let moves: Vec<_> = sim::prefetches()
            .iter()
            .map(|it| (it.bytes, it.to))
            .collect();
        let asked_for = [(4 * KIB, Place::Gpu(0)), (4 * KIB, Place::Host)];
        assert_eq!(moves, [&[(MIB, Place::Host)], &asked_for[..]].concat());
    });
}

#[test]
fn a_bare_slice_of_managed_memory_is_recognised() {
    if !managed_allowed() {
        return skip("needs managed memory");
    }
    // SAFETY: cudarc's copies are given no bare slice of it.
    let (queue, managed) = (queue(), unsafe {
        Managed::from_slice(&random::bytes(1, 1000))
    });
    let on_gpu = queue.upload(&managed[3..]).unwrap();
    assert_eq!(queue.last_path(), Some(Path::Managed));
    assert_same(&queue.download(&on_gpu).unwrap(), &managed[3..]);
}
