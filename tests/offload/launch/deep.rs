//! Nested data under each policy.

use cuheap::{Queue, Result};
use cuheap_support::kernels;

use crate::common::*;

fn add_deep(queue: &Queue, planes: &mut [Vec<Vec<u32>>], value: u32) -> Result<()> {
    let kernel = kernels::load(queue.context(), "add_three_levels_u32");
    let mut launch = queue.launch(&kernel);
    // SAFETY: these are the kernel's parameters.
    unsafe { launch.arg(value).read_write_deep(planes).run(GRID) }
}

#[test]
fn rows_of_any_size_give_the_same_answer_under_every_policy() {
    under(EVERY_POLICY, |queue| {
        for lens in [&[1, 0, 5][..], &[1000; 700], &[3, 700_001, 40_000, 1 << 20]] {
            let row = |first: u32, len: u32| (first..first + len).collect::<Vec<_>>();
            let plane = |first| lens.iter().map(|&len| row(first, len)).collect::<Vec<_>>();
            let mut planes = [plane(0), plane(100)];
            add_deep(queue, &mut planes, 7)?;
            assert!(planes == [plane(7), plane(107)], "{} rows", lens.len());
        }
        Ok(())
    });
}

#[test]
fn an_entered_row_gives_the_same_answer_under_every_policy() {
    under(EVERY_POLICY, |queue| {
        const N: usize = 10_000;
        let mut planes = [vec![entered(queue, vec![1u32; N])?, vec![1; N]]];
        add(queue, &mut planes[0][0], N, 10)?;
        add_deep(queue, &mut planes, 1)?;
        add(queue, &mut planes[0][0], N, 100)?;
        let [mut rows] = planes;
        assert!(exited(queue, rows.remove(0))? == [112; N]);
        assert!(rows == [[2; N]]);
        Ok(())
    });
}
