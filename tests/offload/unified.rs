//! A `Unified` buffer is always present, and has one set of values.

use cuheap::clause::{copy, copy_in, copy_out, create, present};
use cuheap::{ErrorKind, Unified};

use crate::common::*;

#[test]
fn entering_a_buffer_makes_no_second_copy() {
    under(EVERY_POLICY, |queue| {
        let mut data = Unified::from(vec![1u32; 4]);
        queue.enter(copy_in(&data))?;
        assert_eq!(queue.mappings(), []);
        add(queue, &mut data, 4, 1)?;
        add(queue, &mut data[..], 4, 10)?;
        add(queue, &mut data, 4, 100)?;
        queue.exit(copy_out(&mut data))?;
        assert_eq!(*data, [112; 4]);
        Ok(())
    });
}

#[test]
fn a_region_gives_a_buffer_its_results_under_any_clause() {
    under(EVERY_POLICY, |queue| {
        let mut data = Unified::from(vec![1u32; 4]);
        add(queue, &mut data, 4, 1)?;
        queue.region(copy(&mut data), |data| add(queue, data, 4, 1))?;
        queue.region(copy_in(&mut data), |data| add(queue, data, 4, 1))?;
        queue.region(present(&mut data), |data| add(queue, data, 4, 1))?;
        queue.region(create(&mut data), |data| fill(queue, &mut data[3..], 1, 0))?;
        queue.region(create(&mut data), |_| Ok(()))?;
        add(queue, &mut data, 4, 1)?;
        assert_eq!(*data, [6, 6, 6, 1]);
        Ok(())
    });
}

#[test]
fn the_forms_that_need_a_mirror_are_refused() {
    let (queue, mut data) = (queue(), Unified::from(vec![1u32; 4]));
    let refused = |outcome| assert_fails(outcome, ErrorKind::InvalidArgument, &["`Unified`"]);
    refused(queue.enter(create(&data).zeroed()));
    refused(queue.scope(|scope| scope.enter(copy_in(&data)).map(drop)));
    refused(queue.scope(|scope| scope.update_device(&data).map(drop)));
    refused(queue.scope(|scope| scope.update_host(&mut data).map(drop)));
}
