//! Which calls wait for running kernels, whom they hold up, and how a thread waits.

use std::sync::Arc;
use std::thread;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUctx_flags::{CU_CTX_SCHED_BLOCKING_SYNC, CU_CTX_SCHED_MASK};
use cudarc::driver::sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
use cudarc::nvrtc::Ptx;
use cuheap_support::kernels::stall;
use cuheap_support::{Gate, thread_cpu_time};

use crate::common::*;

/// Runs `release` beside a long kernel, and checks that `call` on another thread waits for it too.
fn assert_held_up(stream: &Arc<CudaStream>, release: impl FnOnce(), call: impl FnOnce() + Send) {
    stall(stream, 3 * STALL);
    thread::scope(|scope| {
        scope.spawn(|| {
            stream.context().bind_to_thread().unwrap();
            thread::sleep(STALL);
            call();
            assert!(!is_busy(stream), "the call was not held up");
        });
        release();
    });
}

#[test]
fn unregistering_holds_up_other_threads_launches_and_registrations() {
    alone(|stream| {
        let (first, second) = (pages(MIB), pages(MIB));
        let other = stream.context().new_stream().unwrap();
        let pinned = register(&first);
        assert_held_up(&stream, || drop(pinned), || stall(&other, STALL / 500));

        let pinned = register(&first);
        let register_second = || assert_eq!(try_register(&second), 0);
        assert_held_up(&stream, || drop(pinned), register_second);
        call!(cuMemHostUnregister(host(&second)));
    });
}

#[test]
fn freeing_holds_up_other_threads_launches() {
    alone(|stream| {
        let other = stream.context().new_stream().unwrap();
        let launch = || stall(&other, STALL / 500);
        let (on_host, mut on_gpu) = (host_alloc(4 * MIB), 0);
        call!(cuMemAlloc_v2(&mut on_gpu, 4 * MIB));
        assert_held_up(&stream, || call!(cuMemFreeHost(on_host)), launch);
        assert_held_up(&stream, || call!(cuMemFree_v2(on_gpu)), launch);
    });
}

#[test]
fn loading_a_module_waits_for_a_running_kernel() {
    alone(|stream| {
        let ptx = Ptx::from_src(include_str!("../../crates/support/kernels/basic.ptx"));
        stall(&stream, 4 * STALL);
        let module = stream.context().load_module(ptx).unwrap();
        let _function = module.load_function("spin").unwrap();
        assert!(!is_busy(&stream));
    });
}

#[test]
fn a_pageable_upload_of_up_to_two_megabytes_does_not_wait_for_the_stream() {
    alone(|stream| {
        let mut on_gpu = stream.clone_htod(&vec![0u8; 2 * MIB]).unwrap();
        for (len, value) in [(PAGE, 1), (2 * MIB, 2)] {
            stream.synchronize().unwrap();
            let gate = Gate::on(&stream);
            stream.memcpy_htod(&vec![value; len], &mut on_gpu).unwrap();
            assert!(gate.is_shut(), "{len} bytes");
            drop(gate);
            assert!(stream.clone_dtoh(&on_gpu.slice(..len)).unwrap() == vec![value; len]);
        }
    });
}

#[test]
fn blocking_sync_on_the_context_does_not_reach_events() {
    alone(|stream| {
        // cudarc declares this call for CUDA 12.1 and later only.
        let set_flags: extern "C" fn(u32) -> u32 = symbol("cuCtxSetFlags").unwrap();
        let scheduling = || {
            let mut flags = 0;
            call!(cuCtxGetFlags(&mut flags));
            flags & CU_CTX_SCHED_MASK as u32
        };
        assert_eq!(scheduling(), 0);
        assert_eq!(set_flags(CU_CTX_SCHED_BLOCKING_SYNC as u32), 0);
        assert_eq!(scheduling(), CU_CTX_SCHED_BLOCKING_SYNC as u32);

        let spins = |wait: &dyn Fn()| {
            stall(&stream, STALL);
            let before = thread_cpu_time();
            wait();
            thread_cpu_time() - before > STALL / 20
        };
        let on_event = |flags| {
            let event = stream.record_event(Some(flags)).unwrap();
            event.synchronize().unwrap();
        };
        assert!(!spins(&|| stream.synchronize().unwrap()));
        assert!(!spins(&|| on_event(CU_EVENT_BLOCKING_SYNC)));
        assert!(spins(&|| on_event(CU_EVENT_DISABLE_TIMING)));
    });
}
