//! Boxes and views as arguments of cudarc's own calls.

use std::sync::Arc;

use cudarc::driver::{CudaStream, PushKernelArg};
use cuheap::{Device, Managed, Pinned, Queue};
use cuheap_support::{kernels, managed_allowed};

use crate::common::*;

/// Runs `body` with a queue on an unrelated stream, and each sort of stream: once while a queue
/// wraps it, and once when cuheap has never seen it.
#[track_caller]
fn beside_every_stream(body: impl Fn(&Queue, &Arc<CudaStream>)) {
    alone(|queue| {
        on_every_stream(|wrapper| {
            let stream = wrapper.stream().clone();
            body(&queue, &stream);
            drop(wrapper);
            body(&queue, &stream);
            stream.context().check_err().unwrap();
        });
    });
}

/// Launches a kernel that waits briefly and then adds 1 to `len` words.
macro_rules! slow_increment {
    ($stream:expr, $len:literal, &mut $data:expr) => {{
        let kernel = kernels::load($stream.context(), "slow_add_u32");
        let (nanoseconds, len, data): (u64, u64, _) = (BRIEF.as_nanos() as u64, $len, &mut $data);
        let mut launch = $stream.launch_builder(&kernel);
        launch.arg(&nanoseconds).arg(&len).arg(&1u32).arg(data);
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.launch(ONE_BLOCK) }.unwrap();
        order_if_untracked($stream);
    }};
}

/// cudarc's launch builder leaves no trace on a created stream whose tracking is off, so the program
/// must order that.
fn order_if_untracked(stream: &CudaStream) {
    if stream.cu_stream().addr() > 2 && !stream.context().is_event_tracking() {
        stream.synchronize().unwrap();
    }
}

#[test]
fn cudarc_s_copies_of_host_boxes_are_fenced() {
    beside_every_stream(|queue, stream| {
        let mut pinned = Pinned::<[u32]>::zeroed(64);
        let ones = Device::from_slice(queue, &[1; 64]).unwrap();
        stall(queue, BRIEF);
        queue.copy_async(&ones, &mut pinned).unwrap();
        kernels::stall(stream, BRIEF);
        let mut slice = stream.clone_htod(&pinned).unwrap();
        pinned.fill(2);
        kernels::stall(stream, BRIEF);
        stream
            .memcpy_htod(&pinned.view(..8), &mut slice.slice_mut(..8))
            .unwrap();
        pinned.fill(3);

        kernels::stall(stream, BRIEF);
        stream
            .memcpy_dtoh(&slice.slice(4..12), &mut pinned.view_mut(1..9))
            .unwrap();
        assert_eq!(pinned[..10], [3, 2, 2, 2, 2, 1, 1, 1, 1, 3]);
    });
}

#[test]
fn cudarc_s_copies_of_device_boxes_are_ordered_both_ways() {
    beside_every_stream(|queue, stream| {
        let [mut first, mut second] = [(); 2].map(|()| Device::<[u32]>::zeroed(queue, 64).unwrap());
        stall(queue, BRIEF);
        queue.upload_async(vec![1; 64], &mut first).unwrap();
        assert_all(&stream.clone_dtoh(&first).unwrap(), 1);

        kernels::stall(stream, BRIEF);
        stream
            .memcpy_dtod(&first.view(..32), &mut second.view_mut(32..))
            .unwrap();
        queue.copy(&[9; 64], &mut first).unwrap();
        kernels::stall(stream, BRIEF);
        stream
            .memcpy_htod(&[4; 32], &mut second.view_mut(..32))
            .unwrap();
        assert_eq!(
            queue.download(&second).unwrap(),
            [[4; 32], [1; 32]].concat()
        );
    });
}

#[test]
fn work_on_a_device_pointer_is_waited_for() {
    beside_every_stream(|queue, stream| {
        let mut on_gpu = Device::<[u32]>::zeroed(queue, 64).unwrap();
        let mut pinned = Pinned::<[u32]>::zeroed(64);
        slow_add(stream, &mut on_gpu, 1);
        queue.copy_async(&on_gpu, &mut pinned).unwrap();
        slow_add(stream, &mut pinned.view_mut(32..), 2);
        assert_eq!(*pinned, [[1; 32], [3; 32]].concat());

        slow_add(stream, &mut pinned, 1);
        slow_add(stream, &mut on_gpu, 1);
        drop((pinned, on_gpu));
        let canaries = (
            Pinned::<[u32]>::zeroed(64),
            Device::<[u32]>::zeroed(queue, 64).unwrap(),
        );
        stream.synchronize().unwrap();
        assert_all(&canaries.0, 0);
        assert_all(&queue.download(&canaries.1).unwrap(), 0);
    });
}

#[test]
fn a_device_pointer_on_a_queue_s_stream_does_not_block() {
    alone(|queue| {
        let mut on_gpu = Device::<[u32]>::zeroed(&queue, 64).unwrap();
        stall(&queue, LONG);
        let stalled = queue.stream().record_event(None).unwrap();
        (0..3).for_each(|_| slow_add(queue.stream(), &mut on_gpu, 1));
        assert!(!stalled.is_complete());
        assert_all(&queue.download(&on_gpu).unwrap(), 3);
    });
}

#[test]
fn launches_through_the_builder_are_waited_for() {
    beside_every_stream(|queue, stream| {
        // The builder records no event on a created stream whose tracking was turned off.
        if stream.context().is_in_multi_stream_mode() && !stream.context().is_event_tracking() {
            return;
        }
        let mut on_gpu = Device::<[u32]>::zeroed(queue, 64).unwrap();
        stall(queue, 2 * BRIEF);
        queue.upload_async(vec![1; 64], &mut on_gpu).unwrap();
        slow_increment!(stream, 64, &mut on_gpu);
        let mut pinned = queue.download_pinned(&on_gpu).unwrap();
        slow_increment!(stream, 32, &mut pinned.view_mut(32..));
        assert_eq!(*pinned, [[2; 32], [3; 32]].concat());
        if managed_allowed() {
            // SAFETY: cudarc's copies are given no bare slice of it.
            let mut managed = unsafe { Managed::new(5u32) };
            slow_increment!(stream, 1, &mut managed);
            assert_eq!(*managed, 6);
        }

        slow_increment!(stream, 64, &mut pinned);
        drop(pinned);
        let canary = Pinned::<[u32]>::zeroed(64);
        stream.synchronize().unwrap();
        assert_all(&canary, 0);
    });
}

#[test]
fn a_box_that_a_launch_reads_is_not_written_early() {
    beside_every_stream(|_, stream| {
        let (mut bytes, mut sum) = (Pinned::from(vec![7u8; 100]), Pinned::new(0u64));
        let kernel = kernels::load(stream.context(), "checksum_u8");
        kernels::stall(stream, BRIEF);
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&100u64).arg(&bytes).arg(&mut sum);
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.launch(ONE_BLOCK) }.unwrap();
        order_if_untracked(stream);
        bytes.fill(0);
        assert_eq!(*sum, kernels::checksum(&[7; 100]));
    });
}

#[test]
fn a_launch_on_one_of_many_parts_is_waited_for_though_a_neighbour_was_used_first() {
    alone(|queue| {
        let (stream, kernel) = (
            queue.stream(),
            kernels::load(queue.context(), "slow_add_u32"),
        );
        let mut words = Pinned::<[u32]>::zeroed(100);
        let mut parts: Vec<_> = words.view_mut(..).into_chunks(1).collect();
        let [lent @ .., neighbour, last] = &mut parts[..] else {
            unreachable!()
        };
        // So many that the box keeps the later ones as one range, in which `neighbour` then lies.
        lent.iter_mut()
            .for_each(|part| _ = stream.launch_builder(&kernel).arg(part));
        let (mut launch, nanoseconds) = (stream.launch_builder(&kernel), BRIEF.as_nanos() as u64);
        launch
            .arg(&nanoseconds)
            .arg(&1u64)
            .arg(&1u32)
            .arg(&mut *last);
        neighbour[0] = 7;
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.launch(ONE_BLOCK) }.unwrap();
        assert_eq!((neighbour[0], last[0]), (7, 1));
    });
}
