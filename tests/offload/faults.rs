//! Each driver call fails in turn.

use cuheap::clause::{copy, copy_in};
use cuheap::{Pinned, Queue, Result};
use cuheap_support::sim;

use crate::common::*;

fn program(queue: &Queue, other: &Queue) -> Result<[u32; 3]> {
    let (mut mapped, mut bare, mut boxed) =
        (vec![1u32; 8], [1u32; 8], Pinned::from_slice(&[1u32; 8]));
    queue.region((copy(&mut mapped), copy_in(&[0u8; 8])), |(mapped, _)| {
        add(other, mapped, 8, 1)?;
        other.scope(|scope| scope.update_host(&mut mapped[..4]).map(drop))?;
        queue.update_device(&mapped[..4])?;
        add(queue, &mut bare, 8, 2)?;
        add(queue, &mut boxed, 8, 3)
    })?;
    boxed.wait()?;
    Ok([mapped[0].min(mapped[7]), bare[7], boxed[7]])
}

#[test]
fn the_caller_gets_the_error_or_the_right_result() {
    under(&[SIMULATED], |queue| {
        let other = queue.sibling()?;
        assert_eq!(program(queue, &other)?, [2, 3, 4]);
        let mut errors = 0;
        for nth in 1.. {
            let fault = sim::fail_nth_call(nth, 999);
            let outcome = program(queue, &other);
            let Some(call) = fault.fired() else { break };
            match outcome {
                Ok(results) => assert_eq!(results, [2, 3, 4], "call {nth}, {call}"),
                Err(_) => errors += 1,
            }
            assert_eq!(queue.mappings(), [], "call {nth}, {call}");
            // cudarc parks the error of a drop for its next call.
            let _ = queue.context().check_err();
        }
        assert!(errors > 20, "only {errors} errors");
        Ok(())
    });
}
