//! A long block of `PinnedAlloc`'s is registered when the GPU first needs it.

use cuheap::allocator_api2::vec::Vec as VecIn;
use cuheap::{Fallback, Kind, Pinned, PinnedAlloc, Queue, Route, kind_of, lookup};
use cuheap_support::{isolated, sim};

use crate::forking::forked;
use crate::model::holds_only;
use crate::{MIB, counters};

const LONG: usize = 9 * MIB;
const SIMULATOR: &[(&str, &str)] = &[("CUHEAP_SIM", "1")];

pub fn long_vector(byte: u8) -> VecIn<u8, PinnedAlloc> {
    let mut vector = VecIn::new_in(PinnedAlloc);
    vector.resize(LONG, byte);
    vector
}

#[test]
fn each_first_use_registers_the_block_once() {
    let uses: [fn(&[u8]) -> bool; 4] = [
        |block| kind_of(block.as_ptr()) == Kind::Pinned,
        |block| lookup(block.as_ptr()).unwrap().device_address().is_some(),
        |block| lookup(block.as_ptr()).unwrap().ordinal() == Some(0),
        |block| {
            let queue = Queue::open(0).unwrap();
            let on_gpu = queue.upload(block).unwrap();
            holds_only(&queue.stream().clone_dtoh(&on_gpu).unwrap(), 1)
                && cuheap::stats().transfers(Route::Direct).calls > 0
        },
    ];
    for first_use in uses {
        isolated(SIMULATOR, || {
            let vector = long_vector(1);
            assert_eq!(lookup(vector.as_ptr()).unwrap().kind(), Kind::Pinned);
            assert_eq!(sim::pinned_bytes(), 0);
            assert!(first_use(&vector) && first_use(&vector));
            assert_eq!(sim::calls("cuMemHostRegister_v2"), 1);
            drop(vector);
            cuheap::trim();
            assert_eq!(
                (sim::pinned_bytes(), counters(Kind::Pinned).reserved),
                (0, 0)
            );
        });
    }
}

#[test]
fn memory_that_is_pinned_already_is_used_first() {
    isolated(&[("CUHEAP_RESERVE", "16M")], || {
        let _vector = long_vector(1);
        assert_eq!(counters(Kind::Pinned).reserved, 16 * MIB);
    });
    isolated(&[], || {
        drop(Pinned::<[u8]>::try_uninit(LONG).unwrap());
        let _vector = long_vector(1);
        assert_eq!(counters(Kind::Pinned).reserved, LONG);
    });
}

#[test]
fn at_the_limit_a_vector_takes_any_pinned_room_before_it_turns_plain() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "128M")], || {
        drop(Pinned::<[u8]>::try_uninit(128 * MIB).unwrap());
        let _tenant = Pinned::<[u8]>::try_uninit(32 * MIB).unwrap();
        assert_eq!(kind_of(long_vector(1).as_ptr()), Kind::Pinned);
    });
}

#[test]
fn the_gpu_s_numa_node_is_looked_up_for_the_first_pinned_block() {
    isolated(SIMULATOR, || {
        drop(Pinned::<[u8]>::try_uninit(1).unwrap());
        assert_eq!(sim::calls("cuDeviceGetPCIBusId"), 1);
    });
}

#[test]
fn a_refusal_leaves_a_plain_block_that_a_fork_still_copies() {
    isolated(SIMULATOR, || {
        let mut vector = long_vector(1);
        sim::refuse_pins_above(0);
        assert_eq!(lookup(vector.as_ptr()).unwrap().device_address(), None);
        assert_eq!(kind_of(vector.as_ptr()), Kind::Plain);
        let pinned = counters(Kind::Pinned);
        assert_eq!(
            (pinned.fallbacks_for(Fallback::Refused), pinned.reserved),
            (1, 0)
        );
        let overwrites = || holds_only(&vector, 1) && (vector.fill(2), true).1;
        forked(overwrites, || ());
        assert!(holds_only(std::hint::black_box(&vector), 1));
        drop(vector);
        cuheap::trim();
        assert_eq!(counters(Kind::Plain).reserved, 0);
    });
}

#[test]
fn random_sequences_match_a_model() {
    isolated(&[], || {
        crate::model::play_on_threads(&PinnedAlloc, Some(Kind::Pinned));
        cuheap::trim();
        assert_eq!(counters(Kind::Pinned).reserved, 0);
    });
}
