//! A GPU that shares the host's page tables, where a copy of pageable memory does not block.

use cuheap::{Path, Piece, Rect};
use cuheap_support::{Gate, random, sim};

use crate::common::*;
use crate::tour;

const SHARED: (&str, &str) = ("CUHEAP_SIM_SHARED_PAGE_TABLES", "1");

#[test]
fn every_call_still_waits_for_its_own_copies() {
    for other in [
        ("CUHEAP_POLICY", "nomanaged"),
        ("CUHEAP_POLICY", "pinned"),
        ("CUHEAP_SIM_REFUSE", "cuMemHostRegister=801"),
    ] {
        on(&[SHARED, other], || tour::everything(&open(0)));
    }
}

#[test]
fn pageable_memory_goes_to_the_driver_in_one_call_with_nothing_pinned() {
    on(&[SHARED], || {
        let queue = open(0);
        for size in [100, MIB, 9 * MIB] {
            let (bytes, before) = (random::bytes(1, size), sim::calls("cuMemcpyAsync"));
            let mut on_gpu = cuheap::Device::<[u8]>::from_slice(&queue, &bytes).unwrap();
            assert_eq!(queue.last_path(), Some(Path::SharedPageTables));
            let bytes = queue
                .upload_async(bytes, &mut on_gpu)
                .unwrap()
                .wait()
                .unwrap();
            let back = queue.download_async(&on_gpu, vec![0; size]).unwrap();
            assert!(back.wait().unwrap() == bytes && queue.download(&on_gpu).unwrap() == bytes);
            assert_eq!(sim::calls("cuMemcpyAsync") - before, 4);
        }
        assert_eq!(sim::calls("cuMemHostRegister"), 0);
    });
}

#[test]
fn a_small_upload_waits_for_no_busy_stream_and_has_read_its_source() {
    on(&[SHARED], || {
        let queue = open(0);
        for size in [100, 2 * MIB] {
            let (mut source, mut on_gpu) = (vec![1u8; size], queue.zeros::<u8>(size).unwrap());
            let gate = Gate::on(queue.stream());
            queue.copy(&source, &mut on_gpu).unwrap();
            source.fill(2);
            assert!(gate.is_shut());
            drop(gate);
            assert!(queue.download(&on_gpu).unwrap() == vec![1; size]);
        }
    });
}

#[test]
fn memory_that_other_code_has_partly_pinned_is_copied_rightly() {
    on(&[SHARED], || {
        let (queue, bytes) = (open(0), random::bytes(1, 64 * KIB));
        queue.context().bind_to_thread().unwrap();
        let middle = bytes[20 * KIB..].as_ptr().cast_mut().cast();
        // SAFETY: the range is in `bytes`, and is unregistered below.
        let pinned = unsafe { cudarc::driver::sys::cuMemHostRegister_v2(middle, 4 * KIB, 0) };
        pinned.result().unwrap();
        let mut on_gpu = queue.zeros::<u8>(64 * KIB).unwrap();

        // The second piece starts in the registration, and runs out of it.
        let pieces = [0, 22 * KIB].map(|at| Piece {
            src: at,
            dst: at,
            len: 8 * KIB,
        });
        queue.copy_pieces(&bytes, &mut on_gpu, &pieces).unwrap();
        let second = 22 * KIB..30 * KIB;
        assert!(queue.download(&on_gpu).unwrap()[second.clone()] == bytes[second]);

        let rows = Rect::new(5..16, 1..4 * KIB, 4 * KIB);
        queue
            .copy_2d(&bytes, rows.clone(), &mut on_gpu, rows)
            .unwrap();
        assert!(queue.download(&on_gpu).unwrap()[60 * KIB + 1..] == bytes[60 * KIB + 1..]);
        // SAFETY: the copies have ended.
        unsafe { cudarc::driver::sys::cuMemHostUnregister(middle) }
            .result()
            .unwrap();
    });
}

#[test]
fn a_driver_that_will_not_say_gets_staged_copies() {
    on(&[SHARED], || {
        let queue = open(0);
        let (mut source, mut on_gpu) = ([1u8; 100], queue.zeros::<u8>(100).unwrap());
        let (gate, silence) = (
            Gate::on(queue.stream()),
            sim::refuse("cuDeviceGetAttribute", 999),
        );
        queue.copy(&source, &mut on_gpu).unwrap();
        source.fill(2);
        drop((gate, silence));
        assert_eq!(queue.download(&on_gpu).unwrap(), [1; 100]);
    });
}
