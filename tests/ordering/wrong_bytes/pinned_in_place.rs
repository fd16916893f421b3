//! Buffers that are pinned where they lie, and that others may share or have pinned.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cuheap::{Device, Piece, PinnedInPlace};
use cuheap_support::on_simulator;
use cuheap_support::sim::{self, Memory};

use crate::common::*;
use crate::setup::*;

const LEN: usize = 256 * KIB;

#[test]
fn pieces_of_a_shared_buffer_are_copied_while_another_thread_pins_and_unpins_it() {
    alone(|queue| {
        let shared: Arc<[u32]> = (0..LEN as u32).collect();
        let piece = |index| Piece {
            src: index * 1000,
            dst: index,
            len: 1,
        };
        let pieces: Vec<_> = (0..64).map(piece).collect();
        let expected: Vec<_> = pieces.iter().map(|piece| shared[piece.src]).collect();
        if on_simulator() {
            sim::set_call_delay(Duration::from_micros(300));
        }
        thread::scope(|scope| {
            let copier = scope.spawn(|| {
                for _ in 0..scaled(2000, 100) {
                    let mut on_gpu = Device::<[u32]>::zeroed(&queue, 64).unwrap();
                    queue.copy_pieces(&shared, &mut on_gpu, &pieces).unwrap();
                    assert_same(&queue.download(&on_gpu).unwrap(), &expected);
                }
            });
            while !copier.is_finished() {
                let pinned = PinnedInPlace::read_only(shared.clone()).unwrap();
                thread::sleep(Duration::from_millis(2));
                drop(pinned.into_inner());
            }
        });
    });
}

#[test]
fn a_buffer_whose_unpin_failed_does_not_come_back_registered() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let _queue = queue();
        let before = sim::usage(Memory::Registered).live;
        let pinned = PinnedInPlace::new(vec![1u32; LEN]).unwrap();
        let fault = sim::fail_nth_call_to("cuMemHostUnregister", 1, 999);
        let given_back = catch_unwind(AssertUnwindSafe(|| pinned.into_inner()));
        assert!(fault.fired().is_some());
        let is_registered = sim::usage(Memory::Registered).live > before;
        assert!(!(given_back.is_ok() && is_registered));
    });
}

#[test]
fn a_kernel_reaches_a_vector_that_is_pinned_in_place_under_every_policy() {
    for policy in ["plain", "pinned"] {
        alone_with(&[("CUHEAP_POLICY", policy)], || {
            let stream = default_stream();
            let mut pinned = PinnedInPlace::new(vec![1u32; LEN]).unwrap();
            let address = pinned.as_mut_ptr() as u64;
            add_by_builder!(stream, LEN, 10, &address);
            stream.synchronize().unwrap();
            assert_all(&pinned.into_inner(), 11);
        });
    }
}
