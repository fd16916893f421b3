//! Loads and saves in a batch, which return at once.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::cast_slice;
use cudarc::driver::{LaunchConfig, result};
use cuheap::{Device, ErrorKind, Pinned, Queue, Transfer, Unified};
use cuheap_support::{Gate, kernels, random};

use super::{SIZE, contents_of, file_of, staged_and_not};
use crate::common::*;

const TOO_SHORT: ErrorKind = ErrorKind::Io(io::ErrorKind::UnexpectedEof);

fn load(queue: &Queue, file: &Arc<File>, offset: u64, dst: &mut Device<[u8]>) -> Transfer<()> {
    let mut batch = queue.batch();
    batch.load(file, offset, dst);
    batch.submit().unwrap()
}

fn save(queue: &Queue, file: &Arc<File>, offset: u64, src: &Device<[u8]>) -> Transfer<()> {
    let mut batch = queue.batch();
    batch.save(file, offset, src);
    batch.submit().unwrap()
}

#[test]
fn one_batch_loads_saves_and_copies_and_is_awaited_on_another_thread() {
    staged_and_not(|queue, bytes, file| {
        let (file, saved) = (Arc::new(file), Arc::new(file_of(&[])));
        let mut words = Device::<[u32]>::zeroed(&queue, MIB).unwrap();
        let sevens = Device::from_slice(&queue, &[7u8; 100]).unwrap();
        let mut on_host = Pinned::<[u8]>::zeroed(100);
        let task = async {
            let mut batch = queue.batch();
            let parts = words.view_mut(..).into_chunks(MIB / 4);
            for (index, part) in parts.into_iter().enumerate() {
                batch.load(&file, (3 + (3 - index) * MIB) as u64, part);
            }
            batch.save(&saved, 2, &sevens).copy(&sevens, &mut on_host);
            batch.submit().unwrap().await.unwrap();
        };
        std::thread::scope(|scope| _ = scope.spawn(|| pollster::block_on(task)));

        assert!(queue.is_idle().unwrap());
        let expected: Vec<_> = bytes[3..][..4 * MIB].chunks(MIB).rev().collect();
        assert_same(
            cast_slice(&queue.download(&words).unwrap()),
            &expected.concat(),
        );
        assert_same(&contents_of(&saved), &[&[0; 2], &[7; 100][..]].concat());
        assert_all(&on_host, 7);
    });
}

#[test]
fn file_copies_return_at_once_and_keep_their_place_among_a_box_s_uses() {
    alone(|queue| {
        let (bytes, other) = (random::bytes(1, SIZE), queue.sibling().unwrap());
        let (file, saved) = (Arc::new(file_of(&bytes)), Arc::new(file_of(&[])));
        let mut on_gpu = Device::<[u8]>::zeroed(&queue, 2 * MIB).unwrap();
        let mut apart = Device::<[u8]>::zeroed(&other, MIB).unwrap();
        let (gate, len) = (Gate::on(queue.stream()), on_gpu.len());
        queue.upload_async(vec![1; len], &mut on_gpu).unwrap();

        let copies = [
            save(&queue, &saved, 0, &on_gpu),
            load(&queue, &file, 5, &mut on_gpu),
            save(&queue, &saved, len as u64, &on_gpu),
            load(&queue, &file, 9, &mut on_gpu),
        ];
        let fence = queue.fence().unwrap();
        load(&other, &file, 0, &mut apart).wait().unwrap();
        assert!(gate.is_shut() && !copies.iter().any(Transfer::is_done));
        drop(gate);

        fence.wait().unwrap();
        assert!(copies.iter().all(Transfer::is_done));
        assert_same(
            &contents_of(&saved),
            &[&vec![1; len], &bytes[5..][..len]].concat(),
        );
        assert_same(&other.download(&on_gpu).unwrap(), &bytes[9..][..len]);
    });
}

#[test]
fn kernels_come_before_and_after_a_load_that_nobody_waits_for() {
    on_every_stream(|queue| {
        let file = Arc::new(file_of(cast_slice(&[10u32; 1000])));
        let mut words = Device::<[u32]>::zeroed(&queue, 1000).unwrap();
        slow_add(queue.stream(), &mut words, 1);
        let mut batch = queue.batch();
        batch.load(&file, 0, &mut words);
        batch.submit().unwrap();
        slow_add(queue.stream(), &mut words, 2);
        assert_all(&queue.download(&words).unwrap(), 12);
    });
}

#[test]
fn a_load_outlives_its_handle_its_file_its_box_and_its_queue() {
    alone(|queue| {
        for dispose in [drop, std::mem::forget] {
            let (own, file) = (queue.sibling().unwrap(), Arc::new(file_of(&vec![1; SIZE])));
            let mut on_gpu = Device::<[u8]>::unwritten(&queue, SIZE).unwrap();
            let gate = Gate::on(own.stream());
            own.upload_async(vec![2], &mut on_gpu.view_mut(..1))
                .unwrap();
            dispose(load(&own, &file, 0, &mut on_gpu));
            let in_use = Arc::downgrade(&file);
            drop((file, on_gpu, own));
            // It would get the dropped box's memory, if that were free.
            let next = Device::<[u8]>::zeroed(&queue, SIZE).unwrap();
            assert!(gate.is_shut() && in_use.strong_count() > 0);
            drop(gate);
            eventually("the load ends", || in_use.strong_count() == 0);
            assert_all(&queue.download(&next).unwrap(), 0);
        }
    });
}

#[test]
fn a_short_or_unreadable_file_is_an_error_of_the_wait() {
    staged_and_not(|queue, _, file| {
        let mut on_gpu = Device::<[u8]>::zeroed(&queue, SIZE).unwrap();
        let short = load(&queue, &Arc::new(file), 1, &mut on_gpu);
        assert_error(short.wait(), TOO_SHORT, &["offset 1"]);
        let folder = tempfile::tempdir().unwrap();
        let directory = Arc::new(File::open(folder.path()).unwrap());
        assert_error(
            pollster::block_on(load(&queue, &directory, 0, &mut on_gpu)),
            ErrorKind::Io(io::ErrorKind::IsADirectory),
            &["read"],
        );
    });
}

#[test]
fn the_bytes_of_a_failed_load_are_never_used_and_can_be_loaded_again() {
    let (queue, file) = (queue(), Arc::new(file_of(&[1; 100])));
    let mut on_gpu = Device::<[u8]>::zeroed(&queue, 100).unwrap();
    drop(load(&queue, &file, 1, &mut on_gpu));
    assert_error(queue.download(&on_gpu), TOO_SHORT, &[]);
    assert_error(save(&queue, &file, 0, &on_gpu).wait(), TOO_SHORT, &[]);
    assert_error(queue.synchronize(), TOO_SHORT, &[]);

    load(&queue, &file, 0, &mut on_gpu).wait().unwrap();
    assert_all(&queue.download(&on_gpu).unwrap(), 1);
    queue.synchronize().unwrap();
}

#[test]
fn a_failed_save_leaves_its_source_usable() {
    let (queue, named) = (queue(), tempfile::NamedTempFile::new().unwrap());
    let read_only = Arc::new(File::open(&named).unwrap());
    let mut on_gpu = Device::<[u8]>::zeroed(&queue, 100).unwrap();
    let failing = save(&queue, &read_only, 0, &on_gpu);
    queue.copy(&[3; 100], &mut on_gpu).unwrap();
    let error = failing.wait().unwrap_err().error;
    assert!(error.to_string().contains("could not be written"));
    assert_all(&queue.download(&on_gpu).unwrap(), 3);
}

#[test]
fn an_end_that_cannot_remember_a_load_is_refused_before_anything_is_copied() {
    let (queue, file) = (queue(), Arc::new(file_of(&[1; 100])));
    let mut boxes = [(); 2].map(|()| Device::<[u8]>::zeroed(&queue, 10).unwrap());
    let (mut slice, mut pinned) = (
        queue.zeros::<u8>(10).unwrap(),
        Pinned::from_slice(&[1u8; 10]),
    );
    let (ones, mut unified) = (Pinned::from_slice(&[1u8; 10]), Unified::from(vec![0u8; 10]));
    for end in 0..3 {
        let ([loaded, copied], mut batch) = (&mut boxes, queue.batch());
        batch.load(&file, 0, loaded).copy(&ones, copied);
        match end {
            0 => batch.load(&file, 0, &mut slice),
            1 => batch.load(&file, 0, &mut pinned),
            _ => batch.load(&file, 0, &mut unified),
        };
        let words = ["file range 1", "`Device` box"];
        assert_error(batch.submit(), ErrorKind::InvalidArgument, &words);
    }
    for untouched in &boxes {
        assert_all(&queue.download(untouched).unwrap(), 0);
    }
}

/// A box of ones that is not ready until the gate opens, so that its file copies stay pending.
fn held_box(queue: &Queue, len: usize) -> (Device<[u8]>, Gate) {
    let mut on_gpu = Device::<[u8]>::zeroed(queue, len).unwrap();
    let gate = Gate::on(queue.stream());
    (queue.copy_async(&Pinned::from_slice(&vec![1; len]), &mut on_gpu)).unwrap();
    (on_gpu, gate)
}

/// Opens `gate` once a call that should wait for it has had time to return instead.
fn open_soon<R>(gate: Gate, call: impl FnOnce() -> R) -> R {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            drop(gate);
        });
        call()
    })
}

#[test]
fn the_file_copies_of_one_batch_keep_their_order() {
    let (queue, file) = (queue(), Arc::new(file_of(&[0; 200])));
    let [mut before, mut after] =
        [(); 2].map(|()| Device::from_slice(&queue, &[9u8; 100]).unwrap());
    let ones = Device::from_slice(&queue, &[1u8; 100]).unwrap();
    let mut batch = queue.batch();
    batch.save(&file, 100, &ones).load(&file, 0, &mut before);
    batch.save(&file, 0, &ones).load(&file, 0, &mut after);
    batch.submit().unwrap().wait().unwrap();
    assert_all(&queue.download(&before).unwrap(), 0);
    assert_all(&queue.download(&after).unwrap(), 1);
}

#[test]
fn a_load_comes_after_a_save_of_its_queue_or_of_one_that_it_waits_for() {
    alone(|producer| {
        for (is_batched, is_other) in [(false, false), (false, true), (true, true)] {
            let (saver, other) = (producer.sibling().unwrap(), producer.sibling().unwrap());
            let loader = if is_other { &other } else { &saver };
            let mut loaded = Device::<[u8]>::zeroed(loader, 100).unwrap();
            let (file, (ones, gate)) = (Arc::new(file_of(&[0; 100])), held_box(&producer, 100));
            drop(save(&saver, &file, 0, &ones));
            for _ in 0..100 * usize::from(is_other) {
                other.wait_for(&saver).unwrap();
                saver.wait_for(&other).unwrap();
            }
            open_soon(gate, || match is_batched {
                true => load(loader, &file, 0, &mut loaded).wait().unwrap(),
                false => {
                    let mut load = loader.load_file(&file);
                    load.range(0, &mut loaded);
                    load.run().unwrap();
                }
            });
            assert_all(&loader.download(&loaded).unwrap(), 1);
        }
    });
}

#[test]
fn a_save_comes_after_the_queue_s_work_on_a_bare_address() {
    alone(|queue| {
        let (file, on_gpu) = (
            Arc::new(file_of(&[])),
            Device::<[u8]>::zeroed(&queue, 100).unwrap(),
        );
        queue.synchronize().unwrap();
        let (address, gate) = (on_gpu.as_ptr() as u64, Gate::on(queue.stream()));
        // SAFETY: the box has 100 bytes, and outlives the work.
        unsafe { result::memset_d8_async(address, 4, 100, queue.stream().cu_stream()) }.unwrap();
        open_soon(gate, || save(&queue, &file, 0, &on_gpu).wait().unwrap());
        assert_same(&contents_of(&file), &[4; 100]);
    });
}

#[test]
fn exit_waits_for_a_save_that_nobody_else_does() {
    let named = tempfile::NamedTempFile::new().unwrap();
    let path = std::env::var("SAVED").unwrap_or(named.path().display().to_string());
    alone_with(&[("SAVED", &path)], || {
        let (queue, file) = (queue(), Arc::new(File::create(&path).unwrap()));
        let mut words = Device::<[u32]>::zeroed(&queue, 1000).unwrap();
        cuheap_test::stall(queue.stream(), Duration::from_millis(300));
        slow_add(queue.stream(), &mut words, 7);
        let mut batch = queue.batch();
        batch.save(&file, 0, &words);
        batch.submit().unwrap();
    });
    assert_same(&std::fs::read(&path).unwrap(), cast_slice(&[7u32; 1000]));
}

#[test]
fn a_failure_that_its_handle_has_returned_is_not_the_queue_s_too() {
    let (queue, file) = (queue(), Arc::new(file_of(&[1; 100])));
    let mut on_gpu = Device::<[u8]>::zeroed(&queue, 100).unwrap();
    assert_error(load(&queue, &file, 1, &mut on_gpu).wait(), TOO_SHORT, &[]);
    queue.synchronize().unwrap();
    assert_eq!(queue.is_idle(), Ok(true));
}

#[test]
fn a_full_gpu_does_not_wait_for_the_load_of_a_dropped_box() {
    alone_with(&[("CUHEAP_DEVICE_LIMIT", "12M")], || {
        let (queue, file) = (queue(), Arc::new(file_of(&[])));
        let other = queue.sibling().unwrap();
        let (mut on_gpu, gate) = held_box(&queue, 8 * MIB);
        drop((load(&queue, &file, 0, &mut on_gpu), on_gpu));
        assert_error(
            Device::<[u8]>::zeroed(&other, 8 * MIB),
            ErrorKind::OutOfMemory,
            &[],
        );
        assert!(gate.is_shut());
    });
}

#[test]
fn cudarc_s_wait_for_one_piece_s_load_holds_up_no_other_piece() {
    alone(|queue| {
        let (other, file) = (queue.sibling().unwrap(), Arc::new(file_of(&[3; 100])));
        let mut on_gpu = Device::<[u8]>::zeroed(&other, 200).unwrap();
        other.synchronize().unwrap();
        let (mut loading, mut free) = on_gpu.split_at_mut(100);
        let (ones, gate) = held_box(&queue, 100);
        let mut batch = queue.batch();
        batch.save(&file, 100, &ones).load(&file, 0, &mut loading);
        batch.submit().unwrap();
        std::thread::scope(|scope| {
            let stream = other.context().new_stream().unwrap();
            scope.spawn(move || assert_all(&stream.clone_dtoh(&loading).unwrap(), 3));
            std::thread::sleep(Duration::from_millis(50));
            other.copy(&[2; 100], &mut free).unwrap();
            assert!(gate.is_shut());
            drop(gate);
        });
    });
}

#[test]
fn exit_does_not_wait_for_saves_that_begin_after_it() {
    alone(|queue| {
        let (file, (begun, has_begun)) = (Arc::new(file_of(&[])), std::sync::mpsc::channel());
        let on_gpu = Device::<[u8]>::zeroed(&queue, MIB).unwrap();
        std::thread::spawn(move || {
            let mut latest = VecDeque::new();
            loop {
                let mut batch = queue.batch();
                batch.save(&file, 0, &on_gpu);
                latest.extend(batch.submit());
                if latest.len() > 20 {
                    _ = (latest.pop_front().map(Transfer::wait), begun.send(()));
                }
            }
        });
        has_begun.recv().unwrap();
    });
}

#[test]
fn a_queue_that_follows_another_does_not_take_its_failure_away() {
    alone(|queue| {
        let (other, file) = (queue.sibling().unwrap(), Arc::new(file_of(&[])));
        let (mut on_gpu, gate) = held_box(&queue, 100);
        drop(load(&queue, &file, 0, &mut on_gpu));
        other.wait_for(&queue).unwrap();
        drop(gate);
        for each in [other, queue] {
            assert_error(each.synchronize(), TOO_SHORT, &[]);
            each.synchronize().unwrap();
        }
    });
}

#[test]
fn a_kernel_s_fence_does_not_stand_for_its_queue_s_file_copies() {
    alone(|queue| {
        let (other, file) = (queue.sibling().unwrap(), Arc::new(file_of(&[])));
        let spin = kernels::load(queue.context(), "spin");
        let (ones, gate) = held_box(&other, 100);
        let saving = save(&queue, &file, 0, &ones);
        let one_thread = LaunchConfig::for_num_elems(1);
        // SAFETY: that is the kernel's parameter, and it touches no memory.
        let fence = unsafe { queue.launch(&spin).arg(0u64).run_fenced(one_thread) };
        fence.unwrap().wait().unwrap();
        assert!(gate.is_shut() && !saving.is_done());
    });
}
