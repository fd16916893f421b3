//! Managed memory is used where it is.

use cuheap::clause::{copy, copy_in, present};
use cuheap::{ErrorKind, Linked, Managed, Queue, Result, profile};
use cuheap_support::{kernels, on_simulator, sim};

use crate::common::*;

fn sum_rows(queue: &Queue, rows: &(impl Linked + ?Sized), sums: &mut [f32]) -> Result<()> {
    let kernel = kernels::load(queue.context(), "sum_rows_f32");
    let layout = kernels::vec_layout();
    // SAFETY: the tests pass a `Vec<f32>` on the managed heap for each sum.
    unsafe {
        queue
            .launch(&kernel)
            .arg(sums.len())
            .arg(layout)
            .read_linked(rows)
            .write(sums)
            .run(GRID)
    }
}

fn triangle() -> Vec<Vec<f32>> {
    (0..100).map(|len| vec![2.0; len]).collect()
}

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
fn linked_data_must_be_managed() {
    under(&[PLAIN], |queue| {
        let rows = triangle();
        let words = [&shown(&rows), "managed.rs:", "CUHEAP_POLICY=managed"];
        assert_fails(
            sum_rows(queue, &rows, &mut [0.0; 100]),
            ErrorKind::NotPresent,
            &words,
        );
        Ok(())
    });
    under(&[MANAGED], |queue| {
        let outcome = sum_rows(queue, &[vec![1.0f32]], &mut [0.0]);
        assert_fails(outcome, ErrorKind::NotPresent, &["on the stack"]);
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
        queue.region(copy_in(&mut data), |data| add(queue, data, 4, 1))?;
        assert_eq!(data, [1; 4]);
        Ok(())
    });
}
