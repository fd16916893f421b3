//! The heap under a queue's copies.

use std::thread;
use std::time::Duration;

use cuheap::{ErrorKind, Kind, Pinned, Queue, Route, kind_of};
use cuheap_support::{isolated, isolated_outcome, kernels, on_simulator, random, sim};

use super::forking::forked;
use super::{MIB, PINNED, PLAIN, counters, filled, holds_only, policies, with};

#[test]
fn a_pinned_vector_goes_by_dma() {
    isolated(PINNED, || {
        let (queue, data) = (Queue::open(0).unwrap(), random::bytes(1, 20 * MIB));
        let back: Vec<u8> = queue.download(&queue.upload(&data).unwrap()).unwrap();
        assert!(back == data);
        assert_eq!(cuheap::stats().transfers(Route::Direct).bytes, 40 << 20);
    });
}

#[test]
fn a_vector_whose_pin_is_refused_is_copied_rightly() {
    isolated(
        &with(PINNED, &[("CUHEAP_SIM_MAX_PIN_BYTES", "268435456")]),
        || {
            let (queue, mut data) = (Queue::open(0).unwrap(), filled(1024 * MIB, 5));
            let on_gpu = queue.upload(&data).unwrap();
            data.fill(0);
            queue.copy(&on_gpu, &mut data).unwrap();
            assert!(holds_only(&data, 5) && counters(Kind::Pinned).fallbacks > 0);
            let refused = Pinned::<[u8]>::try_uninit(1024 * MIB).unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::OutOfMemory);
        },
    );
}

#[test]
fn staging_counts_against_the_pinned_limit() {
    isolated(&with(PINNED, &[("CUHEAP_PINNED_LIMIT", "512M")]), || {
        let queue = Queue::open(0).unwrap();
        let pieces: Vec<_> = (1..=64).map(|byte| filled(32 * MIB, byte)).collect();
        for piece in pieces.iter().step_by(7) {
            let back: Vec<u8> = queue.download(&queue.upload(piece).unwrap()).unwrap();
            assert!(back == *piece);
        }
        assert!(counters(Kind::Pinned).peak_reserved <= 512 * MIB);
        assert!(!on_simulator() || sim::usage(sim::Memory::Registered).peak_bytes <= 512 * MIB);
    });
}

#[test]
fn copies_stay_right_across_forks() {
    isolated(PINNED, || {
        let copier = thread::spawn(|| {
            let (queue, mut back) = (Queue::open(0).unwrap(), filled(MIB, 0));
            for round in 1..=200 {
                let on_gpu = queue.upload(&filled(MIB, round)).unwrap();
                let mut fresh = filled(MIB, 0);
                queue.copy(&on_gpu, &mut fresh).unwrap();
                queue.copy(&on_gpu, &mut back).unwrap();
                assert!(holds_only(&fresh, round) && holds_only(&back, round));
            }
        });
        while !copier.is_finished() {
            forked(|| true, || thread::sleep(Duration::from_millis(5)));
        }
        copier.join().unwrap();
        assert!(!on_simulator() || sim::violations() == 0);
    });
}

#[test]
fn exit_is_clean_with_work_in_flight() {
    // A policy that this constructor refuses says so, and is left out.
    let served = |&(variables, kind): &(_, Kind)| kind != Kind::Plain || variables == PLAIN;
    // A real driver takes almost half a second to start in each.
    let rounds = (0..100).step_by(if on_simulator() { 1 } else { 3 });
    for (round, (variables, _)) in rounds.zip(policies().into_iter().filter(served).cycle()) {
        let outcome = isolated_outcome(variables, || {
            let queue = Queue::open(0).unwrap();
            let on_gpu = queue.upload(&filled(MIB, 1)).unwrap();
            let target = Pinned::<[u8]>::zeroed(MIB);
            thread::spawn(|| {
                for len in [100, 300_000, 3 * MIB].into_iter().cycle() {
                    drop((filled(len, 1), Pinned::<[u8]>::uninit(len)));
                    cuheap::trim();
                }
            });
            kernels::stall(queue.stream(), Duration::from_millis(5));
            let _pending = queue.download_async(&on_gpu, target);
            thread::sleep(Duration::from_micros(round * 50));
            std::process::exit(0);
        });
        if let Some(outcome) = outcome {
            assert!(outcome.status.success(), "{outcome:?}");
            assert_eq!((&*outcome.stdout, &*outcome.stderr), ("", ""));
        }
    }
}

#[test]
fn very_large_pinned_blocks_round_trip() {
    isolated(PLAIN, || {
        let (matrix, huge) = match on_simulator() {
            true => (1000 * 1000, 9 * MIB),
            false => (10_000 * 10_000, (4096 * MIB + 4096) / 8),
        };
        let queue = Queue::open(0).unwrap();
        for lens in [&[matrix; 3][..], &[huge]] {
            let make =
                |&len: &usize| Pinned::<[f64]>::try_from_fn(len, |index| index as f64).unwrap();
            for mut block in lens.iter().map(make).collect::<Vec<_>>() {
                assert_eq!(kind_of(&block[block.len() - 1]), Kind::Pinned);
                let on_gpu = queue.upload(&block).unwrap();
                block.fill(-1.0);
                queue.copy(&on_gpu, &mut block).unwrap();
                assert!(
                    block
                        .iter()
                        .enumerate()
                        .all(|(index, &value)| value == index as f64)
                );
            }
        }
        assert_eq!(cuheap::stats().transfers(Route::Staged).bytes, 0);
    });
}
