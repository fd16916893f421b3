//! GPUs on which cuheap has no pool of its own.

use cudarc::driver::sys::{self, CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD};
use cuheap::{Device, Queue};
use cuheap_support::{Gate, sim};

use crate::common::*;
use crate::peers::PEERS;
use crate::tour;

fn threshold(queue: &Queue) -> u64 {
    let (pool, mut bytes) = (default_pool(queue.context()), 0u64);
    let out = (&raw mut bytes).cast();
    // SAFETY: this attribute is a 64-bit integer.
    let outcome =
        unsafe { sys::cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, out) };
    outcome.result().map(|()| bytes).unwrap()
}

/// Allocates, frees and waits, which empties a pool that keeps nothing.
fn use_a_megabyte(queue: &Queue) {
    drop(Device::<[u8]>::zeroed(queue, MIB).unwrap());
    queue.synchronize().unwrap();
}

#[test]
fn a_gpu_with_no_pools_does_everything_and_gets_its_memory_back() {
    on(&[("CUHEAP_SIM_POOLS", "0")], || {
        let queue = open(0);
        tour::everything(&queue);
        assert_eq!(bytes_taken(queue.context()), 0);
        assert_eq!(
            sim::calls("cuMemPoolCreate") + sim::calls("cuMemFreeAsync"),
            0
        );
    });
}

#[test]
fn with_no_pools_dropped_boxes_are_reused_and_make_no_call_wait() {
    on(&[("CUHEAP_SIM_POOLS", "0")], || {
        let (queue, busy) = (open(0), open(0));
        Device::<[u8]>::zeroed(&queue, MIB).unwrap().wait().unwrap();
        let gate = Gate::on(busy.stream());
        for size in [MIB, MIB - 100, 2 * MIB, MIB] {
            let mut boxed = Device::<[u8]>::zeroed(&queue, size).unwrap();
            boxed.wait().unwrap();
        }
        assert!(gate.is_shut());
        assert_eq!((sim::calls("cuMemAlloc"), sim::calls("cuMemFree")), (2, 0));
    });
}

#[test]
fn with_no_pools_dropped_boxes_take_little_of_the_room_that_is_left() {
    on(
        &[
            ("CUHEAP_SIM_POOLS", "0"),
            ("CUHEAP_SIM_DEVICE_BYTES", "64M"),
        ],
        || {
            let queue = open(0);
            for size in [16 * MIB, 8 * MIB, MIB] {
                Device::<[u8]>::zeroed(&queue, size)
                    .unwrap()
                    .wait()
                    .unwrap();
                assert_eq!(bytes_taken(queue.context()), size);
            }
        },
    );
}

#[test]
fn the_programs_pool_serves_where_a_second_cannot_be_had() {
    for refused in ["cuMemPoolCreate=801", "cuMemAllocFromPoolAsync=2"] {
        on(&[("CUHEAP_SIM_REFUSE", refused)], || {
            let queue = open(0);
            tour::everything(&queue);
            assert_eq!(sim::calls("cuMemPoolCreate"), 1);
            assert_eq!((bytes_taken(queue.context()), threshold(&queue)), (0, 0));
        });
    }
}

#[test]
fn where_no_pool_works_the_error_is_cudarcs() {
    on(
        &[(
            "CUHEAP_SIM_REFUSE",
            "cuMemPoolCreate=801,cuMemAllocAsync=801",
        )],
        || {
            let queue = open(0);
            assert!(queue.stream().clone_htod(&[1u8]).is_err());
            let error = queue.upload(&[1u8]).unwrap_err().to_string();
            assert!(
                error.contains("cuMemAllocAsync") && error.contains("NOT_SUPPORTED"),
                "{error}"
            );
        },
    );
}

#[test]
fn the_programs_pool_keeps_freed_memory_until_a_trim() {
    on(PEERS, || {
        let queue = open(0);
        for _ in 0..2 {
            use_a_megabyte(&queue);
            assert_eq!(bytes_taken(queue.context()), MIB);
            cuheap::trim();
            assert_eq!((bytes_taken(queue.context()), threshold(&queue)), (0, 0));
        }
    });
}

#[test]
fn a_threshold_that_the_program_chose_stays() {
    for is_set_first in [true, false] {
        on(PEERS, || {
            let queue = open(0);
            if !is_set_first {
                use_a_megabyte(&queue);
            }
            let (pool, mut all) = (default_pool(queue.context()), u64::MAX);
            let value = (&raw mut all).cast();
            // SAFETY: this attribute is a 64-bit integer.
            let set = unsafe {
                sys::cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, value)
            };
            set.result().unwrap();
            use_a_megabyte(&queue);
            cuheap::trim();
            assert_eq!(threshold(&queue), u64::MAX);
        });
    }
}

#[test]
fn a_gpu_with_no_peer_leaves_the_programs_pool_alone() {
    on(&[("CUHEAP_SIM_GPUS", "2")], || {
        let queue = open(0);
        use_a_megabyte(&queue);
        assert_eq!((bytes_taken(queue.context()), threshold(&queue)), (MIB, 0));
    });
}
