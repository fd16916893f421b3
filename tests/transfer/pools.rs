//! Boxes in pools, and waiting for room in one.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cuheap::allocator_api2::vec::Vec as VecIn;
use cuheap::{Device, ErrorKind, Kind, Pinned, Pool, Queue};
use cuheap_support::{Gate, kernels, sim};
use pollster::block_on;

use crate::common::*;

fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

fn sendable<F: Future + Send>(future: F) -> F {
    future
}

#[test]
fn a_task_gets_its_box_once_the_work_of_a_dropped_one_has_ended() {
    alone(|queue| {
        let pool = Pool::new(Kind::Pinned, MIB).unwrap();
        let mut on_gpu = Device::<[u8]>::zeroed(&queue, MIB).unwrap();
        let mut first = block_on(Pinned::<[u8]>::zeroed_in(MIB, &pool)).unwrap();
        first.fill(5);
        let gate = Gate::on(queue.stream());
        drop(queue.upload_async(first, &mut on_gpu).unwrap());
        let mut second = pin!(sendable(Pinned::<[u8]>::zeroed_in(MIB, &pool)));
        assert!(poll(second.as_mut()).is_pending() && gate.is_shut());
        drop(gate);
        assert_all(&block_on(second).unwrap(), 0);
        assert_all(&queue.download(&on_gpu).unwrap(), 5);
        assert_eq!((pool.stats().peak, pool.stats().refusals), (MIB, 0));
    });
}

#[test]
fn a_box_that_cudarc_was_using_with_no_events_wakes_a_waiting_task() {
    alone_with(&[], || {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let kernel = kernels::load(stream.context(), "slow_add_u32");
        let pool = Pool::new(Kind::Pinned, 400).unwrap();
        let mut first = Pinned::<[u32]>::try_zeroed_in(100, &pool).unwrap();
        let (nanoseconds, len) = (BRIEF.as_nanos() as u64, 100u64);
        let mut launch = stream.launch_builder(&kernel);
        launch
            .arg(&nanoseconds)
            .arg(&len)
            .arg(&1u32)
            .arg(&mut first);
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.launch(ONE_BLOCK) }.unwrap();
        std::thread::scope(|threads| {
            let waiter = threads.spawn(|| block_on(Pinned::<[u32]>::zeroed_in(100, &pool)));
            // Time for the task to fall asleep.
            std::thread::sleep(5 * BRIEF);
            drop(first);
            assert_all(&waiter.join().unwrap().unwrap(), 0);
        });
    });
}

#[test]
fn a_task_gets_an_error_if_a_failed_gpu_keeps_the_room_that_it_waits_for() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let (queue, pool) = (queue(), Pool::new(Kind::Pinned, MIB).unwrap());
        let mut on_gpu = Device::<[u8]>::zeroed(&queue, MIB).unwrap();
        let first = Pinned::<[u8]>::try_zeroed_in(MIB, &pool).unwrap();
        stall(&queue, LONG);
        drop(queue.upload_async(first, &mut on_gpu).unwrap());
        let _dead = sim::refuse("cuEventQuery", 700);
        let refused = block_on(Pinned::<[u8]>::uninit_in(1, &pool));
        assert_error(refused, ErrorKind::LimitReached, &["pool's limit"]);
    });
}

#[test]
fn a_task_gets_an_error_if_the_gpu_fails_under_work_that_left_no_event() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let (queue, pool) = (Queue::from(&stream), Pool::new(Kind::Device, 400).unwrap());
        let mut first = Device::<[u32]>::try_zeroed_in(&queue, 100, &pool).unwrap();
        let add = kernels::load(stream.context(), "add_u32");
        let mut launch = stream.launch_builder(&add);
        launch.arg(&(1u64 << 30)).arg(&1u32).arg(&mut first);
        // SAFETY: the simulator stops the kernel before it touches anything.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.unwrap();
        stream.synchronize().unwrap_err();
        drop(first);
        let refused = block_on(Device::<[u32]>::zeroed_in(&queue, 100, &pool));
        assert_error(refused, ErrorKind::LimitReached, &["pool's limit"]);
    });
}

#[test]
fn tasks_are_served_in_turn_and_may_give_up() {
    alone_with(&[], || {
        let pool = Pool::new(Kind::Pinned, 10).unwrap();
        let ask = |len| Box::pin(Pinned::<[u8]>::uninit_in(len, &pool));
        let held = block_on(ask(6)).unwrap();
        let (mut quitter, mut large, mut small) = (ask(9), ask(10), ask(1));
        for task in [&mut quitter, &mut large, &mut small] {
            assert!(poll(task.as_mut()).is_pending());
        }
        drop((quitter, held));
        assert!(poll(small.as_mut()).is_pending());
        let large = block_on(large).unwrap();
        assert!(poll(small.as_mut()).is_pending());
        drop(large);
        assert_eq!(block_on(small).unwrap().len(), 1);
        assert_eq!(pool.stats().live, 0);
        assert_error(block_on(ask(11)), ErrorKind::LimitReached, &["limit of 10"]);
    });
}

#[test]
fn many_tasks_share_a_pool_of_device_memory() {
    let (queue, pool) = (queue(), Pool::new(Kind::Device, 3 * MIB).unwrap());
    std::thread::scope(|threads| {
        for task in 0..8 {
            let (queue, pool) = (queue.sibling().unwrap(), &pool);
            threads.spawn(move || {
                for round in 0..20 {
                    let len = (1 + (task + round) % 3) * MIB / 4;
                    let mut boxed =
                        block_on(sendable(Device::zeroed_in(&queue, len, pool))).unwrap();
                    queue
                        .copy(&[task as u32], &mut boxed.view_mut(..1))
                        .unwrap();
                    assert_eq!(queue.download(&boxed.view(..2)).unwrap(), [task as u32, 0]);
                }
            });
        }
    });
    let stats = pool.stats();
    assert_eq!(
        (stats.live, stats.peak, stats.allocations),
        (0, 3 * MIB, 160)
    );
}

#[test]
fn a_device_box_counts_for_as_long_as_another_queue_uses_it() {
    alone(|queue| {
        let (other, pool) = (
            queue.sibling().unwrap(),
            Pool::new(Kind::Device, 4).unwrap(),
        );
        let mut boxed = Device::<[u32]>::try_zeroed_in(&queue, 1, &pool).unwrap();
        let gate = Gate::on(other.stream());
        other.copy(&[1], &mut boxed).unwrap();
        drop(boxed);
        let refused = Device::<[u32]>::try_unwritten_in(&queue, 1, &pool);
        assert_error(refused, ErrorKind::LimitReached, &["device", "pool"]);
        drop(gate);
        let boxed = block_on(Device::<[u32]>::unwritten_in(&queue, 1, &pool)).unwrap();
        let _slice = boxed.into_cuda_slice().unwrap();
        assert_eq!(pool.stats().live, 0);
    });
}

#[test]
fn a_pool_serves_only_its_own_kind() {
    let [device, pinned] = [Kind::Device, Kind::Pinned].map(|kind| Pool::new(kind, MIB).unwrap());
    let invalid = ErrorKind::InvalidArgument;
    assert_error(
        block_on(Pinned::<[u8]>::zeroed_in(1, &device)),
        invalid,
        &["Device pool"],
    );
    assert_error(
        Device::<[u8]>::try_zeroed_in(&queue(), 1, &pinned),
        invalid,
        &["Pinned pool"],
    );
    assert!(
        VecIn::<u8, _>::new_in(device.clone())
            .try_reserve(1)
            .is_err()
    );
    assert_eq!(device.stats().live, 0);
}
