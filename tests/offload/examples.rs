//! The examples print their promised results under each policy.

// Each example chooses the driver, as this binary does.
#[path = "../../examples/conjugate_gradient.rs"]
mod conjugate_gradient;
#[path = "../../examples/hoist.rs"]
mod hoist;
#[path = "../../examples/jacobi.rs"]
mod jacobi;
#[path = "../../examples/overlap.rs"]
mod overlap;
#[path = "../../examples/present.rs"]
mod present;
#[path = "../../examples/saxpy.rs"]
mod saxpy;
#[path = "../../examples/subroutines.rs"]
mod subroutines;

use std::time::Duration;

use cuheap::clause::copy_in;
use cuheap_support::{isolated_outcome, platform};

use crate::common::*;

/// Checks that `main` succeeds and prints each of `expected(variables)`, in order.
#[track_caller]
fn check(main: fn() -> cuheap::Result<()>, expected: impl Fn(Variables) -> Vec<&'static str>) {
    for variables in allowed(EVERY_POLICY) {
        let Some(outcome) = isolated_outcome(variables, || main().unwrap()) else {
            continue;
        };
        assert!(outcome.status.success(), "{variables:?}: {outcome:?}");
        let mut rest = outcome.stdout.as_str();
        for text in expected(variables) {
            let found = rest.split_once(text);
            rest = found
                .unwrap_or_else(|| panic!("{variables:?}: no {text:?} in\n{}", outcome.stdout))
                .1;
        }
    }
}

#[test]
fn saxpy_averages_5_by_the_path_of_its_policy() {
    check(saxpy::main, |variables| {
        let path = match variables {
            PLAIN => "staged (the host memory is pageable)",
            PINNED => "direct DMA (the host memory is pinned)",
            TWINS => "direct DMA (the heap is pinned through its twin mapping)",
            STRICT => "the host end is managed memory",
            _ => {
                return vec![
                    platform(),
                    "average 5\n",
                    "implicit prefetch",
                    " 2 ",
                    "no copy",
                ];
            }
        };
        vec![
            platform(),
            "average 5\n",
            "implicit upload",
            " 2 ",
            path,
            "implicit download",
            " 1 ",
            path,
        ]
    });
}

#[test]
fn subroutines_share_one_upload() {
    check(subroutines::main, |variables| {
        let uploads = if variables == MANAGED {
            "uploads: 0\n"
        } else {
            "uploads: 1\n"
        };
        vec![
            "sum 5050\n",
            "squares 338350\n",
            "mapped: 2475\n",
            uploads,
            "box: 2475\n",
        ]
    });
}

#[test]
fn hoisting_turns_300_transfers_into_3() {
    const Y: &str = "y[5..10] = [505.0, 606.0, 707.0, 808.0, 909.0]";
    check(hoist::main, |variables| match variables {
        MANAGED => vec![Y, ", 0 transfers", Y, ", 0 transfers"],
        _ => vec![
            Y,
            ", 3 transfers",
            "upload (mapping)",
            Y,
            ", 300 transfers",
            "implicit upload",
            "hint: ",
        ],
    });
}

#[test]
fn only_managed_memory_is_present_without_a_mapping() {
    check(present::main, |variables| {
        let heap = match variables {
            MANAGED => "heap: average 2\n",
            STRICT => {
                "(1000000 elements) is not present on GPU 0; it is managed memory, but CUHEAP_STRICT"
            }
            _ => "(1000000 elements) is not present on GPU 0; map it",
        };
        vec![
            heap,
            "stack: ",
            "present.rs:",
            "is not present on GPU 0; it is on the stack",
        ]
    });
}

#[test]
fn overlap_matches_the_cpu_and_refuses_an_unwritten_accumulator() {
    check(overlap::main, |variables| match variables {
        MANAGED => vec![
            "matches the CPU: true",
            "with copy_out, matches the CPU: true",
        ],
        _ => vec![
            "matches the CPU: true",
            "with copy_out: ",
            "nothing has written it",
        ],
    });
}

#[test]
fn overlap_is_right_1000_times_under_random_delays() {
    under(&[PLAIN], |queue| {
        let queues = [queue.sibling()?, queue.sibling()?, queue.clone()];
        let mut random = fastrand::Rng::with_seed(5);
        if cuheap_support::on_simulator() {
            cuheap_support::sim::set_jitter(5, Duration::from_micros(50));
        }
        for round in 0..1000 {
            for queue in &queues {
                stall(queue, Duration::from_micros(random.u64(..500)));
            }
            // Now and then a column is long enough to be staged.
            let rows = if round % 100 == 0 {
                100_000
            } else {
                random.usize(1..500)
            };
            assert!(
                overlap::matches_cpu(&queues, rows, |a| copy_in(a))?,
                "round {round}"
            );
        }
        Ok(())
    });
}

/// Checks that `main` prints `expected` under each policy, with each constructor of `Heap`. The kernels round
/// alike on the simulator and on a GPU, so every digit is fixed.
#[track_caller]
fn check_every_heap(main: fn() -> cuheap::Result<()>, expected: &str) {
    const NEW: (&str, &str) = ("TEST_TWINS", "1");
    const OTHERS_BY_NEW: &[Variables] = &[
        &[PLAIN[0], NEW],
        &[MANAGED[0], NEW],
        &[STRICT[0], STRICT[1], NEW],
    ];
    for variables in allowed(EVERY_POLICY).chain(allowed(OTHERS_BY_NEW)) {
        if let Some(outcome) = isolated_outcome(variables, || main().unwrap()) {
            let is_right = outcome.status.success() && outcome.stdout.contains(expected);
            assert!(is_right, "{variables:?}: {outcome:?}");
        }
    }
}

#[test]
fn jacobi_prints_the_same_numbers_on_every_heap_and_moves_only_halos() {
    // Two edges come down. So do both halos, since a `&mut` to one could read it.
    check_every_heap(
        jacobi::main,
        "matches the CPU; the centre is 49.771467644515724\n\
         of 256 rows, each step after the first moved 4 down and 2 up\n",
    );
}

#[test]
fn conjugate_gradient_prints_the_same_numbers_on_every_heap_and_moves_only_products() {
    // One product comes down at the start, and two in each iteration.
    check_every_heap(
        conjugate_gradient::main,
        "254 iterations, residual 9.896198764028806e-11, largest error 1.77280412572145e-11\n\
         2 uploads, and 509 downloads of 4072 bytes in all\n",
    );
}
