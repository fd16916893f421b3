//! Drivers that are old, or that lack a part.

use cuheap::{Advice, ErrorKind, Managed, PinnedInPlace, Queue};
use cuheap_support::sim::{self, Place};

use crate::common::*;
use crate::tour;

#[test]
fn old_drivers_do_everything_and_time_it() {
    for (release, policy) in [("470", "pinned"), ("525", "nomanaged"), ("550", "pinned")] {
        on(
            &[("CUHEAP_SIM_DRIVER", release), ("CUHEAP_POLICY", policy)],
            || {
                tour::everything(&open(0));
                assert!(sim::calls("cuEventElapsedTime") > 0);
                assert_eq!(sim::calls("cuEventElapsedTime_v2"), 0);
            },
        );
    }
}

#[test]
fn old_drivers_take_advice_and_prefetches() {
    on(
        &[("CUHEAP_SIM_DRIVER", "470"), ("CUHEAP_MANAGED_LIMIT", "1G")],
        || {
            let queue = open(0);
            // SAFETY: cudarc's copies are given no bare slice of it.
            let managed = unsafe { Managed::<[u8]>::zeroed(MIB) };
            let start = managed.as_ptr();
            cuheap::advise(&managed[..], Advice::ReadMostly).unwrap();
            queue.prefetch(&managed).unwrap();
            queue.synchronize().unwrap();
            assert_eq!(sim::places(start, MIB), [Place::Host, Place::Gpu(0)]);
        },
    );
}

#[test]
fn with_no_jit_batches_go_by_the_copy_engine_and_the_driver_is_asked_once() {
    on(&[("CUHEAP_SIM_REFUSE", "cuModuleLoadData=221")], || {
        tour::copies(&Queue::open(0).unwrap(), &|| ());
        assert_eq!(sim::calls("cuModuleLoadData"), 1);
        assert_eq!(sim::calls("cuLaunchKernel"), 0);
    });
}

#[test]
fn a_module_that_found_no_room_is_loaded_later() {
    on(&[], || {
        let full = sim::refuse("cuModuleLoadData", 2);
        drop((Queue::open(0).unwrap(), full));
        tour::copies(&Queue::open(0).unwrap(), &|| ());
        assert!(sim::calls("cuLaunchKernel") > 0);
    });
}

#[test]
fn with_no_registration_all_works_but_pinning_in_place() {
    for policy in ["nomanaged", "pinned"] {
        on(
            &[
                ("CUHEAP_SIM_REFUSE", "cuMemHostRegister=801"),
                ("CUHEAP_POLICY", policy),
            ],
            || {
                tour::everything(&open(0));
                let error = cuheap::Error::from(PinnedInPlace::new(vec![0u8; MIB]).unwrap_err());
                assert!(error.to_string().contains("cuMemHostRegister"), "{error}");
            },
        );
    }
}

#[test]
fn a_gpu_that_refuses_a_context_gives_its_error_and_leaves_the_heap_working() {
    for (code, text) in [(2, "OUT_OF_MEMORY"), (46, "UNAVAILABLE")] {
        on(&[("CUHEAP_POLICY", "pinned")], || {
            let refusal = sim::refuse("cuDevicePrimaryCtxRetain", code);
            let error = Queue::open(0).unwrap_err();
            assert!(error.to_string().contains(text), "{error}");
            assert!(vec![7u8; 5 * MIB].iter().all(|&byte| byte == 7));
            drop(refusal);
            tour::copies(&open(0), &|| ());
        });
    }
}

#[test]
fn a_full_gpu_gives_its_sizes_and_works_once_there_is_room() {
    for pools in ["1", "0"] {
        on(
            &[
                ("CUHEAP_SIM_DEVICE_BYTES", "64M"),
                ("CUHEAP_SIM_POOLS", pools),
            ],
            || {
                let queue = open(0);
                let hog = queue.stream().alloc_zeros::<u8>(64 * MIB).unwrap();
                let error = queue.upload(&[1u8; 100]).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                assert!(
                    error.to_string().contains("no room for 100 bytes"),
                    "{error}"
                );
                drop(hog);
                tour::everything(&queue);
            },
        );
    }
}
