//! Order between streams, events and callbacks.

use std::sync::mpsc;

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use cuheap_support::kernels::stall;

use crate::common::*;

#[test]
fn the_legacy_stream_is_ordered_with_blocking_streams_only() {
    alone(|non_blocking| {
        let context = non_blocking.context();
        let (legacy, blocking) = (context.default_stream(), context.per_thread_stream());
        for (first, second) in [(&legacy, &blocking), (&blocking, &legacy)] {
            stall(first, STALL);
            let stalled = first.record_event(None).unwrap();
            non_blocking
                .record_event(None)
                .unwrap()
                .synchronize()
                .unwrap();
            assert!(!stalled.is_complete());
            stall(second, STALL / 100);
            second.synchronize().unwrap();
            assert!(stalled.is_complete());
        }
    });
}

#[test]
fn the_per_thread_handle_names_another_stream_on_each_thread() {
    alone(|stream| {
        let per_thread = stream.context().per_thread_stream();
        stall(&per_thread, STALL);
        std::thread::scope(|scope| {
            scope
                .spawn(|| per_thread.synchronize().unwrap())
                .join()
                .unwrap()
        });
        assert!(is_busy(&per_thread));
    });
}

#[test]
fn a_wait_follows_the_record_that_came_before_it() {
    alone(|slow| {
        let (waiter, idle) = (new_stream(), new_stream());
        let data = slow.alloc_zeros::<u32>(1).unwrap();
        let event = slow.context().new_event(None).unwrap();
        assert!(event.is_complete(), "never recorded");

        stall(&slow, STALL);
        add(&slow, 1, 5, address(&data));
        event.record(&slow).unwrap();
        assert_eq!(code!(cuEventQuery(event.cu_event())), 600);
        waiter.wait(&event).unwrap();
        event.record(&idle).unwrap();
        drop(event);
        assert_eq!(waiter.clone_dtoh(&data).unwrap(), [5]);
    });
}

#[test]
fn a_destroyed_stream_finishes_its_work() {
    alone(|stream| {
        let (doomed, data) = (new_stream(), stream.alloc_zeros::<u32>(1).unwrap());
        stream.synchronize().unwrap();
        stall(&doomed, STALL);
        add(&doomed, 1, 5, address(&data));
        drop(doomed);
        stream.context().synchronize().unwrap();
        assert_eq!(download_words(address(&data), 1), [5]);
    });
}

#[test]
fn timing_events_bracket_a_kernel() {
    let stream = new_stream();
    let start = stream.record_event(Some(CU_EVENT_DEFAULT)).unwrap();
    stall(&stream, STALL / 50);
    let end = stream.record_event(Some(CU_EVENT_DEFAULT)).unwrap();
    assert!(start.elapsed_ms(&end).unwrap() > 9.0);
    assert_eq!(
        error_code(start.elapsed_ms(&stream.record_event(None).unwrap())),
        400
    );
}

#[test]
fn callbacks_run_in_stream_order_on_another_thread() {
    let stream = new_stream();
    let (sender, receiver) = mpsc::channel();
    for index in 0..1000 {
        let sender = sender.clone();
        callback(&stream, move || {
            sender.send((index, std::thread::current().id())).unwrap()
        });
    }
    stream.synchronize().unwrap();
    let (order, threads): (Vec<_>, Vec<_>) = receiver.try_iter().unzip();
    assert!(order.into_iter().eq(0..1000));
    assert!(!threads.contains(&std::thread::current().id()));
}
