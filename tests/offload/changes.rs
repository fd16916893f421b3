//! A change by the host that no update announces is found, unless it is meant.

use cuheap::clause::{copy, copy_in, delete, present};
use cuheap::{ErrorKind, Pinned, Result};

use crate::common::*;

/// The settings under which this build compares.
const COMPARING: &[Variables] = match cfg!(debug_assertions) {
    true => SEPARATE,
    false => &[COMPARED, STRICT],
};

#[test]
fn the_gpu_does_not_read_a_mirror_that_the_host_has_left_behind() {
    type Change = fn(Vec<u32>) -> Vec<u32>;
    let refill: Change = |mut data| {
        data.clear();
        data.extend([2; 4]);
        data
    };
    let collect: Change = |data| data.into_iter().map(|value| 2 * value).collect();
    let set_boundary: Change = |mut data| {
        data[3] = 5;
        data
    };
    under(COMPARING, |queue| {
        for (change, first) in [(refill, 0), (collect, 0), (set_boundary, 3)] {
            let data = change(entered(queue, vec![1u32; 4])?);
            let element = format!("element {first} of {}", shown(&data));
            let words = [&element, "changes.rs:", "`update_device`", "`.separate()`"];
            assert_fails(sum(queue, &data), ErrorKind::HostChanged, &words);
            let viewed: Result<()> = queue.mirrors(present(&data), |_| Ok(()));
            assert_fails(viewed, ErrorKind::HostChanged, &words);
            assert_eq!(sum(queue, &data[..first])?, first as u64);
            queue.update_device(&data[first..])?;
            assert_eq!(sum(queue, &data)?, 8);
            queue.exit(delete(&data))?;
        }
        Ok(())
    });
}

#[test]
fn a_download_does_not_undo_a_later_change() {
    under(COMPARING, |queue| {
        let mut data = entered(queue, vec![1u32; 4])?;
        data.fill(9);
        fill(queue, &mut data, 4, 2)?;
        data[1] = 7;
        let outcome = queue.update_host(&mut data);
        assert_fails(outcome, ErrorKind::HostChanged, &["element 1", "undo"]);
        queue.update_device(&data[1..2])?;
        assert_eq!(exited(queue, data)?, [2, 7, 2, 2]);
        Ok(())
    });
}

#[test]
fn a_change_after_a_queued_download_is_found() {
    under(COMPARING, |queue| {
        let mut data = entered(queue, vec![1u32; 4])?;
        stall(queue, A_WHILE);
        add(queue, &mut data, 4, 1)?;
        queue.scope(|scope| scope.update_host(&mut data).map(drop))?;
        assert_eq!(sum(queue, &data)?, 8);
        data[0] = 0;
        assert_fails(sum(queue, &data), ErrorKind::HostChanged, &[]);
        Ok(())
    });
}

#[test]
fn a_comparison_does_not_wait_for_a_box() {
    under(&[COMPARED], |queue| {
        let (mut boxed, other) = (Pinned::from_slice(&[1u32; 4]), queue.sibling()?);
        let on_gpu = cuheap::Device::from_slice(queue, &boxed)?;
        queue.enter(copy_in(&boxed))?;
        stall(&other, FOR_EVER);
        drop(other.copy_async(&on_gpu, &mut boxed)?);
        add(queue, &mut boxed, 4, 1)?;
        assert!(!other.is_idle()?);
        Ok(())
    });
}

#[test]
fn separate_data_differs_from_its_mirror_under_every_policy() {
    under(EVERY_POLICY, |queue| {
        let mut data = vec![1u32; 4];
        queue.region(copy(&mut data).separate(), |data| {
            data.fill(5);
            add(queue, data, 4, 1)
        })?;
        assert_eq!(data, [2; 4]);
        Ok(())
    });
}
