//! CUDA graphs.

use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cuheap::{Device, ErrorKind, Piece, Pinned, Queue, Rect};

use crate::common::*;
use crate::files::file_of;

fn capture(queue: &Queue, body: impl FnOnce()) -> CudaGraph {
    let stream = queue.stream();
    stream
        .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
        .unwrap();
    body();
    // SAFETY: 1 is a flag, whether this version of cudarc makes the type an enum or a struct.
    let flags = unsafe { std::mem::transmute::<u32, CUgraphInstantiate_flags>(1) };
    stream
        .end_capture(flags)
        .expect("the capture is unharmed")
        .unwrap()
}

/// Captures `body` between two bare copies, and checks that the graph is just those.
fn capture_around(queue: &Queue, body: impl FnOnce()) {
    let (mut input, mut output) = (Pinned::<[u32]>::zeroed(4), Pinned::<[u32]>::zeroed(4));
    // Made by cudarc, so that it has recorded events where the context keeps any.
    let mut on_gpu = queue.stream().alloc_zeros(4).unwrap();
    let graph = capture(queue, || {
        // SAFETY: the ends outlive the graph, and are touched only between its launches.
        unsafe { queue.enqueue_copy(&input, &mut on_gpu) }.unwrap();
        body();
        // SAFETY: `output` too outlives the graph, and is read only between its launches.
        unsafe { queue.enqueue_copy(&on_gpu, &mut output) }.unwrap();
    });
    for value in [1, 2] {
        input.fill(value);
        assert_eq!(*output, [value - 1; 4]);
        graph.launch().unwrap();
        queue.synchronize().unwrap();
    }
    assert_eq!(*output, [2; 4]);
}

#[test]
fn bare_copies_are_captured_on_every_stream_that_can_capture() {
    alone_with(&[], || {
        for origin in Origin::ALL
            .into_iter()
            .filter(|it| !matches!(it, Origin::Default { .. }))
        {
            println!("on {origin:?}");
            let queue = origin.queue();
            capture_around(&queue, || ());
            // A second stream turns cudarc's events on.
            let _sibling = queue.sibling().unwrap();
            capture_around(&queue, || ());
        }
    });
}

#[test]
fn calls_that_would_wait_are_refused_and_the_capture_is_unharmed() {
    alone(|queue| {
        let (other, file) = (queue.sibling().unwrap(), file_of(&[0; 4]));
        let (mut host, mut pinned) = (vec![1u8; 4], Pinned::<[u8]>::zeroed(4));
        let (mut slice, mut boxed) = (queue.zeros(4).unwrap(), Device::zeroed(&queue, 4).unwrap());
        capture_around(&queue, || {
            let refused =
                |result| assert_error::<(), _>(result, ErrorKind::Capturing, &["enqueue_copy"]);
            refused(queue.upload(&host).map(drop));
            refused(queue.zeros::<u8>(4).map(drop));
            refused(queue.download(&slice).map(drop));
            refused(queue.download_pinned(&boxed).map(drop));
            refused(queue.copy(&pinned, &mut slice));
            refused(queue.copy_async(&boxed, &mut pinned).map(drop));
            refused(
                queue
                    .upload_async(vec![0; 4], &mut boxed)
                    .map(drop)
                    .map_err(Into::into),
            );
            refused(queue.scope(|scope| scope.download(&slice, &mut host).map(drop)));
            refused(queue.copy_pieces(
                &host,
                &mut slice,
                &[Piece {
                    src: 0,
                    dst: 0,
                    len: 1,
                }],
            ));
            refused(queue.copy_2d(&host, Rect::dense(2, 2), &mut slice, Rect::dense(2, 2)));
            refused(Device::new(&queue, 1).map(drop));
            refused(queue.synchronize());
            refused(queue.is_idle().map(drop));
            refused(other.wait_for(&queue));
            let mut load = queue.load_file(&file);
            load.range(0, &mut slice);
            refused(load.run());
        });
    });
}

#[test]
fn a_bare_copy_refuses_pageable_memory() {
    let queue = queue();
    let mut on_gpu = queue.zeros::<u8>(4).unwrap();
    // SAFETY: nothing is queued.
    let refused = unsafe { queue.enqueue_copy(&[0; 4], &mut on_gpu) };
    assert_error(refused, ErrorKind::Unsupported, &["pageable", "Pinned"]);
}

#[test]
fn other_queues_and_drops_do_not_harm_a_capture() {
    alone(|queue| {
        let other = queue.sibling().unwrap();
        let mut doomed = (
            Pinned::<[u8]>::zeroed(8),
            Device::zeroed(&queue, 8).unwrap(),
        );
        queue.copy_async(&doomed.0, &mut doomed.1).unwrap();
        capture_around(&queue, || {
            drop(doomed);
            let on_gpu = Device::from_slice(&other, &vec![3u8; 5 * MIB]).unwrap();
            let transfer = other.download_async(&on_gpu, vec![0; 5 * MIB]).unwrap();
            assert_all(&pollster::block_on(transfer).unwrap(), 3);
            assert_all(&other.download_pinned(&on_gpu).unwrap(), 3);
            drop(on_gpu);
            cuheap::trim();
        });
    });
}

#[test]
fn another_queue_copies_a_slice_of_a_capturing_stream_or_refuses() {
    alone_with(&[], || {
        for origin in [
            Origin::Opened,
            Origin::Created { tracking: true },
            Origin::Created { tracking: false },
        ] {
            println!("on {origin:?}");
            let queue = origin.queue();
            let (other, slice) = (queue.sibling().unwrap(), queue.upload(&[5u8; 4]).unwrap());
            capture_around(&queue, || {
                let queued = other
                    .download_async(&slice, vec![0; 4])
                    .and_then(|it| it.wait());
                for outcome in [queued.map_err(Into::into), other.download(&slice)] {
                    match outcome {
                        Ok(bytes) => assert_eq!(bytes, [5; 4]),
                        refused => assert_error(refused, ErrorKind::Capturing, &[]),
                    }
                }
            });
        }
    });
}
