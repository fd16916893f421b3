//! The ring and its helper threads.

use std::sync::Arc;
use std::time::Duration;

use cuheap::{Device, Kind, Path, Pinned, Queue, stats};
use cuheap_support::{Gate, on_simulator, random, sim};

use crate::common::*;

fn most_pinned() -> usize {
    stats().kind(Kind::Pinned).peak_reserved
}

/// The scheduler's state letter for each helper thread.
fn helpers() -> Vec<char> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let lines =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("stat")).ok());
    lines
        .filter_map(|line| line.split_once("(cuheap-copy) ")?.1.chars().next())
        .collect()
}

fn round_trip(queue: &Queue, seed: u64, len: usize) {
    let bytes = random::bytes(seed, len);
    assert_same(
        &queue.download(&queue.upload(&bytes).unwrap()).unwrap(),
        &bytes,
    );
}

#[test]
fn helpers_start_on_first_need_and_sleep_when_idle() {
    alone_with(&[("CUHEAP_COPY_THREADS", "3")], || {
        let queue = queue();
        round_trip(&queue, 1, 1000);
        // A small download takes a slot, in the least that can be pinned, but no lane.
        assert_eq!((helpers(), most_pinned()), (vec![], 2 * MIB));
        queue.upload(&vec![1u8; 600_000]).unwrap();
        assert_eq!(helpers(), []);
        eventually("three helpers start", || {
            round_trip(&queue, 2, 4 * MIB);
            helpers().len() >= 3
        });
        eventually("three helpers sleep", || helpers() == ['S'; 3]);
    });
}

#[test]
fn a_lane_grows_with_the_traffic_even_under_queued_copies_and_nothing_is_unpinned() {
    alone(|queue| {
        round_trip(&queue, 1, 9_000_000);
        assert_eq!(most_pinned(), 2 * MIB);

        let mut on_gpu = Device::<[u8]>::unwritten(&queue, 9_000_000).unwrap();
        let gate = Gate::on(queue.stream());
        let there_and_back = |seed| {
            let bytes = random::bytes(seed, on_gpu.len());
            let up = queue.upload_async(bytes, &mut on_gpu).unwrap();
            (
                up,
                queue
                    .download_async(&on_gpu, vec![0; on_gpu.len()])
                    .unwrap(),
            )
        };
        let copies = [2, 3, 4].map(there_and_back);
        assert!(
            most_pinned() >= 48 * MIB && most_pinned() <= 52 * MIB,
            "{}",
            stats()
        );
        drop(gate);
        for (up, down) in copies {
            assert_same(&down.wait().unwrap(), &up.wait().unwrap());
        }
        if on_simulator() {
            assert_eq!(sim::calls("cuMemHostUnregister"), 0);
        }
    });
}

#[test]
fn a_copy_after_a_pause_makes_two_dmas_and_polls_nothing() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let queue = queue();
        // The DMAs and the polls of `copy`.
        let after_a_pause = |copy: &mut dyn FnMut() -> cuheap::Result<()>| {
            let counts = || ["cuMemcpyAsync", "cuEventQuery"].map(sim::calls);
            std::thread::sleep(BRIEF);
            let [dmas, polls] = counts();
            copy().unwrap();
            [counts()[0] - dmas, counts()[1] - polls]
        };
        for len in [256 * KIB, 600_001, 2 * MIB - 1] {
            let (bytes, mut back) = (random::bytes(1, len), vec![0; len]);
            let mut on_gpu = Device::unwritten(&queue, len).unwrap();
            queue.synchronize().unwrap();
            assert_eq!(
                after_a_pause(&mut || queue.copy(&bytes, &mut on_gpu)),
                [2, 0]
            );
            assert_eq!(
                after_a_pause(&mut || queue.copy(&on_gpu, &mut back)),
                [2, 0]
            );
            assert_same(&back, &bytes);
        }
        assert!(helpers().is_empty() && most_pinned() <= 4 * MIB);

        let bytes = random::bytes(2, 600_001);
        let mut on_gpu = Device::unwritten(&queue, bytes.len()).unwrap();
        let gate = Gate::on(queue.stream());
        let [dmas, _] = after_a_pause(&mut || queue.copy(&bytes, &mut on_gpu));
        assert!(dmas == 2 && gate.is_shut());
        drop(gate);
        assert_same(&queue.download(&on_gpu).unwrap(), &bytes);
    });
}

#[test]
fn an_asynchronous_copy_of_32_mib_makes_eight_callbacks() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let (queue, bytes) = (queue(), random::bytes(1, 32 * MIB));
        let on_gpu = queue.upload(&bytes).unwrap();
        let before = sim::calls("cuLaunchHostFunc");
        let download = queue.download_async(&on_gpu, vec![0; bytes.len()]);
        assert_same(&download.unwrap().wait().unwrap(), &bytes);
        assert_eq!(sim::calls("cuLaunchHostFunc") - before, 8);
    });
}

#[test]
fn a_process_on_one_core_gets_no_helpers() {
    // The child starts with this thread's cores.
    // SAFETY: the set is plain data, and has the size given.
    unsafe {
        let mut cores = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
        let size = size_of_val(&cores);
        assert_eq!(libc::sched_setaffinity(0, size, &cores), 0);
    }
    alone(|queue| {
        round_trip(&queue, 1, 4 * MIB);
        assert_eq!(
            (queue.last_path(), helpers()),
            (Some(Path::Pageable), vec![])
        );
    });
}

#[test]
fn uploads_that_pile_up_on_a_slow_stream_slow_the_caller_and_take_no_more_memory() {
    for (count, len) in [(500, scaled(32 * MIB, MIB)), (3000, 200 * KIB)] {
        alone(|queue| {
            let bytes = Arc::new(random::bytes(1, len));
            let mut on_gpu = Device::unwritten(&queue, len).unwrap();
            stall(&queue, LONG);
            let stalled = queue.stream().record_event(None).unwrap();
            for _ in 0..count {
                queue.upload_async(bytes.clone(), &mut on_gpu).unwrap();
            }
            assert!(most_pinned() <= 128 * MIB, "{}", stats());
            assert!(stalled.is_complete());
            assert_same(&queue.download(&on_gpu).unwrap(), &bytes);
        });
    }
}

#[test]
fn two_gibibytes_and_a_byte_need_only_the_ring() {
    alone(|queue| {
        let len = 2048 * MIB + 1;
        // Untouched pages of zeros cost no memory.
        let mut bytes = vec![0u8; len];
        let marks = (0..len).step_by(64 * MIB);
        marks
            .clone()
            .for_each(|at| bytes[at] = (at / (64 * MIB)) as u8 + 1);
        let on_gpu = queue.upload(&bytes).unwrap();
        assert!(most_pinned() <= 64 * MIB, "{}", stats());
        assert_eq!(stats().kind(Kind::Plain).peak_reserved, 0);
        for at in marks {
            let around = at.saturating_sub(9)..at + 1;
            assert_eq!(
                queue.download(&on_gpu.slice(around.clone())).unwrap(),
                bytes[around]
            );
        }
    });
}

#[test]
fn stalled_streams_leave_lanes_for_a_blocking_copy() {
    // With its default of 8 hardware queues, the driver may put two of these streams in one.
    let connections = ("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    alone_with(&[("CUHEAP_BUFFER_SIZE", "256K"), connections], || {
        let free = queue();
        let slow: Vec<_> = (0..7).map(|_| free.sibling().unwrap()).collect();
        let mut targets: Vec<_> = slow
            .iter()
            .map(|_| Device::unwritten(&free, 256 * KIB).unwrap())
            .collect();
        let mut spare = Device::unwritten(&free, MIB).unwrap();
        stall(&slow[0], 2 * LONG);
        let stalled = slow[0].stream().record_event(None).unwrap();
        std::thread::scope(|scope| {
            for (queue, target) in slow.iter().zip(&mut targets) {
                queue.wait_for(&slow[0]).unwrap();
                scope.spawn(|| queue.upload_async(vec![1u8; 256 * KIB], target).unwrap());
            }
            std::thread::sleep(5 * BRIEF);
            free.copy(&vec![2u8; MIB], &mut spare).unwrap();
            assert_eq!(free.last_path(), Some(Path::Pageable));
            assert!(!stalled.is_complete());
        });
        targets
            .iter()
            .for_each(|target| assert_all(&free.download(target).unwrap(), 1));
    });
}

#[test]
fn more_callers_than_lanes_take_turns() {
    alone_with(&[("CUHEAP_BUFFER_SIZE", "1M")], || {
        let shared = queue();
        std::thread::scope(|scope| {
            for seed in 0..12 {
                let queue = if seed % 2 == 0 {
                    shared.clone()
                } else {
                    shared.sibling().unwrap()
                };
                // One copy is long enough to give its lane up on the way.
                let (rounds, len) = if seed == 1 {
                    (1, 140 * MIB)
                } else {
                    (scaled(40, 8), 4 * MIB + 1)
                };
                scope.spawn(move || (0..rounds).for_each(|_| round_trip(&queue, seed, len)));
            }
        });
        assert!(most_pinned() <= 64 * MIB, "{}", stats());
    });
}

#[test]
fn small_downloads_that_nobody_waits_for_take_bounded_pinned_memory() {
    alone(|queue| {
        let bytes = random::bytes(1, MIB);
        let on_gpu = Device::from_slice(&queue, &Pinned::from_slice(&bytes)).unwrap();
        let mut targets = vec![0u8; 300 * MIB];
        let all = queue.scope(|scope| {
            let mut chunks = targets.chunks_mut(MIB);
            chunks.try_for_each(|chunk| scope.download(&on_gpu, chunk).map(drop))
        });
        all.unwrap();
        assert!(most_pinned() <= 128 * MIB, "{}", stats());
        for chunk in targets.chunks(MIB) {
            assert_same(chunk, &bytes);
        }
    });
}

#[test]
fn staging_keeps_within_the_pinned_limit() {
    for (limit, bytes, path) in [
        ("0", 0, Path::NoStagingMemory),
        ("8M", 8 * MIB, Path::Pageable),
    ] {
        alone_with(&[("CUHEAP_PINNED_LIMIT", limit)], || {
            let queue = queue();
            round_trip(&queue, 1, 20 * MIB);
            assert_eq!(queue.last_path(), Some(path));
            assert!(most_pinned() <= bytes);
        });
    }
}

#[test]
fn staging_resumes_once_the_driver_pins_again() {
    alone_with(&[("CUHEAP_SIM_MAX_PIN_BYTES", "0")], || {
        let queue = queue();
        round_trip(&queue, 1, MIB);
        assert_eq!(queue.last_path(), Some(Path::NoStagingMemory));
        sim::refuse_pins_above(usize::MAX);
        eventually("a copy is staged", || {
            std::thread::sleep(Duration::from_millis(100));
            round_trip(&queue, 2, MIB);
            queue.last_path() == Some(Path::Pageable)
        });
        cuheap::trim();
        assert_eq!(sim::pinned_bytes(), 0);
    });
}

#[test]
fn small_downloads_stay_right_while_their_slots_go_round() {
    const LEN: usize = 50_000;
    let queue = queue();
    let expected: Vec<u32> = (0..2 * LEN as u32).collect();
    let on_gpu = queue.upload(&expected).unwrap();
    let start = |at: usize| queue.download_async(&on_gpu.slice(at..at + LEN), vec![0; LEN]);
    for at in 0..300 {
        assert_eq!(queue.download(&on_gpu.slice(at..=at)).unwrap(), [at as u32]);
    }
    // The first keeps its slot while the others use several times the memory that slots come from.
    let first = start(0).unwrap();
    for at in 1..100 {
        assert_same(&start(at).unwrap().wait().unwrap(), &expected[at..][..LEN]);
    }
    assert_same(&first.wait().unwrap(), &expected[..LEN]);
    for at in 0..100 {
        let found = queue.download(&on_gpu.slice(at..at + LEN)).unwrap();
        assert_same(&found, &expected[at..][..LEN]);
    }
}
