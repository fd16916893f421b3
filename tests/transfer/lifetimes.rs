//! Safe code cannot touch, or have reused, memory that queued work still uses.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier, OnceLock};
use std::time::Duration;

use cuheap::{Device, ErrorKind, Kind, Managed, Pinned, Queue, stats};
use cuheap_support::{kernels, managed_allowed, random, sim};

use crate::buffer::Sort;
use crate::common::*;

#[test]
fn writing_a_source_waits_for_its_upload() {
    let (queue, len) = (queue(), scaled(64 * MIB, 8 * MIB));
    let mut on_gpu = Device::unwritten(&queue, len).unwrap();
    let mut pinned = Pinned::from(vec![1u8; len]);
    stall(&queue, BRIEF);
    mem::forget(queue.copy_async(&pinned, &mut on_gpu).unwrap());
    pinned[len - 1] = 2;
    assert_all(&queue.download(&on_gpu).unwrap(), 1);
}

#[test]
fn every_way_into_a_box_waits_for_its_download() {
    type Read = fn(Pinned<[u32]>) -> u32;
    let reads: [Read; 7] = [
        |it| it[99],
        |it| it.view(99..)[0],
        |mut it| it.view_mut(99..)[0],
        |mut it| it.iter_mut().map(|value| *value).next_back().unwrap(),
        |it| it.clone()[99],
        |it| it.split(50).1[49],
        |it| std::thread::spawn(move || it[99]).join().unwrap(),
    ];
    on_every_stream(|queue| {
        let on_gpu = queue.upload(&[7; 100]).unwrap();
        for read in reads {
            let mut pinned = Pinned::zeroed(100);
            stall(&queue, BRIEF / 2);
            mem::forget(queue.copy_async(&on_gpu, &mut pinned).unwrap());
            assert_eq!(read(pinned), 7);
        }
    });
}

#[test]
fn access_can_be_tried_and_readers_do_not_wait_for_readers() {
    alone(|queue| {
        let mut on_gpu = Device::zeroed(&queue, 8).unwrap();
        let (mut src, mut dst) = (Pinned::from(vec![3u8; 8]), Pinned::zeroed(8));
        stall(&queue, LONG);
        queue.copy_async(&src, &mut on_gpu).unwrap();
        queue.copy_async(&on_gpu, &mut dst).unwrap();

        assert_eq!((src[0], src.try_read().unwrap()[0], dst.len()), (3, 3, 8));
        assert_error(src.try_write(), ErrorKind::Busy, &["wait"]);
        assert_error(dst.try_read(), ErrorKind::Busy, &["wait"]);
        queue.synchronize().unwrap();
        assert_eq!(src.try_write().unwrap(), dst.try_read().unwrap());
    });
}

#[test]
fn pieces_and_views_wait_only_for_their_own_work() {
    alone(|queue| {
        let on_gpu = queue.upload(&[9u8; 10]).unwrap();
        let mut whole = Pinned::<[u8]>::zeroed(40);
        stall(&queue, LONG);
        queue
            .copy_async(&on_gpu, &mut whole.view_mut(10..20))
            .unwrap();
        whole.view_mut(..10).fill(1);

        let mut chunks = whole.into_chunks(10);
        queue.copy_async(&on_gpu, &mut chunks[3]).unwrap();
        let free: Vec<_> = chunks
            .iter_mut()
            .map(|chunk| chunk.try_write().is_ok())
            .collect();
        assert_eq!(free, [true, false, true, false]);
        assert_eq!(
            chunks.iter().map(|chunk| chunk[9]).collect::<Vec<_>>(),
            [1, 9, 0, 9]
        );
    });
}

/// Abandons a download in every way, and gives what was allocated next, filled with `0xCA`.
fn canaries_after_abandoned_downloads(
    queue: &Queue,
    on_gpu: &Device<[u8]>,
) -> Vec<Box<dyn AsRef<[u8]>>> {
    let len = on_gpu.len();
    let pinned = || Pinned::<[u8]>::zeroed(len);
    let ways: [&dyn Fn(); 8] = [
        &|| mem::forget(queue.download_async(on_gpu, vec![0; len]).unwrap()),
        &|| drop(queue.download_async(on_gpu, vec![0; len]).unwrap()),
        &|| mem::forget(queue.download_async(on_gpu, pinned()).unwrap()),
        &|| drop(queue.download_async(on_gpu, pinned()).unwrap()),
        &|| mem::forget(queue.copy_async(on_gpu, &mut pinned()).unwrap()),
        &|| {
            drop(
                queue
                    .copy_async(on_gpu, &mut pinned().split(len).0)
                    .unwrap(),
            )
        },
        &|| {
            let mut target = pinned();
            let mut view = target.view_mut(..);
            mem::forget((queue.copy_async(on_gpu, &mut view).unwrap(), view));
        },
        &|| {
            if managed_allowed() {
                // SAFETY: cudarc's copies are given no bare slice of it.
                mem::forget(
                    queue
                        .copy_async(on_gpu, &mut unsafe { Managed::zeroed(len) })
                        .unwrap(),
                );
            }
        },
    ];
    let mut canaries = Vec::<Box<dyn AsRef<[u8]>>>::new();
    for abandon in ways {
        abandon();
        canaries.push(Box::new(vec![0xCA; len]));
        canaries.push(Box::new(Pinned::from_fn(len, |_| 0xCA)));
        if managed_allowed() {
            // SAFETY: cudarc's copies are given no bare slice of it.
            canaries.push(Box::new(unsafe { Managed::from_fn(len, |_| 0xCA) }));
        }
    }
    canaries
}

#[test]
fn an_abandoned_download_neither_blocks_nor_hits_the_next_allocation() {
    alone(|queue| {
        let sources = [1000, 300 * KIB].map(|len| Device::<[u8]>::zeroed(&queue, len).unwrap());
        let abandon = || {
            sources
                .each_ref()
                .map(|it| canaries_after_abandoned_downloads(&queue, it))
        };
        drop(abandon());
        stall(&queue, LONG);
        let stalled = queue.stream().record_event(None).unwrap();
        let canaries = abandon();
        assert!(!stalled.is_complete());
        cuheap::trim();
        queue.synchronize().unwrap();
        canaries
            .iter()
            .flatten()
            .for_each(|canary| assert_all((**canary).as_ref(), 0xCA));
    });
}

#[test]
fn dropped_buffers_are_freed_once_their_work_has_ended() {
    alone(|queue| {
        let other = queue.sibling().unwrap();
        let shared = Arc::new(vec![1u8; 1000]);
        let mut on_gpu = Device::zeroed(&queue, 1000).unwrap();
        stall(&other, LONG);
        other.upload_async(shared.clone(), &mut on_gpu).unwrap();
        other
            .copy_async(&on_gpu, &mut Pinned::zeroed(1000))
            .unwrap();
        drop(on_gpu);
        assert_eq!(Arc::strong_count(&shared), 2);
        assert!(stats().kind(Kind::Pinned).live >= 1000);
        queue.synchronize().unwrap();
        assert!(!other.is_idle().unwrap());
        eventually("all is freed", || {
            Arc::strong_count(&shared) == 1 && stats().kind(Kind::Pinned).live == 0
        });
    });
}

#[test]
fn device_memory_is_not_reused_under_another_queue() {
    alone_with(&[], || {
        on_every_stream(|home| {
            for sort in [Sort::Device, Sort::Slice] {
                let other = home.sibling().unwrap();
                let [read, mut written] = [(); 2].map(|()| sort.holding(&home, &[1; 5000]));
                stall(&other, BRIEF);
                let reading = other.download_async(&*read.tracked(0..5000).unwrap(), vec![0; 5000]);
                stall(&other, BRIEF);
                other
                    .upload_async(vec![2; 5000], &mut *written.tracked_mut(0..5000).unwrap())
                    .unwrap();
                drop((read, written));
                let canaries = [(); 2].map(|()| Device::<[u8]>::zeroed(&home, 5000).unwrap());
                assert_all(&reading.unwrap().wait().unwrap(), 1);
                other.synchronize().unwrap();
                canaries
                    .iter()
                    .for_each(|canary| assert_all(&home.download(canary).unwrap(), 0));
            }
        });
    });
}

#[test]
fn a_thousand_temporaries_on_two_slow_queues_all_arrive() {
    let queues = [queue(), queue()];
    let sent = (0..1000).map(|index| {
        let queue = &queues[index % 2];
        let bytes = random::bytes(
            index as u64,
            [100, 5000, 70 * KIB, 260 * KIB][index / 2 % 4],
        );
        let (sum, mut on_gpu) = (
            kernels::checksum(&bytes),
            Device::unwritten(queue, bytes.len()).unwrap(),
        );
        stall(queue, Duration::from_micros(300));
        match index % 3 {
            0 => drop(queue.upload_async(bytes, &mut on_gpu).unwrap()),
            1 => drop(
                queue
                    .upload_async(Pinned::from(&bytes[..]), &mut on_gpu)
                    .unwrap(),
            ),
            _ => drop(
                queue
                    .copy_async(&Pinned::from(&bytes[..]), &mut on_gpu)
                    .unwrap(),
            ),
        }
        (sum, on_gpu)
    });
    for (sum, on_gpu) in sent.collect::<Vec<_>>() {
        assert_eq!(
            kernels::checksum(&queues[0].download(&on_gpu).unwrap()),
            sum
        );
    }
}

#[test]
fn a_scope_waits_however_its_body_ends() {
    let queue = queue();
    for len in [100, MIB] {
        let on_gpu = queue.upload(&vec![7u8; len]).unwrap();
        for ending in ["returns", "fails", "panics"] {
            let mut host = vec![0; len];
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                queue.scope(|scope| {
                    stall(&queue, BRIEF);
                    mem::forget(scope.download(&on_gpu, &mut host)?);
                    match ending {
                        "returns" => Ok(()),
                        "fails" => Queue::open(99).map(drop),
                        _ => panic!("a failing body"),
                    }
                })
            }));
            assert_all(&host, 7);
            let ended = outcome.map_or("panics", |result| result.map_or("fails", |()| "returns"));
            assert_eq!(ended, ending);
        }
    }
}

#[test]
fn a_box_that_threads_read_on_one_queue_waits_for_them_all() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        let (queue, threads) = (queue(), 4);
        sim::set_jitter(1, Duration::from_micros(100));
        let mut source = Pinned::<[u32]>::zeroed(1);
        let mut targets: Vec<_> = (0..threads)
            .map(|_| Device::zeroed(&queue, 1).unwrap())
            .collect();
        for round in 0..500 {
            let start = Barrier::new(threads);
            std::thread::scope(|scope| {
                for target in &mut targets {
                    scope.spawn(|| {
                        start.wait();
                        queue.copy_async(&source, target).unwrap();
                    });
                }
            });
            source[0] = round + 1;
            targets
                .iter()
                .for_each(|target| assert_eq!(queue.download(target).unwrap(), [round]));
        }
    });
}

#[test]
fn exit_with_queued_copies_is_silent() {
    for _ in 0..scaled(2, 10) {
        let outcome = cuheap_support::isolated_outcome(&[], || {
            let queue = queue();
            let on_gpu = Device::<[u8]>::zeroed(&queue, 8 * MIB).unwrap();
            for _ in 0..4 {
                queue.download_async(&on_gpu, vec![0; 8 * MIB]).unwrap();
                queue
                    .copy_async(&on_gpu, &mut Pinned::zeroed(8 * MIB))
                    .unwrap();
            }
        });
        if let Some(outcome) = outcome {
            assert!(
                outcome.status.success() && outcome.stderr.is_empty(),
                "{outcome:?}"
            );
        }
    }
}

#[test]
fn a_buffer_that_comes_back_during_exit_is_no_longer_written() {
    /// Whether the buffer stayed as it was when it came back.
    static UNCHANGED: OnceLock<bool> = OnceLock::new();

    /// Stands for the exit handlers of other libraries, which run after cuheap's. A panic here
    /// aborts the process.
    extern "C" fn linger() {
        eventually("the buffer comes back", || UNCHANGED.get().is_some());
        assert_eq!(UNCHANGED.get(), Some(&true), "the buffer was written");
    }

    /// A byte from each part of a buffer.
    fn sample(pages: &[u8]) -> Vec<u8> {
        // SAFETY: a reference is readable. The read is volatile, or a second one might be skipped.
        let read = |byte| unsafe { std::ptr::read_volatile(byte) };
        pages.iter().step_by(256 * KIB).map(|it| read(it)).collect()
    }

    for len in [64 * MIB, 128 * MIB] {
        cuheap_support::isolated(&[], || {
            // SAFETY: the handler is a plain function, and stays loaded.
            unsafe { libc::atexit(linger) };
            let queue = queue();
            let on_gpu = Device::from_slice(&queue, &vec![1u8; len]).unwrap();
            queue.synchronize().unwrap();
            let pages = memmap2::MmapMut::map_anon(len).unwrap();
            let first = pages.as_ptr().addr();
            let transfer = queue.download_async(&on_gpu, pages).unwrap();
            eventually("the copy is under way", || {
                let mut resident = 0;
                // SAFETY: this only asks about a page, and writes one byte.
                unsafe { libc::mincore(first as _, 1, &mut resident) };
                resident & 1 == 1
            });
            std::thread::spawn(move || {
                while !transfer.is_done() {}
                let pages = transfer.wait().unwrap_or_else(|failed| failed.buffer);
                let on_return = sample(&pages);
                std::thread::sleep(10 * BRIEF);
                UNCHANGED.get_or_init(|| sample(&pages) == on_return);
            });
        });
    }
}
