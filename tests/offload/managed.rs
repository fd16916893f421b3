//! Managed memory is used where it is.

use cuheap::clause::{copy, copy_in, copy_out, create, delete, present};
use cuheap::{Device, ErrorKind, Managed, Rect, profile};
use cuheap_support::{kernels, on_simulator, sim};

use crate::common::*;

#[test]
fn a_kernel_walks_a_vec_of_vecs_with_no_copy() {
    under(&[MANAGED], |queue| {
        profile::start();
        let expected: Vec<_> = (0..100).map(|len| 2.0 * len as f32).collect();
        let mut sums = vec![0.0; 100];
        sum_rows(queue, &triangle(), &mut sums)?;
        assert_eq!(sums, expected);

        sums.fill(0.0);
        sum_rows(
            queue,
            // SAFETY: cudarc's copies are given no bare slice of it.
            &unsafe { Managed::from_slice(&triangle()) },
            &mut sums,
        )?;
        assert_eq!(sums, expected);
        assert_eq!(profile::report().transfers(), 0);
        Ok(())
    });
}

#[test]
fn a_launch_waits_for_a_managed_slice_and_not_for_a_managed_box() {
    under(&[MANAGED], |queue| {
        struct NotPod(u32);

        let mut bare = vec![1u32; 4];
        stall(queue, A_WHILE);
        add(queue, &mut bare, 4, 1)?;
        assert_eq!(bare, [2; 4]);

        let kernel = kernels::load(queue.context(), "add_u32");
        // SAFETY: cudarc's copies are given no bare slice of it.
        let (mut boxed, mut other) = (unsafe { Managed::from_slice(&[1u32; 4]) }, unsafe {
            Managed::new(NotPod(1))
        });
        stall(queue, 5 * A_WHILE);
        add(queue, &mut boxed, 4, 1)?;
        // SAFETY: the box holds one `u32`.
        unsafe {
            queue
                .launch(&kernel)
                .arg(1u64)
                .arg(5u32)
                .read_write_linked(&mut other)
                .run(GRID)
        }?;
        assert!(!queue.is_idle()?);
        assert_eq!((other.0, boxed[3]), (6, 2));
        Ok(())
    });
}

#[test]
fn managed_data_counts_as_present_and_is_prefetched() {
    under(&[MANAGED], |queue| {
        let mut data = vec![1u32; 100_000];
        assert!(queue.is_present(&data));
        queue.enter(copy_in(&data))?;
        queue.update_device(&data)?;
        queue.region(present(&mut data), |data| add(queue, data, 100_000, 1))?;
        assert_eq!((data[99_999], queue.mappings().len()), (2, 0));
        if on_simulator() {
            assert_eq!(sim::prefetches().len(), 1);
        }
        Ok(())
    });
}

#[test]
fn managed_data_is_its_own_mirror() {
    under(&[MANAGED], |queue| {
        let mut data = vec![1u32; 4];
        let address = data.as_mut_ptr();
        queue.mirrors(copy(&mut data), |mut view| {
            assert_eq!(view.fenced_mut_ptr()?, address);
            stall(queue, A_WHILE);
            add(queue, &mut view, 4, 1)
        })?;
        assert_eq!(data, [2; 4]);
        Ok(())
    });
}

#[test]
fn strict_mode_shows_a_missing_update() {
    under(&[STRICT], |queue| {
        let mut data = vec![1u32; 4];
        let outcome = queue.region(copy_in(&mut data), |data| add(queue, data, 4, 1));
        assert_fails(outcome, ErrorKind::LostResults, &[]);
        Ok(())
    });
}

#[test]
fn zeroed_gives_the_same_answer_under_every_policy() {
    under(EVERY_POLICY, |queue| {
        let mut data = vec![9u32; 4];
        queue.region(copy_out(&mut data).zeroed(), |data| add(queue, data, 4, 1))?;
        assert_eq!(data, [1; 4]);
        let sum_of_zeroed = |data: &[u32]| queue.region(create(data).zeroed(), |it| sum(queue, it));
        assert_eq!((sum_of_zeroed(&data)?, data[0]), (0, 1));

        // Present data is not zeroed.
        assert_eq!(
            queue.region(copy_in(&data), |it| sum_of_zeroed(&it[1..]))?,
            3
        );
        queue.enter(copy_in(&data))?;
        assert_eq!(sum_of_zeroed(&data)?, 4);
        queue.exit(delete(&data))?;
        assert_eq!(sum_of_zeroed(&data)?, 0);
        Ok(())
    });
}

#[test]
fn enter_refuses_data_that_the_managed_limit_has_made_plain() {
    under(&[LITTLE_MANAGED], |queue| {
        let mut data = vec![1u32; OVER_THE_LIMIT];
        let words = [&shown(&data), "CUHEAP_MANAGED_LIMIT", "`.separate()`"];
        assert_fails(queue.enter(copy_in(&data)), ErrorKind::LimitReached, &words);
        let outcome = queue.update_host(&mut data);
        assert_fails(outcome, ErrorKind::NotPresent, &words[..2]);

        queue.region(copy(&mut data), |data| add(queue, data, 1, 1))?;
        queue.enter(copy_in(&data).separate())?;
        add(queue, &mut data, 1, 1)?;
        assert_eq!(exited(queue, data)?[0], 3);
        Ok(())
    });
}

#[test]
fn an_upload_leaves_its_managed_source_on_the_host() {
    const SIMULATED_MANAGED: Variables = &[MANAGED[0], SIMULATED[0]];
    under(&[SIMULATED_MANAGED], |queue| {
        const SIDE: usize = 1024;
        let data: Vec<u32> = (0..(SIDE * SIDE) as u32).collect();
        let mut on_gpu = Device::<[u32]>::zeroed(queue, data.len())?;
        let block = || Rect::new(0..SIDE, 1..SIDE, SIDE);
        let migrations = sim::migrations_during(|| {
            queue.copy(&data, &mut on_gpu).unwrap();
            queue.copy_2d(&data, block(), &mut on_gpu, block()).unwrap();
            queue.synchronize().unwrap();
        });
        assert_eq!(migrations.count, 0);
        let places = sim::places(data.as_ptr(), size_of_val(&data[..]));
        assert_eq!(places, [sim::Place::Host]);
        assert!(queue.download(&on_gpu)? == data);
        Ok(())
    });
}
