//! Copies of ordinary vectors on a twin-mapped heap.

#[allow(dead_code, reason = "shared with the main suite, which uses the rest")]
#[path = "../transfer/buffer.rs"]
mod buffer;
#[allow(dead_code, reason = "shared with the main suite, which uses the rest")]
#[path = "../transfer/common.rs"]
mod common;
#[path = "../transfer/model.rs"]
mod model;

use std::os::unix::process::CommandExt;
use std::process::Command;

use common::*;
use cuheap::{Device, ErrorKind, Heap, Path, Queue, Route, stats};
use cuheap_support::{random, sim};

cuheap_support::init!();

#[global_allocator]
static HEAP: Heap = Heap::new();

const PINNED: (&str, &str) = ("CUHEAP_POLICY", "pinned");

#[track_caller]
fn on_twins(body: impl FnOnce(Queue)) {
    alone_with(&[PINNED], || body(queue()));
}

/// Forks, and tells whether `body` returned true in the child.
fn holds_in_a_child(mut body: impl FnMut() -> bool + Send + Sync + 'static) -> bool {
    let mut command = Command::new("true");
    // SAFETY: the bodies only read and write memory, and the heap allows for forks.
    unsafe { command.pre_exec(move || if body() { Ok(()) } else { libc::_exit(1) }) };
    command.status().unwrap().success()
}

#[test]
fn vectors_go_direct() {
    on_twins(|queue| {
        let bytes = random::bytes(1, 5 * MIB);
        let on_gpu = queue.upload(&bytes[3..]).unwrap();
        assert_eq!(queue.last_path(), Some(Path::TwinMapped));
        assert_same(&queue.download(&on_gpu).unwrap(), &bytes[3..]);
        let transfer = queue
            .download_async(&on_gpu, vec![0; on_gpu.len()])
            .unwrap();
        assert_same(&transfer.wait().unwrap(), &bytes[3..]);
        assert_eq!(stats().transfers(Route::Direct).calls, 3);
        assert_eq!(stats().transfers(Route::Staged).calls, 0);
    });
}

#[test]
fn random_copies_match_the_model() {
    for (seed, variable) in [
        (0, ("CUHEAP_MIN_SIZE", "64K")),
        (3, ("CUHEAP_MIN_SIZE", "0")),
        (6, ("CUHEAP_PINNED_LIMIT", "12M")),
    ] {
        alone_with(&[PINNED, variable], || {
            (seed..seed + 3).for_each(|seed| model::play(seed, MIB + 5, 150))
        });
    }
}

#[test]
fn a_graph_cannot_capture_a_twin() {
    on_twins(|queue| {
        let mut on_gpu = queue.zeros::<u8>(MIB).unwrap();
        // SAFETY: nothing is queued.
        let refused = unsafe { queue.enqueue_copy(&vec![0; MIB], &mut on_gpu) };
        assert_error(refused, ErrorKind::Unsupported, &["twin", "Pinned"]);
    });
}

#[test]
fn a_fork_loses_no_copy_that_is_in_flight() {
    on_twins(|queue| {
        let mut on_gpu = Device::unwritten(&queue, 4 * MIB).unwrap();
        for round in 0..4 {
            let bytes = random::bytes(round, 4 * MIB);
            stall(&queue, 5 * BRIEF);
            let up = queue.upload_async(bytes.clone(), &mut on_gpu).unwrap();
            let down = queue.download_async(&on_gpu, vec![0; 4 * MIB]).unwrap();
            let mut childs = vec![9u8; MIB];
            assert!(holds_in_a_child(move || std::mem::replace(
                &mut childs[MIB - 1],
                0
            ) == 9));
            assert_same(&down.wait().unwrap(), &bytes);

            // The GPU must see what the parent writes after the fork.
            let mut reused = up.wait().unwrap();
            reused.reverse();
            assert_same(
                &queue.download(&queue.upload(&reused).unwrap()).unwrap(),
                &reused,
            );
        }
    });
}

#[test]
fn forks_do_not_disturb_threads_that_copy() {
    on_twins(|queue| {
        let copier = std::thread::spawn(move || {
            for seed in 0..60 {
                let bytes = random::bytes(seed, MIB);
                let on_gpu = queue.upload(&bytes).unwrap();
                assert_same(
                    &queue
                        .download_async(&on_gpu, vec![0; MIB])
                        .unwrap()
                        .wait()
                        .unwrap(),
                    &bytes,
                );
            }
        });
        while !copier.is_finished() {
            assert!(holds_in_a_child(|| vec![1u8; MIB][MIB - 1] == 1));
        }
        copier.join().unwrap();
    });
}

#[test]
fn a_fork_does_not_wait_for_a_copy_that_died() {
    alone_with(&[PINNED, ("CUHEAP_SIM", "1")], || {
        let queue = queue();
        let on_gpu = Device::<[u8]>::zeroed(&queue, MIB).unwrap();
        stall(&queue, LONG);
        let transfer = queue.download_async(&on_gpu, vec![0; MIB]).unwrap();
        let _fault = sim::fail_nth_call(1, 700);
        assert_error(transfer.wait(), ErrorKind::Driver(700), &[]);
        let forker = std::thread::spawn(|| holds_in_a_child(|| true));
        eventually("the fork returns", || forker.is_finished());
        assert!(forker.join().unwrap());
    });
}
