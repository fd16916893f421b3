//! Pools, allocators, boxes and pinning in place, under somebody else's global allocator.

#[path = "../heap_common/forking.rs"]
mod forking;
mod in_place;
#[allow(dead_code)]
#[path = "../heap_common/model.rs"]
mod model;
mod refusals;
mod twins;
mod waits;

use std::sync::{Barrier, mpsc};
use std::thread;

use cuheap::allocator_api2::vec::Vec as VecIn;
use cuheap::{
    Config, ErrorKind, Kind, KindStats, Managed, ManagedAlloc, Pinned, PinnedAlloc, Pool,
};
use cuheap::{kind_of, lookup};
use cuheap_support::{isolated, on_simulator, sim};

cuheap_support::init!();

const MIB: usize = 1 << 20;
const MANAGED: &[(&str, &str)] = &[("CUHEAP_MANAGED_LIMIT", "4G")];

fn counters(kind: Kind) -> KindStats {
    cuheap::stats().kind(kind)
}

#[test]
fn random_sequences_match_a_model_in_every_kind() {
    for (variables, kind, is_visible) in [
        (&[][..], Kind::Plain, false),
        (&[], Kind::Pinned, false),
        (&[], Kind::Pinned, true),
        (MANAGED, Kind::Managed, true),
    ] {
        isolated(variables, || {
            let pool = match is_visible {
                // SAFETY: nothing here is copied to a GPU.
                true => unsafe { Pool::driver_visible(kind, usize::MAX) }.unwrap(),
                false => Pool::new(kind, usize::MAX).unwrap(),
            };
            model::play_on_threads(&pool, Some(kind));
            cuheap::trim();
            assert_eq!((pool.stats().live, pool.stats().refusals), (0, 0));
            assert_eq!((counters(kind).live, counters(kind).reserved), (0, 0));
            assert!(
                !on_simulator()
                    || sim::pinned_bytes() + sim::usage(sim::Memory::Managed).bytes == 0
            );
        });
    }
}

#[test]
fn vectors_grow_in_pinned_and_managed_memory() {
    fn grow(allocator: impl cuheap::allocator_api2::alloc::Allocator, kind: Kind) {
        let mut vector = VecIn::new_in(allocator);
        for value in 0..3_000_000u32 {
            vector.push(value);
            assert!(!value.is_power_of_two() || kind_of(vector.as_ptr()) == kind);
        }
        assert!(vector.iter().copied().eq(0..3_000_000));
        vector.clear();
        vector.shrink_to_fit();
        assert_eq!(counters(kind).live, 0);
    }
    // SAFETY: nothing here is copied to a GPU.
    let (visible, managed) = unsafe { (PinnedAlloc::driver_visible(), ManagedAlloc::new()) };
    isolated(&[], || grow(PinnedAlloc, Kind::Pinned));
    isolated(&[], || grow(visible, Kind::Pinned));
    isolated(MANAGED, || grow(managed, Kind::Managed));
    isolated(&[("CUHEAP_SIM", "none")], || {
        grow(PinnedAlloc, Kind::Plain);
        grow(managed, Kind::Plain);
    });
    isolated(&[("CUHEAP_MANAGED_LIMIT", "0")], || {
        assert!(VecIn::<u8, _>::new_in(managed).try_reserve(1).is_err());
    });
}

#[cfg(feature = "allocator-api2-04")]
#[test]
fn the_newer_allocator_trait_is_implemented_too() {
    let mut vector = allocator_api2_04::vec::Vec::new_in(PinnedAlloc);
    (0..100_000u32).for_each(|value| vector.push(value));
    assert_eq!(kind_of(vector.as_ptr()), Kind::Pinned);
    assert!(vector.into_iter().eq(0..100_000));
}

#[test]
fn a_pool_keeps_its_own_limit_and_its_blocks_outlive_it() {
    // Alone, because a `try_` call gives way to another test's unpinning.
    isolated(&[], || {
        let pool = Pool::new(Kind::Pinned, 3 * MIB).unwrap();
        let first = Pinned::<[u8]>::try_zeroed_in(2 * MIB, &pool).unwrap();
        let refused = Pinned::<[u8]>::try_zeroed_in(2 * MIB, &pool).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::LimitReached);
        assert!(
            refused.to_string().contains("pool's limit of 3 MiB"),
            "{refused}"
        );
        drop(first);
        let mut last = Pinned::<[u8]>::try_zeroed_in(3 * MIB, &pool).unwrap();
        let stats = pool.stats();
        assert_eq!(
            (stats.live, stats.peak, stats.allocations, stats.refusals),
            (3 * MIB, 3 * MIB, 2, 1)
        );
        drop(pool);
        last.fill(1);
        assert_eq!(kind_of(last.as_ptr()), Kind::Pinned);
    });
}

#[test]
fn a_safe_managed_pool_points_to_the_other_constructor() {
    let refused = Pool::new(Kind::Managed, MIB).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidArgument);
    assert!(refused.to_string().contains("Pool::driver_visible"));
}

#[test]
fn what_sleeping_threads_freed_makes_room_under_the_limit() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "64M")], || {
        let (freed, (wake, asleep)) = (&Barrier::new(5), mpsc::channel::<()>());
        let asleep = &std::sync::Mutex::new(asleep);
        thread::scope(|threads| {
            for _ in 0..4 {
                threads.spawn(move || {
                    let small =
                        |index: usize| Pinned::<[u8]>::try_uninit(1 << (index % 17)).unwrap();
                    drop((0..1200).map(small).collect::<Vec<_>>());
                    freed.wait();
                    asleep.lock().unwrap().recv().unwrap_err();
                });
            }
            freed.wait();
            let large = Pinned::<[u8]>::uninit(60 * MIB);
            drop(wake);
            assert_eq!(kind_of(large.as_ptr()), Kind::Pinned);
            let refused = Pinned::<[u8]>::try_uninit(5 * MIB).unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::LimitReached);
            assert!(
                refused.to_string().contains("CUHEAP_PINNED_LIMIT"),
                "{refused}"
            );
        });
    });
}

#[test]
fn memory_that_is_being_released_does_not_fail_a_request() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "16M")], || {
        let user = thread::spawn(|| {
            for len in [9 * MIB, 12 * MIB, 15 * MIB].repeat(60) {
                assert_eq!(Pinned::<[u8]>::uninit(len).kind(), Kind::Pinned);
                thread::yield_now();
            }
        });
        while !user.is_finished() {
            cuheap::trim();
        }
        user.join().unwrap();
    });
}

#[test]
fn a_limit_below_a_huge_page_can_be_used_to_the_full() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "1M")], || {
        drop(Pinned::try_new(1u8).unwrap());
        assert_eq!(
            Pinned::<[u8]>::try_zeroed(MIB).unwrap().kind(),
            Kind::Pinned
        );
    });
}

#[test]
fn a_million_managed_boxes_take_few_driver_calls() {
    isolated(MANAGED, || {
        let boxes: Vec<_> = (0..1_000_000u64)
            // SAFETY: cudarc's copies are given no bare slice of it.
            .map(|value| unsafe { Managed::new([value; 4]) })
            .collect();
        assert!(counters(Kind::Managed).driver_calls < 100);
        for (value, held) in (0..).zip(&boxes) {
            assert_eq!(
                (held[3], lookup(&held[3]).unwrap().base()),
                (value, held.as_ptr().cast())
            );
        }
    });
}

#[test]
fn a_reserve_set_from_code_is_pinned_at_once() {
    isolated(&[], || {
        cuheap::configure(Config::new().reserve(64 * MIB)).unwrap();
        assert_eq!(counters(Kind::Pinned).reserved, 64 * MIB);
        let _boxes = [1, 60 * MIB].map(|len| Pinned::<[u8]>::try_uninit(len).unwrap());
        assert_eq!(counters(Kind::Pinned).driver_calls, 1);
    });
}

#[test]
fn a_failed_driver_call_is_an_error_and_leaks_nothing() {
    for nth in 1..=12 {
        isolated(&[("CUHEAP_SIM", "1")], || {
            drop(Pinned::try_new(0u8).unwrap());
            let fault = sim::fail_nth_call(nth, 999);
            drop(Pinned::<[u8]>::try_uninit(20 * MIB));
            cuheap::trim();
            drop(fault);
            drop(Pinned::<[u8]>::try_uninit(20 * MIB).unwrap());
            cuheap::trim();
            assert_eq!(
                (
                    counters(Kind::Pinned).reserved,
                    sim::pinned_bytes(),
                    sim::violations()
                ),
                (0, 0, 0)
            );
        });
    }
}
