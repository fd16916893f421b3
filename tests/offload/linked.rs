//! A kernel follows pointers only into memory that it can reach.

use cuheap::clause::copy_in;
use cuheap::{ErrorKind, Managed, Queue, managed_scope, plain_scope, profile};
use cuheap_support::{kernels, sim};

use crate::common::*;

#[track_caller]
fn assert_refused(queue: &Queue, rows: &[Vec<f32>], words: &[&str]) {
    let outcome = sum_rows(queue, rows, &mut vec![0.0; rows.len()]);
    assert_fails(outcome, ErrorKind::NotPresent, words);
}

#[test]
fn a_kernel_walks_a_vec_of_vecs_on_a_pinned_heap() {
    under(&[ALL_PINNED], |queue| {
        let (mut rows, mut sums) = (triangle(), [0.0; 100]);
        profile::start();
        for extra in [0.0, 1.0] {
            rows.iter_mut().for_each(|row| row.push(extra));
            sum_rows(queue, &rows, &mut sums)?;
            assert_eq!(sums, std::array::from_fn(|len| 2.0 * len as f32 + extra));
        }
        assert_eq!(profile::report().count(profile::Activity::Upload), 0);
        Ok(())
    });
}

#[test]
fn a_launch_that_writes_pinned_data_has_ended_when_it_returns() {
    under(&[ALL_PINNED], |queue| {
        let (kernel, mut data) = (kernels::load(queue.context(), "add_u32"), vec![1u32; 4]);
        stall(queue, A_WHILE);
        let mut launch = queue.launch(&kernel);
        launch.arg(4u64).arg(1u32).read_write_linked(&mut data);
        // SAFETY: these are the kernel's parameters.
        unsafe { launch.run(GRID) }?;
        assert_eq!(data, [2; 4]);
        Ok(())
    });
}

#[test]
fn data_out_of_reach_is_refused_with_its_cause() {
    const ALL_TWINS: Variables = &[TWINS[0], TWINS[1], ALL_PINNED[1]];
    for (variables, cure) in [
        (PLAIN, "CUHEAP_POLICY=managed"),
        (PINNED, "set CUHEAP_MIN_SIZE=0"),
        (ALL_TWINS, "twin-mapped"),
    ] {
        under(&[variables], |queue| {
            let rows = triangle();
            assert_refused(queue, &rows, &[&shown(&rows), "linked.rs:", cure]);
            Ok(())
        });
    }
    under(&[MANAGED, ALL_PINNED], |queue| {
        assert_refused(queue, &[vec![1.0f32]], &["on the stack"]);
        Ok(())
    });
}

#[test]
fn a_pinned_vec_of_small_plain_rows_is_refused() {
    under(&[PINNED], |queue| {
        let mut rows = vec![Vec::new(); 4000];
        rows[7] = vec![1.0f32; 1 << 16];
        let mut sums = vec![0.0; rows.len()];
        sum_rows(queue, &rows, &mut sums)?;
        assert_eq!(sums[7], 65536.0);

        rows[3999].push(1.0);
        let row = format!("lead to {:p}", rows[3999].as_ptr());
        assert_refused(queue, &rows, &[&row, "CUHEAP_MIN_SIZE=0"]);
        Ok(())
    });
}

#[test]
fn a_row_from_a_plain_scope_is_refused() {
    under(&[ALL_PINNED], |queue| {
        let mut rows = triangle();
        rows[50] = plain_scope(|| vec![1.0]);
        assert_refused(queue, &rows, &["lead to", "plain"]);
        Ok(())
    });
}

#[test]
fn a_row_that_a_limit_has_made_plain_is_refused() {
    const LITTLE_PINNED: Variables =
        &[ALL_PINNED[0], ALL_PINNED[1], ("CUHEAP_PINNED_LIMIT", "64M")];
    for (variables, limit) in [
        (LITTLE_MANAGED, "CUHEAP_MANAGED_LIMIT"),
        (LITTLE_PINNED, "CUHEAP_PINNED_LIMIT"),
    ] {
        under(&[variables], |queue| {
            let (mut rows, mut sums) = (triangle(), [0.0; 100]);
            let mut deeper = vec![Box::new(Vec::new())];
            sum_rows(queue, &rows, &mut sums)?;
            rows[99] = vec![0.0; OVER_THE_LIMIT];
            assert_refused(queue, &rows, &["lead to", limit]);

            *deeper[0] = std::mem::take(&mut rows[99]);
            assert_fails(
                sum_rows(queue, &deeper, &mut []),
                ErrorKind::NotPresent,
                &[limit],
            );
            Ok(())
        });
    }
}

#[test]
fn a_managed_box_needs_managed_rows() {
    under(&[SIMULATED], |queue| {
        let mut sums = [0.0; 100];
        // SAFETY: cudarc's copies are given no bare slice of it.
        let boxed = || unsafe { Managed::from_slice(&triangle()) };
        let outcome = sum_rows(queue, &boxed(), &mut sums);
        assert_fails(outcome, ErrorKind::NotPresent, &["`managed_scope`"]);
        // SAFETY: cudarc's copies are given none of the rows, and this is no stream callback.
        sum_rows(queue, &unsafe { managed_scope(boxed) }, &mut sums)?;
        assert_eq!((sums[99], sim::violations()), (198.0, 0));
        Ok(())
    });
}

#[test]
fn rows_from_another_allocator_are_refused() {
    const SYSTEM: Variables = &[("TEST_SYSTEM", "1"), SIMULATED[0]];
    under(&[SYSTEM], |queue| {
        // SAFETY: cudarc's copies are given no bare slice of it.
        let boxed = |rows: &[Vec<f32>]| unsafe { Managed::from_slice(rows) };
        sum_rows(queue, &boxed(&[Vec::new()]), &mut [0.0])?;
        let outcome = sum_rows(queue, &boxed(&triangle()), &mut [0.0; 100]);
        assert_fails(outcome, ErrorKind::NotPresent, &["lead to", "plain memory"]);
        Ok(())
    });
}

#[test]
fn a_row_whose_mirror_has_results_is_refused() {
    under(&[ALL_PINNED], |queue| {
        let (mut rows, mut sums) = (triangle(), [0.0; 100]);
        queue.enter(copy_in(&rows[1]))?;
        sum_rows(queue, &rows, &mut sums)?;
        let bits = cuheap::bytemuck::cast_slice_mut::<f32, u32>(&mut rows[1]);
        fill(queue, bits, 1, 7f32.to_bits())?;
        let outcome = sum_rows(queue, &rows, &mut sums);
        assert_fails(outcome, ErrorKind::InvalidArgument, &["mirror", "`exit`"]);
        queue.update_host(&mut rows[1])?;
        sum_rows(queue, &rows, &mut sums)?;
        assert_eq!(sums[1], 7.0);
        Ok(())
    });
}
