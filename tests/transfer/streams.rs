//! Device memory that belongs to another stream, another cudarc object or another thread.

use std::thread;

use cudarc::driver::CudaSlice;
use cuheap::{Device, Pinned, Queue};

use crate::common::*;

/// Runs `body` on every pair of origins, and on each origin with a sibling. Alone, because a
/// neighbour that waits for the whole GPU would hide a missing wait.
#[track_caller]
fn on_every_pair(body: impl Fn(&Queue, &Queue)) {
    alone_with(&[], || {
        on_every_stream(|first| {
            on_every_stream(|second| body(&first, &second));
            let sibling = first.sibling().unwrap();
            body(&first, &sibling);
            body(&sibling, &first);
        });
    });
}

#[test]
fn a_copy_comes_after_a_kernel_on_the_slice_s_own_stream() {
    on_every_pair(|owner, other| {
        let mut slice = owner.upload(&[1u32; 64]).unwrap();
        slow_add(owner.stream(), &mut slice, 1);
        assert_all(&other.download(&slice).unwrap(), 2);
        slow_add(owner.stream(), &mut slice, 1);
        assert_all(
            &other
                .download_async(&slice, vec![0; 64])
                .unwrap()
                .wait()
                .unwrap(),
            3,
        );
    });
}

#[test]
fn a_kernel_on_the_slice_s_own_stream_comes_after_a_queued_copy() {
    on_every_pair(|owner, other| {
        let mut slice = owner.stream().alloc_zeros::<u32>(64).unwrap();
        stall(other, BRIEF / 2);
        other.upload_async(vec![5; 64], &mut slice).unwrap();
        assert_all(&owner.stream().clone_dtoh(&slice).unwrap(), 5);

        stall(other, BRIEF / 2);
        let reading = other.download_async(&slice, vec![0; 64]).unwrap();
        owner.stream().memset_zeros(&mut slice).unwrap();
        assert_all(&reading.wait().unwrap(), 5);
    });
}

#[test]
fn a_write_waits_for_every_earlier_reader() {
    on_every_stream(|owner| {
        let [slow, quick, writer] = [(); 3].map(|()| owner.sibling().unwrap());
        let mut slice = owner.upload(&[1u32; 64]).unwrap();
        stall(&slow, BRIEF);
        let readers =
            [&slow, &quick].map(|queue| queue.download_async(&slice, vec![0; 64]).unwrap());
        writer.upload_async(vec![2; 64], &mut slice).unwrap();
        readers
            .into_iter()
            .for_each(|reader| assert_all(&reader.wait().unwrap(), 1));
        assert_all(&quick.download(&slice).unwrap(), 2);
    });
}

#[test]
fn a_kernel_that_leaves_no_events_is_waited_for() {
    alone_with(&[], || {
        let queue = Origin::Opened.queue();
        // A created stream whose tracking was turned off is the program's to order.
        let is_silent =
            |it: &_| !matches!(it, Origin::Opened | Origin::Created { tracking: false });
        let silent = Origin::ALL.into_iter().filter(is_silent);
        for program in silent.map(Origin::queue) {
            let mut slice = queue.upload(&[1u32; 64]).unwrap();
            slow_add(program.stream(), &mut slice, 1);
            assert_all(&queue.download(&slice).unwrap(), 2);

            slow_add(program.stream(), &mut slice, 1);
            thread::scope(|scope| {
                scope.spawn(|| assert_all(&queue.download(&slice).unwrap(), 3));
            });
        }
    });
}

#[test]
fn an_asynchronous_download_comes_after_another_contexts_default_streams() {
    alone_with(&[], || {
        let queue = Origin::Opened.queue();
        let context = cuheap::cudarc::driver::CudaContext::new(0).unwrap();
        for stream in [context.default_stream(), context.per_thread_stream()] {
            let mut slice = queue.unwritten(64).unwrap();
            queue.copy(&[1u32; 64], &mut slice).unwrap();
            slow_add(&stream, &mut slice, 1);
            let download = queue.download_async(&slice, vec![0; 64]).unwrap();
            assert_all(&download.wait().unwrap(), 2);
        }
    });
}

#[test]
fn per_thread_streams_are_ordered_when_a_slice_changes_threads() {
    alone_with(&[], || {
        for tracking in [true, false] {
            let here = Origin::PerThread { tracking }.queue();
            let start_writing = |queue: &Queue, slice: &mut CudaSlice<u32>, value| {
                stall(queue, 2 * BRIEF);
                queue.upload_async(vec![value; 64], slice).unwrap();
            };
            let mut slice = here.zeros(64).unwrap();
            let own_queue = || Queue::from(here.context().per_thread_stream());
            for (value, choose) in [
                (1, &(|| here.clone()) as &(dyn Fn() -> Queue + Sync)),
                (3, &own_queue),
            ] {
                start_writing(&here, &mut slice, value);
                thread::scope(|scope| {
                    scope.spawn(|| {
                        let there = choose();
                        assert_all(&there.download(&slice).unwrap(), value);
                        start_writing(&there, &mut slice, value + 1);
                    });
                });
                assert_all(&here.download(&slice).unwrap(), value + 1);
            }
        }
    });
}

#[test]
fn a_box_is_ordered_when_a_per_thread_queue_changes_threads() {
    let queue = Origin::PerThread { tracking: false }.queue();
    let mut on_gpu = Device::<[u8]>::zeroed(&queue, 5 * MIB).unwrap();
    let mut pinned = Pinned::zeroed(5 * MIB);
    stall(&queue, BRIEF);
    queue.upload_async(vec![1; 5 * MIB], &mut on_gpu).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            queue.copy_async(&on_gpu, &mut pinned).unwrap();
            stall(&queue, BRIEF);
            queue.upload_async(vec![2; 5 * MIB], &mut on_gpu).unwrap();
        });
    });
    assert_all(&queue.download(&on_gpu).unwrap(), 2);
    assert_all(&pinned, 1);
}
