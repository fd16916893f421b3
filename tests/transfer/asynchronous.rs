//! Copies that return at once, and their handles.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};

use cuheap::{Device, Pinned, Queue};
use cuheap_support::{random, sim};

use crate::common::*;

/// From this size, a pageable download is finished by another thread.
const HUGE: usize = 128 * MIB;

#[test]
fn every_form_returns_while_the_stream_is_busy() {
    alone(|queue| {
        let buffers = [100, MIB, 9 * MIB].map(|len| {
            let on_gpu = Device::unwritten(&queue, len).unwrap();
            (
                random::bytes(1, len),
                on_gpu,
                queue.zeros(len).unwrap(),
                Pinned::zeroed(len),
            )
        });
        stall(&queue, 2 * LONG);
        let stalled = queue.stream().record_event(None).unwrap();
        let started = buffers.map(|(bytes, mut on_gpu, mut slice, mut pinned)| {
            let (up, len) = (
                queue.upload_async(bytes, &mut on_gpu).unwrap(),
                on_gpu.len(),
            );
            let within = queue.copy_async(&on_gpu, &mut slice).unwrap();
            queue.copy_async(&slice, &mut pinned).unwrap();
            let down = queue.download_async(&slice, vec![0; len]).unwrap();
            let on_host = queue.download_async(&pinned, vec![0; len]).unwrap();
            assert!(!(up.is_done() || within.is_done() || down.is_done() || on_host.is_done()));
            (up, down, on_host)
        });
        assert!(!stalled.is_complete() && !queue.is_idle().unwrap());
        for (up, down, on_host) in started {
            let bytes = up.wait().unwrap();
            assert_same(&down.wait().unwrap(), &bytes);
            assert_same(&on_host.wait().unwrap(), &bytes);
        }
        // The frees of the device ends come after the last copy.
        eventually("the queue is idle", || queue.is_idle().unwrap());
    });
}

#[test]
fn kernels_come_between_the_copies_of_a_scope() {
    on_every_stream(|queue| {
        for len in [10, 5 * MIB / 4] {
            let (input, mut first, mut second) = (vec![1u32; len], vec![0; len], vec![0; len]);
            let mut on_gpu = queue.zeros(len).unwrap();
            queue
                .scope(|scope| {
                    scope.upload(&input, &mut on_gpu)?;
                    slow_add(queue.stream(), &mut on_gpu, 2);
                    let early = scope.download(&on_gpu, &mut first)?;
                    slow_add(queue.stream(), &mut on_gpu, 4);
                    scope.download(&on_gpu, &mut second)?;
                    assert_all(early.wait()?, 3);
                    Ok(())
                })
                .unwrap();
            assert_all(&second, 7);
        }
    });
}

#[test]
fn scopes_of_two_queues_nest() {
    let (up, down) = (queue(), queue());
    let (input, mut output) = (random::bytes(1, MIB), vec![0; MIB]);
    let mut on_gpu = Device::unwritten(&up, MIB).unwrap();
    up.scope(|uploads| {
        stall(&up, BRIEF);
        uploads.upload(&input, &mut on_gpu)?;
        down.scope(|downloads| downloads.download(&on_gpu, &mut output).map(drop))
    })
    .unwrap();
    assert_same(&output, &input);
}

#[test]
fn one_queue_waits_for_another_and_the_host_does_not() {
    alone(|slow| {
        let [follower, bystander] = [(); 2].map(|()| slow.sibling().unwrap());
        stall(&slow, LONG);
        follower.wait_for(&slow).unwrap();
        assert_all(
            &bystander
                .download(&bystander.upload(&vec![1u8; MIB]).unwrap())
                .unwrap(),
            1,
        );
        assert!(!follower.is_idle().unwrap());
        follower.synchronize().unwrap();
        assert!(slow.is_idle().unwrap());
    });
}

#[test]
fn a_handle_is_awaited_on_another_thread_after_its_queue_has_gone() {
    on_every_stream(|queue| {
        let bytes = random::bytes(1, 5 * MIB);
        let on_gpu = queue.upload(&bytes).unwrap();
        stall(&queue, BRIEF);
        let transfer = queue.download_async(&on_gpu, vec![0; bytes.len()]).unwrap();
        drop((on_gpu, queue));
        let awaited = std::thread::spawn(|| pollster::block_on(transfer))
            .join()
            .unwrap();
        assert_same(&awaited.unwrap(), &bytes);
    });
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

fn is_pending(future: &mut (impl Future + Unpin), waker: impl Into<Waker>) -> bool {
    Pin::new(future)
        .poll(&mut Context::from_waker(&waker.into()))
        .is_pending()
}

#[test]
fn the_latest_waker_is_woken_even_if_another_task_s_waker_panics() {
    struct Broken;
    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("the executor has shut down");
        }
    }

    alone(|queue| {
        let on_gpu = Device::new(&queue, 5u8).unwrap();
        stall(&queue, LONG);
        let [mut orphan, mut transfer] =
            [(); 2].map(|()| queue.download_async(&on_gpu, vec![0]).unwrap());
        let [stale, latest] = [(); 2].map(|()| Arc::<Flag>::default());
        assert!(is_pending(&mut orphan, Arc::new(Broken)));
        assert!(
            is_pending(&mut transfer, stale.clone()) && is_pending(&mut transfer, latest.clone())
        );
        eventually("a wake-up", || latest.0.load(SeqCst));
        assert!(transfer.is_done() && !stale.0.load(SeqCst));
        assert_eq!(pollster::block_on(transfer).unwrap(), [5]);
    });
}

/// Device memory whose words are all 1.
fn huge_ones(queue: &Queue) -> Device<[u32]> {
    Device::from_slice(queue, &vec![1; HUGE / 4 + 1]).unwrap()
}

#[test]
fn a_huge_download_brings_the_data_as_of_its_place_in_the_queue() {
    alone(|queue| {
        let mut on_gpu = huge_ones(&queue);
        let len = on_gpu.len();
        slow_add(queue.stream(), &mut on_gpu.view_mut(len - 1..), 1);
        stall(&queue, LONG);
        let transfer = queue.download_async(&on_gpu, vec![0; len]).unwrap();
        queue
            .upload_async(vec![9; 100], &mut on_gpu.view_mut(len - 100..))
            .unwrap();
        drop(on_gpu);
        assert!(!transfer.is_done());
        queue.synchronize().unwrap();
        assert!(transfer.is_done());
        let mut words = transfer.wait().unwrap();
        assert_eq!(words.pop(), Some(2));
        assert_all(&words, 1);
    });
}

#[test]
fn a_huge_download_ends_when_its_handle_is_dropped_and_pinned_memory_is_short() {
    alone_with(&[("CUHEAP_PINNED_LIMIT", "8M")], || {
        let queue = queue();
        let on_gpu = Device::<[u8]>::unwritten(&queue, HUGE).unwrap();
        stall(&queue, 10 * BRIEF);
        drop(queue.download_async(&on_gpu, vec![0; HUGE]).unwrap());
        let mut plain = Pinned::zeroed(HUGE);
        queue.copy_async(&on_gpu, &mut plain).unwrap();
        drop(plain);
        eventually("the downloads end", || queue.is_idle().unwrap());
    });
}

#[test]
fn a_huge_download_needs_no_spare_device_memory() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        sim::set_device_bytes(HUGE + HUGE / 2);
        let queue = queue();
        let on_gpu = huge_ones(&queue);
        let transfer = queue
            .download_async(&on_gpu, vec![0; on_gpu.len()])
            .unwrap();
        assert_all(&transfer.wait().unwrap(), 1);
    });
}

#[test]
fn dropping_a_handle_does_not_wait_for_its_buffer_to_be_unpinned() {
    alone(|queue| {
        let busy = queue.sibling().unwrap();
        let mut on_gpu = Device::<[u8]>::zeroed(&queue, MIB).unwrap();
        let pinned = cuheap::PinnedInPlace::new(vec![7u8; MIB]).unwrap();
        let upload = queue.upload_async(pinned, &mut on_gpu).unwrap();
        queue.synchronize().unwrap();
        assert!(upload.is_done());
        stall(&queue, BRIEF);
        let download = queue.download_async(&on_gpu, Pinned::zeroed(MIB)).unwrap();
        stall(&busy, LONG);
        let stalled = busy.stream().record_event(None).unwrap();
        drop(upload);
        assert!(!stalled.is_complete());
        assert_all(&pollster::block_on(download).unwrap(), 7);
    });
}
