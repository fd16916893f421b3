//! Pieces and casts of boxes, and shared sources.

use std::sync::Arc;

use cuheap::{Device, ErrorKind, Kind, Path, Pinned, Shared};

use crate::common::*;

fn counting(len: u32) -> Vec<u32> {
    (0..len).collect()
}

#[test]
fn the_pieces_of_a_device_box_keep_its_queued_work_and_are_freed_together() {
    alone(|queue| {
        let other = queue.sibling().unwrap();
        let mut whole = Device::from_slice(&queue, &counting(100)).unwrap();
        slow_add(other.stream(), &mut whole, 100);
        let (head, tail) = whole.split(10);
        let mut chunks = tail.into_chunks(40);
        slow_add(other.stream(), &mut chunks[1], 100);
        let firsts = chunks
            .iter()
            .map(|chunk| (queue.download(chunk).unwrap()[0], chunk.len()));
        assert!(firsts.eq([(110, 40), (250, 40), (190, 10)]));

        let last = chunks.pop().unwrap().into_cuda_slice().unwrap();
        assert_eq!(queue.download(&last).unwrap(), counting(200)[190..]);
        drop((last, chunks));
        let head = head.into_cuda_slice().unwrap();
        assert_eq!(queue.download(&head).unwrap(), counting(110)[100..]);
        drop(head);
        eventually("the memory is free", || {
            cuheap::stats().kind(Kind::Device).live == 0
        });
    });
}

#[test]
fn a_device_box_is_copied_within_itself_as_a_slice_is() {
    let (queue, mut expected) = (queue(), counting(300_000));
    let mut on_gpu = Device::from_slice(&queue, &expected).unwrap();
    for (src, dest) in [
        (0..100, 100),
        (0..200_000, 7),
        (9..300_000, 0),
        (5..5, 300_000),
    ] {
        on_gpu.copy_within(&queue, src.clone(), dest).unwrap();
        expected.copy_within(src, dest);
    }
    let (left, mut right) = on_gpu.split_at_mut(150_000);
    queue.copy(&left, &mut right).unwrap();
    expected.copy_within(..150_000, 150_000);
    assert_same(&queue.download(&on_gpu).unwrap(), &expected);
}

#[test]
fn casts_keep_the_bytes_and_refuse_broken_or_misaligned_elements() {
    let queue = queue();
    let bytes = Device::from_slice(&queue, &counting(3))
        .unwrap()
        .cast::<u8>()
        .unwrap();
    assert_error(
        bytes.view(1..5).cast::<u32>(),
        ErrorKind::InvalidArgument,
        &["aligned to 4"],
    );
    let refused = bytes.cast::<u64>().unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::LengthMismatch);
    let mut words = refused.buffer.cast::<u32>().unwrap();
    words.truncate(2);
    let mut unaligned = [9u8; 9];
    queue.copy_to_bytes(&words, &mut unaligned[1..]).unwrap();
    assert_eq!(unaligned[1..], *bytemuck::cast_slice(&counting(2)));
}

#[test]
fn a_truncated_box_still_outlasts_the_work_on_its_tail() {
    alone(|queue| {
        let on_gpu = queue.upload(&[7u32; 1000]).unwrap();
        let mut host = Pinned::<[u32]>::zeroed(1000);
        stall(&queue, BRIEF);
        queue
            .copy_async(&on_gpu.slice(1..), &mut host.view_mut(1..))
            .unwrap();
        host.truncate(1);
        assert_eq!(host[..], [0]);
        drop(host.split(1));
        let next = Pinned::<[u32]>::zeroed(1000);
        queue.synchronize().unwrap();
        assert_all(&next, 0);
    });
}

#[test]
fn an_upload_owns_a_range_of_any_owner() {
    struct Foreign([u32; 50]);
    impl AsRef<[u32]> for Foreign {
        fn as_ref(&self) -> &[u32] {
            &self.0
        }
    }
    let (queue, pinned) = (queue(), Arc::new(Pinned::from(counting(50))));
    let inline = Shared::new(Foreign(counting(50).try_into().unwrap()));
    for (source, path) in [(inline, Path::Small), (pinned.clone().into(), Path::Pinned)] {
        let mut on_gpu = queue.zeros(10).unwrap();
        stall(&queue, BRIEF);
        drop(
            queue
                .upload_async(source.slice(20..).slice(..10), &mut on_gpu)
                .unwrap(),
        );
        drop(source);
        assert_eq!(queue.last_path(), Some(path));
        assert_eq!(queue.download(&on_gpu).unwrap(), counting(30)[20..]);
    }
    let mut on_gpu = queue.zeros(50).unwrap();
    queue.upload_async(pinned, &mut on_gpu).unwrap();
    assert_eq!(queue.download(&on_gpu).unwrap(), counting(50));
}
