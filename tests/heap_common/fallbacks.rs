//! Limits, refusals and missing drivers: the heap serves plain memory, counts it and says so once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use cuheap::{Fallback, Kind, Policy, kind_of};
use cuheap_support::{isolated, sim};

use super::{
    ALL_PINNED, MANAGED, MIB, PINNED, PLAIN, SIMULATOR, counters, filled, holds_only, says, with,
};
use crate::{DRIVER_VISIBLE, HEAP};

#[test]
fn every_policy_runs_with_no_usable_driver() {
    for (machine, reason, words) in [
        (
            ("CUHEAP_SIM", "none"),
            Fallback::NoDriver,
            "no CUDA driver was found",
        ),
        (("CUHEAP_SIM_HIDE", "*"), Fallback::NoDriver, "lacks cuInit"),
        (
            ("CUHEAP_SIM_HIDE", "cuMemHostRegister*"),
            Fallback::NoDriver,
            "lacks cuMemHostRegister",
        ),
        (("CUHEAP_SIM_GPUS", "0"), Fallback::NoDevice, "sees no GPU"),
    ] {
        for (policy, wanted) in [
            (PLAIN, None),
            (PINNED, Some(Kind::Pinned)),
            (ALL_PINNED, Some(Kind::Pinned)),
            (MANAGED, Some(Kind::Managed)),
        ] {
            let (reason, words) = match wanted {
                Some(Kind::Managed) if !DRIVER_VISIBLE => (Fallback::Unsupported, "driver_visible"),
                _ => (reason, words),
            };
            says(
                &with(policy, &[machine]),
                wanted.map(|_| words).as_slice(),
                || {
                    // Even a panic that is caught would abort a program built with `panic = "abort"`.
                    std::panic::set_hook(Box::new(|_| std::process::abort()));
                    for len in [10, 5 * MIB, 10, 50 * MIB] {
                        let block = filled(len, 9);
                        assert_eq!(kind_of(block.as_ptr()), Kind::Plain);
                        assert!(holds_only(&block, 9));
                    }
                    assert!(wanted.is_none_or(|kind| counters(kind).fallbacks_for(reason) > 0));
                    assert!(!HEAP.outlook(Policy::Pinned).as_asked);
                    cuheap::trim();
                },
            );
        }
    }
}

#[test]
fn a_device_that_does_not_exist_is_named() {
    says(
        &with(PINNED, &[("CUHEAP_DEVICE", "77")]),
        &["no GPU 77"],
        || {
            assert_eq!(kind_of(filled(MIB, 1).as_ptr()), Kind::Plain);
        },
    );
}

#[test]
fn a_refused_pin_affects_only_its_block() {
    says(
        &with(PINNED, &[("CUHEAP_SIM_MAX_PIN_BYTES", "16777216")]),
        &["cuMemHostRegister"],
        || {
            for _ in 0..2 {
                let block = filled(64 * MIB, 4);
                assert_eq!(kind_of(block.as_ptr()), Kind::Plain);
                assert!(holds_only(&block, 4));
            }
            assert_eq!(counters(Kind::Pinned).fallbacks_for(Fallback::Refused), 2);
            assert_eq!(kind_of(filled(12 * MIB, 1).as_ptr()), Kind::Pinned);
            assert!(counters(Kind::Pinned).reserved < 32 * MIB);
        },
    );
}

#[test]
fn pinned_bytes_stay_under_the_limit() {
    for policy in [PINNED, ALL_PINNED] {
        says(
            &with(policy, &[("CUHEAP_PINNED_LIMIT", "64M")]),
            &["CUHEAP_PINNED_LIMIT"],
            || {
                let sizes = (0..3000).map(|index| if index % 50 == 0 { 3 * MIB } else { 20_000 });
                let blocks: Vec<_> = sizes.map(|len| filled(len, 1)).collect();
                let is_pinned = |block: &&Vec<u8>| kind_of(block.as_ptr()) == Kind::Pinned;
                let pinned: usize = blocks.iter().filter(is_pinned).map(Vec::len).sum();
                assert!((48 * MIB..=64 * MIB).contains(&pinned), "{pinned}");
                assert!(counters(Kind::Pinned).peak_reserved <= 64 * MIB);
                assert!(counters(Kind::Pinned).fallbacks_for(Fallback::LimitReached) > 0);
                drop(blocks);
                assert_eq!(kind_of(filled(20 * MIB, 1).as_ptr()), Kind::Pinned);
            },
        );
    }
}

#[test]
fn a_refusal_of_one_kind_does_not_hold_back_another() {
    isolated(&with(MANAGED, &[("CUHEAP_PINNED_LIMIT", "64K")]), || {
        let refused = cuheap::pinned_scope(|| [(); 3].map(|()| filled(60_000, 1)));
        assert_eq!(kind_of(refused[2].as_ptr()), Kind::Plain);
        // SAFETY: the block is never copied to or from a GPU.
        let managed = unsafe { cuheap::managed_scope(|| filled(100, 1)) };
        assert_eq!(kind_of(managed.as_ptr()), Kind::Managed);
    });
}

#[test]
fn freed_small_blocks_make_room_for_a_large_one() {
    says(
        &with(PINNED, &[("CUHEAP_PINNED_LIMIT", "64M")]),
        &[],
        || {
            let blocks: Vec<_> = (0..700).map(|_| filled(64 << 10, 1)).collect();
            assert!(
                blocks
                    .iter()
                    .all(|block| kind_of(block.as_ptr()) == Kind::Pinned)
            );
            drop(blocks);
            assert_eq!(kind_of(filled(60 * MIB, 1).as_ptr()), Kind::Pinned);
        },
    );
}

#[test]
fn a_slow_pin_does_not_stall_threads_with_warm_memory() {
    isolated(
        &with(ALL_PINNED, &[SIMULATOR, ("CUHEAP_RESERVE", "30M")]),
        || {
            let churn = || {
                for len in [24, 3000, 200_000, 3 * MIB].repeat(50) {
                    assert_eq!(kind_of(filled(len, 1).as_ptr()), Kind::Pinned);
                }
            };
            // The reserve keeps this memory warm, however slowly the test runs.
            churn();
            let pins = sim::calls("cuMemHostRegister");
            sim::set_pin_delay(Duration::from_secs(3600));
            static PINNED_AT_LAST: AtomicBool = AtomicBool::new(false);
            thread::spawn(|| {
                kind_of(filled(1024 * MIB, 1).as_ptr());
                PINNED_AT_LAST.store(true, Relaxed);
            });
            super::eventually(|| sim::calls("cuMemHostRegister") > pins);
            churn();
            assert!(!PINNED_AT_LAST.load(Relaxed));
        },
    );
}

#[test]
fn the_outlook_agrees_with_what_the_heap_does() {
    for (variables, kind) in super::policies() {
        isolated(variables, || {
            let outlook = HEAP.outlook(cuheap::settings().policy());
            assert_eq!(outlook.kind, kind, "{outlook:?}");
            assert_eq!(kind_of(filled(MIB, 1).as_ptr()), kind);
        });
    }
    isolated(&[SIMULATOR], || {
        assert_eq!(HEAP.outlook(Policy::Managed).as_asked, DRIVER_VISIBLE);
        assert_eq!(sim::calls("cuMemAllocManaged"), 0);
    });
}
