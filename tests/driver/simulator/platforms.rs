//! The other platforms that the simulator plays.

use cudarc::driver::CudaContext;
use cuheap_support::Gate;

use super::simulated;
use crate::common::*;

#[test]
fn an_old_release_has_its_version_and_lacks_the_later_calls() {
    let names = [
        "cuMemPoolCreate",
        "cuMemAdvise_v2",
        "cuFuncGetParamInfo",
        "cuEventElapsedTime_v2",
    ];
    for (release, version, known) in [
        ("470", 11040, 1),
        ("535", 12020, 2),
        ("550.54.15", 12040, 3),
        ("570", 12080, 4),
    ] {
        simulated(&[("CUHEAP_SIM_DRIVER", release)], || {
            let mut found = 0;
            call!(cuDriverGetVersion(&mut found));
            assert_eq!(found, version);
            let has = names.map(|name| symbol::<usize>(name).is_some());
            assert_eq!(has, [0, 1, 2, 3].map(|index| index < known));
        });
    }
}

#[test]
fn a_gpu_may_have_no_pools() {
    simulated(&[("CUHEAP_SIM_POOLS", "no")], || {
        let stream = new_stream();
        assert!(!stream.context().has_async_alloc());
        assert_eq!(code!(cuMemAllocAsync(&mut 0, 1, stream.cu_stream())), 801);
        assert_eq!(
            stream
                .clone_dtoh(&stream.clone_htod(&[7u8]).unwrap())
                .unwrap(),
            [7]
        );
    });
}

#[test]
fn enabling_peer_access_opens_a_contexts_memory_and_no_pool() {
    for (peers, code) in [("0", 217), ("1", 0)] {
        simulated(
            &[("CUHEAP_SIM_GPUS", "2"), ("CUHEAP_SIM_PEERS", peers)],
            || {
                let (owner, mut unpooled) = (CudaContext::new(1).unwrap(), 0);
                call!(cuMemAlloc_v2(&mut unpooled, 4));
                let pooled = owner.default_stream().alloc_zeros::<u32>(1).unwrap();
                let (pooled, stream) = (address(&pooled), new_stream());
                assert_eq!(code!(cuCtxEnablePeerAccess(owner.cu_ctx(), 0)), code);
                add(&stream, 1, 1, unpooled);
                assert_eq!(
                    error_code(stream.synchronize()),
                    if code == 0 { 0 } else { 700 }
                );
                if code == 0 {
                    add(&stream, 1, 1, pooled);
                    assert_eq!(error_code(stream.synchronize()), 700);
                }
            },
        );
    }
}

#[test]
fn with_shared_page_tables_pageable_memory_is_used_in_place_and_late() {
    simulated(&[("CUHEAP_SIM_SHARED_PAGE_TABLES", "1")], || {
        let stream = new_stream();
        let (mut source, mut back) = (pages(PAGE), pages(PAGE));
        let mut on_gpu = stream.alloc_zeros::<u8>(PAGE).unwrap();
        let gate = Gate::on(&stream);
        stream.memcpy_htod(&source[..], &mut on_gpu).unwrap();
        stream.memcpy_dtoh(&on_gpu, &mut back[..]).unwrap();
        add(&stream, 1, 1, back.as_ptr() as u64);
        source[0] = 5;
        assert!(gate.is_shut());
        drop(gate);
        stream.synchronize().unwrap();
        assert_eq!(peek(&back[0]), 6);
    });
}
