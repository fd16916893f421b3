//! The heap under `Heap::driver_visible()`.

#[path = "../heap_common/mod.rs"]
mod common;
mod managed;
mod own_state;

cuheap_support::init!();

#[global_allocator]
// SAFETY: these tests wait for their copies, and their stream callbacks only free.
static HEAP: cuheap::Heap = unsafe { cuheap::Heap::driver_visible() };
const DRIVER_VISIBLE: bool = true;

use common::{MANAGED, MIB, counters, filled, says, with};
use cuheap::{Advice, Fallback, Kind, advise, kind_of};
use cuheap_support::{isolated, sim};

#[test]
fn a_managed_heap_is_refused_without_concurrent_access() {
    says(
        &with(MANAGED, &[("CUHEAP_SIM_CONCURRENT_MANAGED", "0")]),
        &["concurrent managed access"],
        || {
            assert!(
                [1, MIB]
                    .iter()
                    .all(|&len| kind_of(filled(len, 1).as_ptr()) == Kind::Plain)
            );
            assert!(counters(Kind::Managed).fallbacks_for(Fallback::Unsupported) > 0);
            assert_eq!(sim::calls("cuMemAllocManaged"), 0);
        },
    );
}

#[test]
fn a_managed_limit_of_zero_or_nonsense_keeps_the_driver_from_being_asked() {
    for (limit, lines) in [
        ("0", &["limit of 0 B"][..]),
        ("lots", &["limit of 0 B", "not valid"]),
    ] {
        let variables = [
            common::SIMULATOR,
            ("CUHEAP_POLICY", "managed"),
            ("CUHEAP_MANAGED_LIMIT", limit),
        ];
        says(&variables, lines, || {
            assert_eq!(kind_of(filled(MIB, 1).as_ptr()), Kind::Plain);
            assert_eq!(sim::calls("cuMemAllocManaged"), 0);
        });
    }
}

#[test]
fn the_card_is_oversubscribed_only_when_the_limit_is_raised() {
    for (limit, kind) in [("", Kind::Plain), ("1G", Kind::Managed)] {
        let variables = [
            ("CUHEAP_SIM_DEVICE_BYTES", "67108864"),
            ("CUHEAP_POLICY", "managed"),
            ("CUHEAP_MANAGED_LIMIT", limit),
        ];
        isolated(&variables, || {
            assert_eq!(kind_of(filled(40 * MIB, 1).as_ptr()), Kind::Managed);
            assert_eq!(kind_of(filled(100 * MIB, 1).as_ptr()), kind);
        });
    }
}

#[test]
fn advice_is_cleared_before_a_block_is_reused() {
    isolated(&with(MANAGED, &[common::SIMULATOR]), || {
        for len in [20_000, 300_000, 5 * MIB] {
            let mut reused = false;
            let first = filled(len, 1);
            let start = first.as_ptr();
            for advice in [
                Advice::ReadMostly,
                Advice::PreferDevice(0),
                Advice::AccessedByDevice(0),
                Advice::AccessedByHost,
            ] {
                assert_eq!(advise(&first, advice), Ok(true));
            }
            assert!(sim::advice(start).unwrap().read_mostly);
            assert!(advise(&first, Advice::PreferDevice(9)).is_err());
            let calls = sim::calls("cuMemAdvise");
            drop(first);
            assert_eq!(sim::calls("cuMemAdvise"), calls);
            let mut later = Vec::new();
            while !reused && later.len() < 1000 {
                let block = filled(len, 2);
                reused = block.as_ptr_range().contains(&start);
                later.push(block);
            }
            assert!(reused);
            assert_eq!(sim::advice(start), Some(Default::default()));
        }
    });
}
