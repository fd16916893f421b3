//! Work on different queues waits for just the work that it conflicts with.

use std::thread;

use cuheap::cudarc::driver::CudaContext;
use cuheap::{Device, Pinned, Queue, Result};
use cuheap_support::kernels;

use crate::common::*;

#[test]
fn conflicting_work_waits() -> Result<()> {
    let (slow, fast) = (queue(), queue());
    let mut data = entered(&slow, vec![1u32; 100])?;

    stall(&slow, A_WHILE);
    add(&slow, &mut data[..60], 60, 1)?;
    assert_eq!(sum(&fast, &data[50..])?, 60, "a read after a write");

    let mut total = Device::new(&slow, 0u64)?;
    stall(&slow, A_WHILE);
    sum_into(&slow, &data, 100, &mut total)?;
    fill(&fast, &mut data[99..], 1, 0)?;
    assert_eq!(total.get(&fast)?, 160, "a write after a read");

    stall(&slow, A_WHILE);
    fill(&slow, &mut data, 100, 7)?;
    fast.update_device(&data[..10])?;
    assert_eq!(sum(&fast, &data)?, 640, "an upload after a write");
    Ok(())
}

#[test]
fn a_run_of_kernels_on_one_queue_is_waited_for_as_a_whole() -> Result<()> {
    let (slow, fast) = (queue(), queue());
    let mut data = entered(&slow, vec![1u32; 100])?;
    let mut total = Device::new(&slow, 0u64)?;
    for _ in 0..2 {
        add(&slow, &mut data, 100, 1)?;
        stall(&slow, A_WHILE);
        sum_into(&slow, &data, 100, &mut total)?;
    }
    assert_eq!(sum(&fast, &data)?, 300);
    fill(&fast, &mut data, 100, 0)?;
    assert_eq!(total.get(&fast)?, 300);

    // A write that follows this queue's own read must still wait for the other queue's.
    stall(&slow, A_WHILE);
    sum_into(&slow, &data, 100, &mut total)?;
    assert_eq!(sum(&fast, &data)?, 0);
    fill(&fast, &mut data, 100, 1)?;
    assert_eq!(total.get(&fast)?, 0);
    Ok(())
}

#[test]
fn other_work_does_not() {
    under(&[PLAIN], |slow| {
        let fast = slow.sibling()?;
        let mut data = entered(slow, vec![1u32; 100])?;
        let mut total = Device::new(slow, 0u64)?;
        assert_eq!(sum(&fast, &data)?, 100);
        stall(slow, FOR_EVER);
        add(slow, &mut data[..30], 30, 1)?;
        sum_into(slow, &data[30..60], 30, &mut total)?;

        add(&fast, &mut data[60..], 40, 1)?;
        fast.update_device(&data[90..])?;
        fast.update_host(&mut data[30..])?;
        assert_eq!((sum(&fast, &data[30..])?, data[60]), (100, 2));
        assert!(!slow.is_idle()?);
        Ok(())
    });
}

#[test]
fn boxes_and_cudarc_slices_order_launches_too() -> Result<()> {
    for tracks in [true, false] {
        let context = CudaContext::new(0)?;
        if !tracks {
            // SAFETY: only queues use the slices.
            unsafe { context.disable_event_tracking() };
        }
        let (slow, fast) = (
            Queue::from(context.new_stream()?),
            Queue::from(context.new_stream()?),
        );
        let (mut pinned, mut device) = (
            Pinned::from_slice(&[1u32]),
            Device::from_slice(&fast, &[1u32])?,
        );
        let mut slice = fast.upload(&[1u32])?;
        for (queue, value) in [(&slow, 5), (&fast, 6)] {
            stall(queue, A_WHILE * (6 - value));
            fill(queue, &mut slice, 1, value)?;
            fill(queue, &mut device, 1, value)?;
            fill(queue, &mut pinned, 1, value)?;
        }
        slow.synchronize()?;
        assert_eq!(
            [
                fast.download(&slice)?[0],
                fast.download(&device)?[0],
                pinned[0]
            ],
            [6; 3]
        );
    }
    Ok(())
}

#[test]
fn threads_may_name_the_same_mappings_in_either_order() -> Result<()> {
    let queue = queue();
    let kernel = kernels::load(queue.context(), "multiply_add_f32");
    let (two, three) = (
        entered(&queue, vec![2.0f32])?,
        entered(&queue, vec![3.0f32])?,
    );
    let accumulate = |b: &[f32], c: &[f32]| {
        let queue = queue.sibling()?;
        let mut total = entered(&queue, vec![0.0f32])?;
        for round in 0..2000 {
            if round % 50 == 0 {
                queue.update_device(b)?;
            }
            // SAFETY: each slice has one element.
            unsafe {
                queue
                    .launch(&kernel)
                    .arg(1u64)
                    .read(b)
                    .read(c)
                    .read_write(&mut total)
                    .run(GRID)
            }?;
        }
        exited(&queue, total)
    };
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(accumulate(&two, &three), Ok(vec![12_000.0])));
        scope.spawn(|| assert_eq!(accumulate(&three, &two), Ok(vec![12_000.0])));
    });
    Ok(())
}

#[test]
fn threads_share_a_mapping() -> Result<()> {
    let queue = queue();
    let constant = entered(&queue, vec![1u32; 1000])?;
    let mut parts = entered(&queue, vec![0u32; 4000])?;
    thread::scope(|scope| {
        for part in parts.chunks_mut(1000) {
            scope.spawn(|| {
                let queue = queue.sibling().unwrap();
                for _ in 0..100 {
                    queue.update_device(&constant).unwrap();
                    add(&queue, part, 1000, 1).unwrap();
                    assert_eq!(sum(&queue, &constant), Ok(1000));
                }
            });
        }
    });
    assert_eq!(exited(&queue, parts)?, [100; 4000]);
    Ok(())
}
