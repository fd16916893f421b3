//! Each sort of argument, on each sort of stream.

mod deep;
mod signature;

use bytemuck::{Pod, Zeroable};
use cuheap::clause::{copy, copy_in};
use cuheap::cudarc::driver::{CudaContext, LaunchConfig, sys};
use cuheap::{Device, ErrorKind, Pinned, Queue, Result, profile};
use cuheap_support::{isolated, kernels, sim};

use crate::common::*;

fn add_to_every_sort_of_argument(queue: &Queue) -> Result<()> {
    const N: usize = 100_000;
    let mut vec = vec![1u32; N];
    add(queue, &mut vec, N, 1)?;
    add(queue, &mut vec[1..N - 1], N - 2, 1)?;
    assert_eq!([vec[0], vec[1], vec[N - 2], vec[N - 1]], [2, 3, 3, 2]);

    let mut array = [1u32; 5];
    add(queue, &mut array, 5, 2)?;
    assert_eq!(array, [3; 5]);

    let mut pinned = Pinned::from_slice(&[1u32; 6]);
    add(queue, &mut pinned, 6, 1)?;
    add(queue, &mut pinned.view_mut(2..4), 2, 1)?;
    assert_eq!(*pinned, [2, 2, 3, 3, 2, 2]);

    let mut device = Device::from_slice(queue, &[1u32; 4])?;
    add(queue, &mut device.view_mut(1..), 3, 1)?;
    assert_eq!(queue.download(&device)?, [1, 2, 2, 2]);

    let mut slice = queue.upload(&[1u32; 4])?;
    add(queue, &mut slice, 4, 1)?;
    add(queue, &mut slice.slice_mut(2..), 2, 1)?;
    let mut total = Device::new(queue, 0u64)?;
    sum_into(queue, &slice.slice(1..), 3, &mut total)?;
    assert_eq!(total.get(queue)?, 8);

    let mut mapped = entered(queue, vec![1u32; 4])?;
    add(queue, &mut mapped, 4, 1)?;
    add(queue, &mut mapped[3..], 1, 1)?;
    assert_eq!(exited(queue, mapped)?, [2, 2, 2, 3]);
    Ok(())
}

#[test]
fn every_sort_of_argument_works_under_every_policy() {
    under(EVERY_POLICY, add_to_every_sort_of_argument);
}

#[test]
fn every_sort_of_stream_works_with_tracking_on_and_off() -> Result<()> {
    for tracks in [true, false] {
        let context = CudaContext::new(0)?;
        if !tracks {
            // SAFETY: each slice is used on one stream.
            unsafe { context.disable_event_tracking() };
        }
        for stream in [
            context.default_stream(),
            context.per_thread_stream(),
            context.new_stream()?,
        ] {
            add_to_every_sort_of_argument(&Queue::from(stream))?;
        }
    }
    Ok(())
}

#[test]
fn arguments_may_alias_or_be_empty() -> Result<()> {
    let queue = queue();
    let kernel = kernels::load(queue.context(), "multiply_add_f32");
    let multiply_add = |b: &[f32], c: &[f32], a: &mut [f32]| {
        // SAFETY: the three are equally long.
        unsafe {
            queue
                .launch(&kernel)
                .arg(a.len())
                .read(b)
                .read(c)
                .read_write(a)
                .run(GRID)
        }
    };
    let (x, mut y) = ([1.0, 2.0, 3.0], [0.0; 3]);
    multiply_add(&x, &x, &mut y)?;
    multiply_add(&x[..2], &x[1..], &mut y[..2])?;
    multiply_add(&[], &x[..0], &mut [])?;
    assert_eq!(y, [3.0, 10.0, 9.0]);

    let mut halves = [2.0, 3.0, 1.0, 1.0];
    queue.region(copy(&mut halves), |halves| {
        let (front, back) = halves.split_at_mut(2);
        multiply_add(front, front, back)
    })?;
    assert_eq!(halves, [2.0, 3.0, 5.0, 10.0]);
    Ok(())
}

#[test]
fn a_launch_takes_plain_structs_and_can_run_again() -> Result<()> {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    struct Increment([u8; 4]);

    let (queue, mut data) = (queue(), [0u32; 3]);
    let kernel = kernels::load(queue.context(), "add_u32");
    let mut launch = queue.launch(&kernel);
    launch
        .arg(3u64)
        .arg(Increment(7u32.to_ne_bytes()))
        .read_write(&mut data);
    // SAFETY: these are the kernel's parameters.
    (0..2).try_for_each(|_| unsafe { launch.run(GRID) })?;
    drop(launch);
    assert_eq!(data, [14; 3]);
    Ok(())
}

#[test]
fn only_what_the_access_needs_is_copied() {
    under(&[PLAIN], |queue| {
        profile::start();
        let moved = || {
            let report = profile::take();
            [profile::Activity::Upload, profile::Activity::Download].map(|way| report.count(way))
        };
        let (mut data, mut total) = ([0u32; 8], Device::<[u64]>::zeroed(queue, 1)?);
        fill(queue, &mut data, 8, 1)?;
        assert_eq!(moved(), [0, 1]);
        sum_into(queue, &data, 8, &mut total)?;
        assert_eq!(moved(), [1, 0]);
        add(queue, &mut data, 8, 1)?;
        assert_eq!(moved(), [1, 1]);
        Ok(())
    });
}

#[test]
fn pinned_memory_is_used_in_place_on_request() {
    under(&[PLAIN, PINNED, TWINS], |queue| {
        const N: usize = 100_000;
        let kernel = kernels::load(queue.context(), "slow_add_u32");
        let (mut boxed, mut vec) = (Pinned::<[u32]>::zeroed(N), vec![0u32; N]);
        profile::start();
        let slowly = || A_WHILE.as_nanos() as u64;
        // SAFETY: these are the kernel's parameters.
        unsafe {
            queue
                .launch(&kernel)
                .arg(slowly())
                .arg(N)
                .arg(1u32)
                .read_write(&mut boxed)
                .in_place()
                .run(GRID)?;
            assert_eq!(boxed[N - 1], 1);
            queue
                .launch(&kernel)
                .arg(slowly())
                .arg(N - 1)
                .arg(2u32)
                .read_write(&mut vec[1..])
                .in_place()
                .run(GRID)?;
        }
        assert_eq!([vec[0], vec[1], vec[N - 1]], [0, 2, 2]);
        let is_pinned = cuheap::kind_of(vec.as_ptr()) == cuheap::Kind::Pinned;
        assert_eq!(profile::report().transfers(), if is_pinned { 0 } else { 2 });
        Ok(())
    });
}

#[test]
fn a_launch_does_not_wait_for_boxes_device_memory_or_present_data() {
    under(&[PLAIN], |queue| {
        let mut pinned = Pinned::<[u32]>::zeroed(1000);
        let (mut device, mut slice) = (
            Device::<[u32]>::zeroed(queue, 1000)?,
            queue.zeros::<u32>(1000)?,
        );
        let mut mapped = entered(queue, vec![0u32; 1000])?;
        stall(queue, FOR_EVER);
        add(queue, &mut pinned, 1000, 1)?;
        add(queue, &mut device, 1000, 1)?;
        add(queue, &mut slice, 1000, 1)?;
        add(queue, &mut mapped, 1000, 1)?;
        drop(mapped);
        assert!(!queue.is_idle()?);
        assert_fails(pinned.try_read(), ErrorKind::Busy, &[]);
        Ok(())
    });
}

#[test]
fn present_data_costs_one_event_and_no_other_work() {
    under(&[SIMULATED], |queue| {
        let kernel = kernels::load(queue.context(), "multiply_add_f32");
        let [mut a, b, c] = [(); 3].map(|()| entered(queue, vec![1.0f32; 8]).unwrap());
        let mut launch = || {
            // SAFETY: these are the kernel's parameters.
            unsafe {
                queue
                    .launch(&kernel)
                    .arg(8u64)
                    .read(&b)
                    .read(&c)
                    .read_write(&mut a)
                    .run(GRID)
            }
        };
        (0..3).try_for_each(|_| launch())?;
        let bookkeeping = [
            "cuCtxGetCurrent",
            "cuCtxGetFlags",
            "cuCtxSetCurrent",
            "cuThreadExchangeStreamCaptureMode",
            "cuStreamIsCapturing",
        ];
        let work = || sim::total_calls() - bookkeeping.map(sim::calls).iter().sum::<u64>();
        let before = (work(), sim::calls("cuEventRecord"));
        (0..100).try_for_each(|_| launch())?;
        assert_eq!(
            (work(), sim::calls("cuEventRecord")),
            (before.0 + 200, before.1 + 100)
        );

        let before = sim::total_calls();
        queue.enter(copy_in(&b))?;
        queue.region(copy(&mut a), |_| Ok(()))?;
        queue.exit(copy_in(&b))?;
        assert_eq!(sim::total_calls(), before);
        Ok(())
    });
}

#[test]
fn a_capturing_stream_is_refused_and_unharmed() {
    under(&[PLAIN], |queue| {
        let (mut slice, mut host) = (queue.zeros::<u32>(4)?, vec![0u32; 4]);
        let mut mapped = entered(queue, vec![0u32; 4])?;
        let stream = queue.stream();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        assert_fails(add(queue, &mut slice, 4, 1), ErrorKind::Capturing, &[]);
        assert_fails(add(queue, &mut host, 4, 1), ErrorKind::Capturing, &[]);
        assert_fails(add(queue, &mut mapped, 4, 1), ErrorKind::Capturing, &[]);
        assert_fails(queue.enter(copy_in(&host)), ErrorKind::Capturing, &[]);
        assert_fails(queue.update_host(&mut mapped), ErrorKind::Capturing, &[]);
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        stream.end_capture(flags)?;
        assert!(!queue.is_present(&host));
        Ok(())
    });
}

#[test]
fn a_refused_launch_changes_nothing() -> Result<()> {
    let (queue, mut data) = (queue(), [7u32; 4]);
    let kernel = kernels::load(queue.context(), "fill_u32");
    let too_wide = LaunchConfig {
        block_dim: (4096, 1, 1),
        ..GRID
    };
    // SAFETY: these are the kernel's parameters.
    let outcome = unsafe {
        queue
            .launch(&kernel)
            .arg(4u64)
            .arg(1u32)
            .write(&mut data)
            .run(too_wide)
    };
    assert_fails(
        outcome,
        ErrorKind::Driver(1),
        &["launch.rs:", "(4096, 1, 1)"],
    );
    assert_eq!(data, [7; 4]);
    Ok(())
}

#[test]
fn an_empty_grid_is_right_only_for_empty_data() {
    let queue = queue();
    let kernel = kernels::load(queue.context(), "add_u32");
    let add_on_no_threads = |data: &mut [u32]| {
        let mut launch = queue.launch(&kernel);
        launch.arg(data.len()).arg(1u32).read_write(data);
        // SAFETY: these are the kernel's parameters.
        unsafe { launch.run(LaunchConfig::for_num_elems(0)) }
    };
    assert_eq!(add_on_no_threads(&mut []), Ok(()));
    assert_fails(
        add_on_no_threads(&mut [1]),
        ErrorKind::Driver(1),
        &["(0, 1, 1)"],
    );
}

#[test]
fn present_is_never_ignored() {
    let (queue, mut data) = (queue(), [7u32; 4]);
    let kernel = kernels::load(queue.context(), "add_u32");
    let mut launch = queue.launch(&kernel);
    launch.arg(4u64).arg(1u32).read_write(&mut data);
    // SAFETY: these are the kernel's parameters.
    assert_fails(
        unsafe { launch.in_place().present().run(GRID) },
        ErrorKind::NotPresent,
        &[],
    );

    let mut launch = queue.launch(&kernel);
    launch.present().arg(4u64).arg(1u32).read_write(&mut data);
    // SAFETY: the list is refused, so no kernel runs.
    assert_fails(
        unsafe { launch.run(GRID) },
        ErrorKind::InvalidArgument,
        &["right after"],
    );
    // Both launches are still in scope, and have given the borrow back.
    assert_eq!(data, [7; 4]);
}

#[test]
fn a_misaligned_mirror_is_refused() -> Result<()> {
    let (queue, words) = (queue(), [1u32; 8]);
    let bytes: &[u8] = bytemuck::cast_slice(&words);
    let outcome = queue.region(copy_in(&bytes[1..]), |_| sum(&queue, &words[1..]));
    assert_fails(outcome, ErrorKind::InvalidArgument, &["alignment of 4"]);
    Ok(())
}

#[test]
fn each_gpu_has_its_own_table() {
    isolated(&[("CUHEAP_SIM_GPUS", "2")], || {
        let (first, second) = (queue(), Queue::open(1).unwrap());
        let mut data = entered(&first, vec![1u32; 4]).unwrap();
        add(&first, &mut data, 4, 1).unwrap();
        assert!(!second.is_present(&data));
        assert_eq!((sum(&first, &data), sum(&second, &data)), (Ok(8), Ok(4)));

        let mut on_first = first.zeros::<u32>(4).unwrap();
        assert_fails(
            add(&second, &mut on_first, 4, 1),
            ErrorKind::InvalidArgument,
            &["GPU 0"],
        );
    });
}

#[test]
fn a_number_is_the_target_of_a_reduction() {
    under(EVERY_POLICY, |queue| {
        let (mut total, mut on_heap) = (0i64, Box::new(5u32));
        sum_into(queue, &[1u32, 2, 3], 3, &mut total)?;
        assert_eq!(total, 6);
        add(queue, &mut *on_heap, 1, 2)?;
        sum_into(queue, &*on_heap, 1, &mut total)?;
        assert_eq!((*on_heap, total), (7, 7));

        let (kernel, mut sum) = (kernels::load(queue.context(), "add_f32"), 1.5f32);
        let mut launch = queue.launch(&kernel);
        launch.arg(1u64).arg(2.0f32).read_write(&mut sum);
        // SAFETY: these are the kernel's parameters.
        unsafe { launch.run(GRID) }?;
        assert_eq!(sum, 3.5);
        Ok(())
    });
}
