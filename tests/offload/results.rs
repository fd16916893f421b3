//! What a kernel wrote reaches the host, or is given up on purpose, or is an error.

use cuheap::clause::{copy, copy_in, copy_out, create, delete, present};
use cuheap::profile::{self, Activity};
use cuheap::{ErrorKind, Queue, Rect, Result};
use cuheap_support::kernels;

use crate::common::*;

#[test]
fn the_end_of_a_region_downloads_only_what_the_gpu_wrote() {
    under(EVERY_POLICY, |queue| {
        let mut data = vec![1u32; 4];
        profile::start();
        queue.region(copy(&mut data), |data| {
            data.fill(2);
            Ok(())
        })?;
        assert_eq!((data[3], profile::take().count(Activity::Download)), (2, 0));

        let threes = queue.upload(&[3u32; 4])?;
        queue.region(copy(&mut data), |data| queue.copy(&threes, data))?;
        assert_eq!(data, [3; 4]);

        queue.region(copy(&mut data), |data| {
            add(queue, &mut data[1..], 3, 1)?;
            queue.update_host(&mut data[3..])?;
            (data[0], data[3]) = (7, 10 * data[3]);
            Ok(())
        })?;
        assert_eq!(data, [7, 4, 4, 40]);
        Ok(())
    });
}

#[test]
fn results_under_copy_in_are_an_error_unless_they_are_given_up() {
    under(SEPARATE, |queue| {
        let mut data = vec![1u32; 4];
        let words = [&shown(&data), "results.rs:", "`copy_out`", "`.discard()`"];
        let outcome = queue.region(copy_in(&mut data), |data| add(queue, data, 4, 1));
        assert_fails(outcome, ErrorKind::LostResults, &words);
        queue.region(copy_in(&mut data).discard(), |data| add(queue, data, 4, 1))?;
        queue.region(create(&mut data), |data| fill(queue, data, 4, 9))?;
        assert_eq!((data[0], queue.mappings()), (1, vec![]));

        queue.enter(copy_in(&data))?;
        add(queue, &mut data, 4, 1)?;
        assert_fails(queue.exit(present(&data)), ErrorKind::LostResults, &words);
        assert_eq!(exited(queue, data)?, [2; 4]);
        Ok(())
    });
}

#[test]
fn a_kernel_that_writes_a_part_needs_only_that_part_updated() {
    under(EVERY_POLICY, |queue| {
        let mut data = vec![1u32; 3 << 20];
        let mut add_to_front = |len| {
            queue.region(copy_in(&mut data), |data| {
                add(queue, data, len, 1)?;
                queue.update_host(&mut data[..2 << 20])
            })
        };
        add_to_front(2 << 20)?;
        match add_to_front((2 << 20) + 1) {
            Ok(()) => assert_eq!(data[2 << 20], 2),
            outcome => assert_fails(outcome, ErrorKind::LostResults, &[]),
        }
        assert_eq!(data[0], 3);
        Ok(())
    });
}

#[test]
fn halves_leave_together_or_not_at_all() {
    under(SEPARATE, |queue| {
        let mut data = entered(queue, vec![1u32; 4])?;
        add(queue, &mut data, 4, 1)?;
        let (front, back) = data.split_at_mut(2);
        let words = [&shown(back)[..]];
        assert_fails(queue.exit(copy_out(front)), ErrorKind::LostResults, &words);
        queue.exit((copy_out(front), copy_out(back)))?;
        assert_eq!((&data[..], queue.mappings()), (&[2; 4][..], vec![]));
        Ok(())
    });
}

#[test]
fn strided_updates_count_for_just_their_cells() {
    under(&[PLAIN], |queue| {
        let column = |index| Rect::new(0..3, index..index + 1, 3);
        let mut matrix = entered(queue, vec![1u32; 9])?;
        add(queue, &mut matrix, 9, 1)?;
        (0..3).try_for_each(|index| queue.update_host_2d(&mut matrix, column(index)))?;
        add(queue, &mut matrix[4..5], 1, 1)?;
        matrix[0] = 7;
        assert_eq!(exited(queue, matrix)?, [7, 2, 2, 2, 3, 2, 2, 2, 2]);
        Ok(())
    });
}

/// Fills the first `len` elements of the one mapping through its bare address.
fn fill_by_address(queue: &Queue, len: usize, value: u32) -> Result<()> {
    let kernel = kernels::load(queue.context(), "fill_u32");
    let address: u64 = queue.mappings()[0].device_address;
    stall(queue, A_WHILE / 4);
    // SAFETY: the mapping has `len` of `u32`, and outlasts the kernel on this queue.
    unsafe {
        queue
            .launch(&kernel)
            .arg(len)
            .arg(value)
            .arg(address)
            .run(GRID)
    }
}

#[test]
fn what_a_kernel_writes_through_the_address_of_a_mirror_arrives() {
    under(SEPARATE, |queue| {
        let mut data = vec![1u32; 4];
        queue.enter(create(&data))?;
        fill_by_address(queue, 3, 5)?;
        assert_eq!(sum(queue, &data)?, 15);
        queue.update_host(&mut data)?;
        assert_eq!(data, [5, 5, 5, 0]);
        fill_by_address(queue, 4, 6)?;
        queue.exit(copy_out(&mut data))?;
        assert_eq!(data, [6; 4]);

        let outcome = queue.region(copy_in(&mut data), |_| fill_by_address(queue, 4, 7));
        assert_fails(outcome, ErrorKind::LostResults, &[]);
        queue.region(copy_in(&data), |_| fill_by_address(queue, 0, 7))
    });
}

#[test]
fn looking_at_the_table_changes_nothing() {
    under(&[PLAIN], |queue| {
        let data = vec![1u32; 4];
        queue.enter(create(&data))?;
        assert!(format!("{:?}", queue.mappings()).contains("device_address"));
        assert_fails(sum(queue, &data), ErrorKind::NeverWritten, &[]);
        queue.exit(delete(&data))
    });
}
