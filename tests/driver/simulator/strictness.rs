//! Mistakes that a GPU may forgive.

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use cuheap_support::kernels::stall;
use cuheap_support::{random, sim};

use super::simulated;
use crate::common::*;

#[test]
fn fresh_memory_is_dirty_and_a_free_dirties_it_again() {
    simulated(&[], || {
        let (stream, late) = (new_stream(), new_stream());
        // SAFETY: any bits are a `u8`.
        let fresh = unsafe { stream.alloc::<u8>(100) }.unwrap();
        assert!(!stream.clone_dtoh(&fresh).unwrap().contains(&0));

        let (block, target) = (stream.alloc_zeros::<u8>(PAGE).unwrap(), pages(PAGE));
        let _pinned = register(&target);
        stall(&late, STALL);
        call!(cuMemcpyDtoHAsync_v2(
            host(&target),
            address(&block),
            PAGE,
            late.cu_stream()
        ));
        drop(block);
        late.synchronize().unwrap();
        assert_ne!(peek(&target[0]), 0);
    });
}

#[test]
fn a_block_cannot_be_freed_twice() {
    simulated(&[], || {
        let stream = new_stream();
        let block = stream.alloc_zeros::<u8>(1).unwrap().leak();
        call!(cuMemFreeAsync(block, stream.cu_stream()));
        assert_eq!(code!(cuMemFreeAsync(block, stream.cu_stream())), 1);
    });
}

#[test]
fn copies_and_kernels_are_held_to_the_last_byte() {
    simulated(&[], || {
        let stream = new_stream();
        let (block, bytes) = (stream.alloc_zeros::<u8>(100).unwrap(), [0u8; 101]);
        let start = address(&block);
        assert_eq!(code!(cuMemcpyHtoD_v2(start, host(&bytes), 101)), 1);
        assert_eq!(code!(cuMemsetD8_v2(start + 1, 0, 100)), 1);
        add(&stream, 25, 1, start);
        stream.synchronize().unwrap();
        add(&stream, 26, 1, start);
        assert_eq!(error_code(stream.synchronize()), 700);
    });
}

#[test]
fn a_kernel_cannot_reach_another_gpus_memory_but_a_copy_can() {
    simulated(&[("CUHEAP_SIM_GPUS", "2")], || {
        let second = CudaContext::new(1).unwrap().default_stream();
        assert_eq!((sim::has_context(0), sim::has_context(1)), (false, true));
        let there = second.clone_htod(&[1u32, 2]).unwrap();
        second.synchronize().unwrap();
        let first = new_stream();
        assert_eq!(
            first
                .clone_dtoh(&first.clone_dtod(&there).unwrap())
                .unwrap(),
            [1, 2]
        );
        add(&first, 1, 1, address(&there));
        assert_eq!(error_code(first.synchronize()), 700);
    });
}

#[test]
fn callbacks_share_one_thread_and_may_not_call_the_driver() {
    simulated(&[], || {
        let (streams, seen) = (
            [new_stream(), new_stream()],
            Arc::new(Mutex::new(Vec::new())),
        );
        for stream in &streams {
            let seen = seen.clone();
            callback(stream, move || {
                seen.lock()
                    .unwrap()
                    .push((code!(cuCtxSynchronize()), std::thread::current().id()));
                std::thread::sleep(STALL / 2);
            });
        }
        streams[0].context().synchronize().unwrap();
        let seen = seen.lock().unwrap();
        assert_eq!((seen[0].0, seen[0]), (800, seen[1]));
        assert_eq!(sim::calls_in_callbacks(), 2);
    });
}

#[test]
fn calls_in_a_forked_child_fail_and_the_parent_learns_of_them() {
    simulated(&[], || {
        let _stream = new_stream();
        assert_eq!(in_forked_child(|| code!(cuInit(0)) == 3), 0);
        assert_eq!(sim::calls_in_forked_children(), 1);
    });
}

#[test]
fn releasing_memory_too_early_is_a_violation() {
    simulated(&[], || {
        let stream = new_stream();
        let (mut on_gpu, memory) = (stream.alloc_zeros::<u8>(PAGE).unwrap(), pages(PAGE));
        for (wait, violations) in [(true, 0), (false, 1)] {
            let pinned = register(&memory);
            stall(&stream, STALL);
            stream.memcpy_htod(&memory[..], &mut on_gpu).unwrap();
            if wait {
                stream.synchronize().unwrap();
            }
            drop(pinned);
            assert_eq!(sim::violations(), violations);
        }
        let pinned = register(&memory);
        drop((memory, pinned));
        assert_eq!(sim::violations(), 2);
    });
}

#[test]
fn cuheaps_own_kernel_copies_each_piece_and_checks_it() {
    simulated(&[], || {
        let stream = new_stream();
        let ptx = ".version 7.0\n.visible .entry cuheap_copy_pieces(.param .u64 table) { ret; }";
        let module = stream.context().load_module(Ptx::from_src(ptx)).unwrap();
        assert_eq!(error_code(module.load_function("saxpy")), 500);
        let kernel = module.load_function("cuheap_copy_pieces").unwrap();

        let bytes = random::bytes(1, 10);
        let (from, to) = (
            stream.clone_htod(&bytes).unwrap(),
            stream.alloc_zeros::<u8>(5).unwrap(),
        );
        let (source, target) = (address(&from), address(&to));
        let pieces = [
            [source + 7, target, 3],
            [source + 1, target + 3, 2],
            [bytes.as_ptr() as u64, target, 1],
        ];
        let table = stream.clone_htod(pieces.as_flattened()).unwrap();
        let copy = |pieces| {
            let shape = LaunchConfig {
                grid_dim: (pieces, 1, 1),
                block_dim: (32, 1, 1),
                shared_mem_bytes: 0,
            };
            // SAFETY: the table has an entry for each block, and the simulator checks them.
            unsafe { stream.launch_builder(&kernel).arg(&table).launch(shape) }.unwrap();
            stream.clone_dtoh(&to)
        };
        assert_eq!(copy(2).unwrap(), [&bytes[7..], &bytes[1..3]].concat());
        assert_eq!(error_code(copy(3)), 700);
    });
}
