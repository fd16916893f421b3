//! Calls that must not wait for work they do not name, and background work that holds nobody up.

use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUctx_flags};
use cuheap::{Device, ErrorKind, Kind, Piece, Pinned, Pool, Queue, stats};
use cuheap_support::{Gate, kernels, sim, thread_cpu_time};

use crate::common::*;
use crate::setup::*;

const LEN: usize = 256;
const SIMULATED: (&str, &str) = ("CUHEAP_SIM", "1");

/// Makes a call, which must not wait for `$gate`, and gives its result.
macro_rules! at_once {
    ($gate:expr, $call:expr) => {{
        let result = $call;
        assert!($gate.is_shut(), "this waited: {}", stringify!($call));
        result
    }};
}

#[test]
fn a_download_on_an_opened_queue_does_not_wait_for_an_unrelated_stream() {
    opened_beside_default(|opened, _| {
        let unrelated = queue();
        drop(opened.upload(&[0u32; LEN]).unwrap());
        let slice = opened.upload(&[1u32; LEN]).unwrap();
        for busy in [unrelated, opened.sibling().unwrap()] {
            let gate = Gate::on(busy.stream());
            assert_all(&at_once!(gate, opened.download(&slice)).unwrap(), 1);
        }
    });
}

#[test]
fn uploads_fills_and_hand_overs_do_not_wait_for_a_busy_stream() {
    alone_with(&[MANY_HARDWARE_QUEUES], || {
        on_every_stream(|queue| {
            let (small, large) = (vec![1u32; LEN], vec![1u32; 2 * MIB / 4]);
            let pinned = Pinned::from_slice(&small);
            let mut target = queue.zeros::<u32>(LEN).unwrap();
            queue.synchronize().unwrap();

            let gate = Gate::on(queue.stream());
            let boxed = at_once!(gate, Device::from_slice(&queue, &small)).unwrap();
            let ones = [
                at_once!(gate, queue.upload(&small)),
                at_once!(gate, queue.upload(&large)),
                at_once!(gate, queue.upload(&pinned)),
                at_once!(gate, queue.upload(&boxed)),
                at_once!(gate, queue.copy(&small, &mut target)).map(|()| target),
                at_once!(gate, boxed.into_cuda_slice()),
            ];
            let zeros = at_once!(gate, queue.zeros::<u32>(LEN)).unwrap();
            let zeroed = at_once!(gate, Device::<[u32]>::zeroed(&queue, LEN)).unwrap();
            let value = at_once!(gate, Device::new(&queue, 7u32)).unwrap();
            drop((small, large, pinned));
            drop(gate);

            for slice in ones {
                assert_all(&queue.download(&slice.unwrap()).unwrap(), 1);
            }
            assert_all(&queue.download(&zeros).unwrap(), 0);
            assert_all(&queue.download(&zeroed).unwrap(), 0);
            assert_eq!(value.get(&queue).unwrap(), 7);
        });
    });
}

#[test]
fn a_new_slice_on_a_busy_opened_queue_does_not_hold_the_default_stream_back() {
    opened_beside_default(|queue, default| {
        let gate = Gate::on(queue.stream());
        let _slices = [queue.upload(&[1u32; LEN]), queue.zeros(LEN)].map(Result::unwrap);
        at_once!(gate, default.synchronize()).unwrap();
    });
}

#[test]
fn ageing_pinned_memory_holds_up_no_launch_and_goes_back_at_a_trim() {
    /// Longer than a background thread leaves other memory idle before it gives that back.
    const AGEING: Duration = Duration::from_secs(10);
    opened_beside_default(|queue, _| {
        let other = queue.sibling().unwrap();
        let pinned_bytes = || stats().kind(Kind::Pinned).reserved;
        drop(Pinned::<[u8]>::try_zeroed(64 * MIB).unwrap());
        let (began, held) = (Instant::now(), pinned_bytes());
        while began.elapsed() < AGEING {
            // The gate is a kernel that waits for the launches, so to hold them up is a deadlock.
            let gate = Gate::on(queue.stream());
            for _ in 0..10 {
                thread::sleep(BRIEF);
                at_once!(gate, stall(&other, BRIEF / 100));
            }
        }
        assert_eq!(pinned_bytes(), held);
        cuheap::trim();
        assert!(pinned_bytes() <= held - 64 * MIB);
    });
}

#[test]
fn the_first_batch_copy_does_not_wait_for_running_kernels() {
    alone_with(&[MANY_HARDWARE_QUEUES], || {
        let (queue, busy) = (queue(), queue());
        let pinned = Pinned::<[u32]>::from_fn(LEN, |index| index as u32);
        let mut on_gpu = Device::<[u32]>::zeroed(&queue, LEN).unwrap();
        let reverse = |index| Piece {
            src: index,
            dst: LEN - 1 - index,
            len: 1,
        };
        let pieces: Vec<_> = (0..LEN).map(reverse).collect();
        let gate = Gate::on(busy.stream());
        at_once!(gate, queue.copy_pieces(&pinned, &mut on_gpu, &pieces)).unwrap();
        let found = at_once!(gate, queue.download(&on_gpu)).unwrap();
        assert_same(&found, &Vec::from_iter((0..LEN as u32).rev()));
    });
}

/// Drops `pinned` under a copy that `queue` has not yet reached.
fn drop_under_a_copy(queue: &Queue, pinned: Pinned<[u8]>) -> Gate {
    let mut on_gpu = Device::<[u8]>::unwritten(queue, LEN).unwrap();
    let gate = Gate::on(queue.stream());
    drop(queue.copy_async(&pinned.view(..LEN), &mut on_gpu).unwrap());
    gate
}

#[test]
fn a_full_pool_refuses_at_once_and_has_room_again_when_the_work_ends() {
    alone(|queue| {
        let pool = Pool::new(Kind::Pinned, MIB).unwrap();
        let take = || Pinned::<[u8]>::try_zeroed_in(MIB, &pool);
        let gate = drop_under_a_copy(&queue, take().unwrap());
        assert_error(at_once!(gate, take()), ErrorKind::LimitReached, &["pool"]);
        drop(gate);
        queue.synchronize().unwrap();
        take().expect("the dropped box is no longer in use");
    });
}

#[test]
fn a_full_pool_empties_no_cache() {
    alone_with(&[SIMULATED], || {
        let (queue, pool) = (queue(), Pool::new(Kind::Pinned, MIB).unwrap());
        let _all = Pinned::<[u8]>::try_zeroed_in(MIB, &pool).unwrap();
        drop(queue.upload(&vec![1u8; 8 * MIB]).unwrap());
        queue.synchronize().unwrap();
        let caches = || {
            let (free_on_gpu, _) = queue.context().mem_get_info().unwrap();
            (
                free_on_gpu,
                stats().kind(Kind::Pinned).live,
                sim::pinned_bytes(),
            )
        };
        let before = caches();
        let refused = Pinned::<[u8]>::try_zeroed_in(MIB, &pool);
        assert_error(refused, ErrorKind::LimitReached, &["pool"]);
        assert_eq!(caches(), before);
    });
}

#[test]
fn the_pinned_limit_refuses_a_try_at_once() {
    alone_with(&[("CUHEAP_PINNED_LIMIT", "64M")], || {
        let take = || Pinned::<[u8]>::try_zeroed(40 * MIB);
        let gate = drop_under_a_copy(&queue(), take().unwrap());
        assert_error(at_once!(gate, take()), ErrorKind::LimitReached, &[]);
    });
}

#[test]
fn a_full_gpu_answers_for_an_unwritten_box_at_once() {
    alone_with(&[SIMULATED], || {
        let (queue, busy) = (queue(), queue());
        sim::set_device_bytes(64 * MIB);
        let take = || Device::<[u8]>::unwritten(&queue, 40 * MIB);
        let (mut dropped, mut pinned) = (take().unwrap(), Pinned::<[u8]>::zeroed(LEN));
        queue.copy(&[1; LEN], &mut dropped.view_mut(..LEN)).unwrap();
        let gate = Gate::on(busy.stream());
        drop(busy.copy_async(&dropped.view(..LEN), &mut pinned).unwrap());
        drop(dropped);
        // It gets the dropped box's memory, behind the work that still reads it.
        let mut taken = at_once!(gate, take()).unwrap();
        at_once!(gate, queue.copy(&[2; LEN], &mut taken.view_mut(..LEN))).unwrap();
        assert_error(at_once!(gate, take()), ErrorKind::OutOfMemory, &[]);
        drop(gate);
        assert_all(&pinned, 1);
    });
}

#[test]
fn a_views_copy_costs_no_more_when_thousands_are_outstanding() {
    const BATCH: usize = 512;
    const COPIES: usize = 32 * BATCH;
    // A real driver's queue would fill up behind the gate.
    alone_with(&[SIMULATED], || {
        let queue = queue();
        let pinned = Pinned::<[u32]>::from_fn(COPIES, |index| index as u32);
        let mut on_gpu = Device::<[u32]>::zeroed(&queue, COPIES).unwrap();
        // Gates open after a time, so each batch has one of its own, and they run one by one.
        let mut gates = Vec::new();
        let mut cost_of_batch = |first: usize| {
            gates.push(Gate::on(queue.stream()));
            let before = (sim::total_calls(), thread_cpu_time());
            for at in first..first + BATCH {
                let (src, mut dst) = (pinned.view(at..=at), on_gpu.view_mut(at..=at));
                drop(queue.copy_async(&src, &mut dst).unwrap());
            }
            (sim::total_calls() - before.0, thread_cpu_time() - before.1)
        };
        let costs: Vec<_> = (0..COPIES).step_by(BATCH).map(&mut cost_of_batch).collect();
        let total = |batches: &[(u64, Duration)]| -> (u64, Duration) {
            let batches = batches.iter();
            let calls = batches.clone().map(|cost| cost.0).sum();
            (calls, batches.map(|cost| cost.1).sum())
        };
        let (early, late) = (total(&costs[..4]), total(&costs[costs.len() - 4..]));
        assert!(late.0 <= 2 * early.0, "driver calls: {early:?}, {late:?}");
        assert!(
            late.1 <= 3 * early.1 + 2 * BRIEF,
            "time: {early:?}, {late:?}"
        );
        drop(gates);
        assert_same(&queue.download(&on_gpu).unwrap(), &pinned);
    });
}

#[test]
fn a_pending_awaited_transfer_makes_few_driver_calls() {
    alone_with(&[SIMULATED], || {
        let queue = queue();
        let on_gpu = Device::<[u32]>::zeroed(&queue, LEN).unwrap();
        let gate = Gate::on(queue.stream());
        let transfer = queue.download_async(&on_gpu, Pinned::from(vec![1; LEN]));
        let awaited = thread::spawn(|| pollster::block_on(transfer.unwrap()).unwrap());
        // A short wait may be polled closely.
        thread::sleep(10 * BRIEF);
        let before = sim::total_calls();
        thread::sleep(Duration::from_secs(1));
        let calls = sim::total_calls() - before;
        assert!(!awaited.is_finished());
        drop(gate);
        assert_all(&awaited.join().unwrap(), 0);
        assert!(calls <= 500, "{calls} driver calls in a second");
    });
}

#[test]
fn waits_sleep_when_the_context_asks_for_blocking_sync() {
    alone(|queue| {
        queue.context().bind_to_thread().unwrap();
        // SAFETY: this is the call's type, and the driver stays loaded. cudarc declares the call for
        // CUDA 12.1 and later only.
        let set_flags = unsafe { sys::culib().get::<extern "C" fn(u32) -> u32>(b"cuCtxSetFlags") };
        let blocking = CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32;
        assert_eq!(set_flags.unwrap()(blocking), 0);

        let on_gpu = Device::<[u32]>::zeroed(&queue, LEN).unwrap();
        let mut pinned = Pinned::<[u32]>::zeroed(LEN);
        for by_handle in [true, false] {
            kernels::stall(queue.stream(), LONG);
            let transfer = queue.copy_async(&on_gpu, &mut pinned).unwrap();
            let before = thread_cpu_time();
            match by_handle {
                true => transfer.wait().unwrap(),
                false => assert_eq!(pinned[0], 0),
            }
            let used = thread_cpu_time() - before;
            assert!(used < LONG / 12, "the wait took {used:?} of a core");
        }
    });
}
