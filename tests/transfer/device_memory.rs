//! Device memory is cheap to reuse, and goes back when it is not wanted.

use std::thread::sleep;
use std::time::Duration;

use cuheap::{Device, Kind, Queue, lookup, stats};
use cuheap_support::{Gate, sim};

use crate::common::*;

const SIMULATED: &[(&str, &str)] = &[("CUHEAP_SIM", "1")];

fn bytes(queue: &Queue, len: usize) -> Device<[u8]> {
    Device::unwritten(queue, len).unwrap()
}

fn reserved() -> usize {
    stats().kind(Kind::Device).reserved
}

#[test]
fn a_warm_box_of_about_the_same_size_needs_no_driver_call() {
    alone_with(SIMULATED, || {
        let queue = queue();
        drop([1000, 70_000, MIB].map(|len| bytes(&queue, len)));
        let before = sim::total_calls();
        for len in [1000, 950, 70_000, 65_000, MIB, MIB - 1].repeat(10) {
            let boxed = bytes(&queue, len);
            let found = lookup(boxed.as_ptr()).unwrap();
            assert_eq!(found.size(), len);
            assert!(lookup(boxed.as_ptr().wrapping_add(len)).is_none());
        }
        assert_eq!(sim::total_calls(), before);
    });
}

#[test]
fn a_recycled_block_comes_after_its_old_work_on_every_queue() {
    on_every_stream(|queue| {
        let other = queue.sibling().unwrap();
        for _ in 0..3 {
            let mut old = Device::<[u32]>::zeroed(&queue, 1000).unwrap();
            stall(&queue, BRIEF);
            queue.copy(&[7u32; 1000], &mut old).unwrap();
            drop(old);
            let mut new = Device::<[u32]>::unwritten(&queue, 1000).unwrap();
            other.copy(&[1u32; 1000], &mut new).unwrap();
            queue.synchronize().unwrap();
            assert_all(&other.download(&new).unwrap(), 1);
        }
    });
}

#[test]
fn a_block_that_one_queue_is_still_using_holds_no_other_queue_up() {
    alone(|queue| {
        let other = queue.sibling().unwrap();
        drop(other.download(&bytes(&other, 1)).unwrap());
        let gate = Gate::on(queue.stream());
        drop(Device::<[u8]>::zeroed(&queue, 1000).unwrap());
        let new = Device::<[u8]>::zeroed(&other, 1000).unwrap();
        assert_all(&other.download(&new).unwrap(), 0);
        assert!(gate.is_shut());
    });
}

#[test]
fn a_recycled_block_can_be_handed_to_cudarc() {
    alone(|queue| {
        drop(bytes(&queue, 1000));
        let boxed = Device::from_slice(&queue, &[3u8; 900]).unwrap();
        let slice = boxed.into_cuda_slice().unwrap();
        assert_same(&queue.stream().clone_dtoh(&slice).unwrap(), &[3; 900]);
        drop(slice);
        cuheap::trim();
        assert_eq!((stats().kind(Kind::Device).live, reserved()), (0, 0));
    });
}

#[test]
fn boxes_of_mixed_sizes_hold_little_more_than_they_need() {
    alone_with(SIMULATED, || {
        let (queue, mut random) = (queue(), fastrand::Rng::with_seed(1));
        let mut size = || (256.0 * 2f64.powf(random.f64() * 12.0)) as usize;
        let mut boxes: Vec<_> = (0..500).map(|_| bytes(&queue, size())).collect();
        for index in 0..20_000 {
            boxes[index % 500] = bytes(&queue, size());
        }
        let (device, calls) = (
            stats().kind(Kind::Device),
            sim::calls("cuMemAllocFromPoolAsync"),
        );
        assert!(calls < 3_000, "{calls} allocations reached the driver");
        let (needed, held) = (device.peak, sim::usage(sim::Memory::Device).peak_bytes);
        assert!(held < needed + needed / 10, "{held} bytes for {needed}");
    });
}

#[test]
fn cudarc_can_have_nearly_all_that_dropped_boxes_held() {
    let small_gpu = [("CUHEAP_SIM", "1"), ("CUHEAP_SIM_DEVICE_BYTES", "256M")];
    alone_with(&small_gpu, || {
        let queue = queue();
        drop(Vec::from_iter((0..1024).map(|_| bytes(&queue, 256 * KIB))));
        queue.synchronize().unwrap();
        drop(queue.stream().alloc_zeros::<u8>(255 * MIB).unwrap());
        assert_eq!(bytes(&queue, 256 * MIB).len(), 256 * MIB);
    });
}

#[test]
fn trim_gives_back_what_was_just_dropped() {
    alone_with(&[], || {
        on_every_stream(|queue| {
            let boxes = [KIB, 200 * MIB].map(|len| Device::<[u8]>::zeroed(&queue, len).unwrap());
            let slice = queue.zeros::<u8>(100 * MIB).unwrap();
            queue.context().synchronize().unwrap();
            assert!(reserved() > 300 * MIB);
            drop((boxes, slice));
            cuheap::trim();
            assert_eq!(reserved(), 0);
        });
    });
}

#[test]
fn what_has_gone_unused_goes_back_under_light_traffic() {
    alone(|queue| {
        drop((
            queue.zeros::<u8>(512 * MIB).unwrap(),
            bytes(&queue, 3 * MIB),
        ));
        assert!(reserved() >= 512 * MIB);
        eventually("the pool shrinks", || {
            drop((queue.upload(&[1u8]).unwrap(), bytes(&queue, 1)));
            sleep(Duration::from_millis(500));
            // A real pool takes memory in large chunks.
            reserved() < scaled(100 * MIB, MIB)
        });
    });
}
