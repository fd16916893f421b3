//! cudarc's slices, where cudarc records no events or too few.

use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use cuheap::{Device, ErrorKind, Queue};
use cuheap_support::{kernels, on_simulator, sim};

use crate::common::*;
use crate::setup::*;

const LEN: usize = 1024;
const BUSY: Duration = Duration::from_millis(150);

#[test]
fn a_launch_on_the_default_stream_follows_an_upload_on_a_busy_queue() {
    opened_beside_default(|queue, stream| {
        let mut slice = queue.zeros::<u32>(LEN).unwrap();
        stall(&queue, BUSY);
        drop(queue.upload_async(vec![1; LEN], &mut slice).unwrap());
        add_by_builder!(stream, LEN, 10, &mut slice);
        assert_all(&queue.download(&slice).unwrap(), 11);
    });
}

#[test]
fn a_launch_on_the_default_stream_sees_a_slice_just_made_on_a_busy_queue() {
    opened_beside_default(|queue, stream| {
        let boxed = Device::from_slice(&queue, &[1u32; LEN]).unwrap();
        let makers: [(&dyn Fn() -> _, u32); 4] = [
            (&|| queue.upload(&[1; LEN]), 11),
            (&|| queue.zeros(LEN), 10),
            (&|| queue.upload(&boxed), 11),
            (
                &|| Device::from_slice(&queue, &boxed)?.into_cuda_slice(),
                11,
            ),
        ];
        for (make, expected) in makers {
            stall(&queue, BUSY);
            let mut slice = make().unwrap();
            add_by_builder!(stream, LEN, 10, &mut slice);
            assert_all(&queue.download(&slice).unwrap(), expected);
        }
    });
}

#[test]
fn a_thread_that_uses_only_cuheap_sees_what_one_that_uses_only_cudarc_wrote() {
    alone_with(&[], || {
        let (queue, stream) = (Queue::open(0).unwrap(), elsewhere(default_stream));
        let mut slice = queue.upload(&[1u32; LEN]).unwrap();
        elsewhere(|| {
            kernels::stall(&stream, BUSY);
            add_by_builder!(stream, LEN, 10, &mut slice);
        });
        assert_all(&queue.download(&slice).unwrap(), 11);
    });
}

#[test]
fn the_next_upload_does_not_overwrite_a_batch_that_another_thread_dropped_under_a_copy() {
    alone_with(&[], || {
        let (queue, stream) = (Queue::open(0).unwrap(), elsewhere(default_stream));
        let first = queue.upload(&[1u32; LEN]).unwrap();
        let copy = elsewhere(|| {
            kernels::stall(&stream, BUSY);
            let copy = stream.clone_dtod(&first).unwrap();
            drop(first);
            copy
        });
        let second = queue.upload(&[2u32; LEN]).unwrap();
        assert_all(&stream.clone_dtoh(&copy).unwrap(), 1);
        assert_all(&stream.clone_dtoh(&second).unwrap(), 2);
    });
}

#[test]
fn an_uploaded_slice_is_freed_after_the_default_streams_copy_from_it() {
    opened_beside_default(|queue, stream| {
        let slice = queue.upload(&[1u32; LEN]).unwrap();
        kernels::stall(&stream, BUSY);
        let copy = stream.clone_dtod(&slice).unwrap();
        drop(slice);
        // A GPU leaves freed memory as it is, so something must reuse it.
        let _next = queue.upload(&[2u32; LEN]).unwrap();
        assert_all(&stream.clone_dtoh(&copy).unwrap(), 1);
    });
}

#[test]
fn a_write_to_a_dropped_slice_that_was_a_box_does_not_reach_the_next_box() {
    opened_beside_default(|queue, stream| {
        let boxed = Device::from_slice(&queue, &[1u32; LEN]).unwrap();
        let mut slice = boxed.into_cuda_slice().unwrap();
        kernels::stall(&stream, BUSY);
        stream.memset_zeros(&mut slice).unwrap();
        drop(slice);
        let next = Device::from_slice(&queue, &[2u32; LEN]).unwrap();
        stream.synchronize().unwrap();
        assert_all(&queue.download(&next).unwrap(), 2);
    });
}

#[test]
fn a_download_sees_both_halves_that_two_threads_upload_at_once() {
    alone_with(&[MANY_HARDWARE_QUEUES], || {
        for origin in [Origin::Opened, Origin::Created { tracking: true }] {
            let queue = origin.queue();
            let [busy, idle] = [(); 2].map(|()| queue.sibling().unwrap());
            let mut slice = queue.zeros::<u32>(LEN).unwrap();
            if on_simulator() {
                sim::set_call_delay(Duration::from_micros(200));
            }
            for round in 1..=scaled(200, 30) {
                stall(&busy, scaled(BRIEF / 10, BRIEF));
                let (halves, barrier) = (slice.split_at_mut(LEN / 2), &Barrier::new(2));
                thread::scope(|scope| {
                    for (queue, mut half) in [(&busy, halves.0), (&idle, halves.1)] {
                        scope.spawn(move || {
                            let values = vec![round; LEN / 2];
                            barrier.wait();
                            drop(queue.upload_async(values, &mut half).unwrap());
                        });
                    }
                });
                assert_all(&queue.download(&slice).unwrap(), round);
            }
        }
    });
}

#[test]
fn the_thread_that_made_a_per_thread_queue_sees_what_a_worker_wrote() {
    alone_with(&[], || {
        let queue = Origin::PerThread { tracking: true }.queue();
        let (stream, mut slice) = (queue.stream(), queue.upload(&[1u32; LEN]).unwrap());
        queue.synchronize().unwrap();
        let (sender, written) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || {
                kernels::stall(stream, BUSY);
                add_by_builder!(stream, LEN, 10, &mut slice);
                sender.send(slice).unwrap();
                stream.synchronize().unwrap();
            });
            assert_all(&queue.download(&written.recv().unwrap()).unwrap(), 11);
        });
    });
}

#[test]
fn a_queued_download_is_not_forgotten_when_cudarc_reads_and_then_zeroes_the_slice() {
    alone_with(&[MANY_HARDWARE_QUEUES], || {
        for origin in [Origin::Opened, Origin::Created { tracking: true }] {
            let queue = origin.queue();
            let other = queue.context().new_stream().unwrap();
            let mut slice = queue.upload(&[1u32; LEN]).unwrap();
            stall(&queue, BUSY);
            let download = queue.download_async(&slice, vec![9; LEN]).unwrap();
            let _copy = other.clone_dtod(&slice).unwrap();
            other.memset_zeros(&mut slice).unwrap();
            assert_all(&download.wait().unwrap(), 1);
        }
    });
}

#[test]
fn a_launch_on_a_sibling_follows_an_upload_to_a_slice_of_the_programs_default_stream() {
    opened_beside_default(|queue, default| {
        let sibling = queue.sibling().unwrap();
        let mut slice = default.alloc_zeros::<u32>(LEN).unwrap();
        stall(&queue, BUSY);
        drop(queue.upload_async(vec![1; LEN], &mut slice).unwrap());
        add_by_builder!(sibling.stream(), LEN, 10, &mut slice);
        assert_all(&queue.download(&slice).unwrap(), 11);
    });
}

#[test]
fn a_slice_that_another_stream_is_capturing_is_refused_and_the_queue_lives_on() {
    opened_beside_default(|queue, default| {
        let capturing = queue.sibling().unwrap();
        let mut slice = default.alloc_zeros::<u32>(LEN).unwrap();
        default.synchronize().unwrap();
        let mut refused = None;
        _ = capture(capturing.stream(), || {
            capturing.stream().memset_zeros(&mut slice).unwrap();
            refused = Some(queue.download(&slice));
        });
        let next = queue.upload(&[1u32; LEN]).unwrap();
        assert_all(&queue.download(&next).unwrap(), 1);
        assert_error(refused.unwrap(), ErrorKind::Capturing, &[]);
    });
}
