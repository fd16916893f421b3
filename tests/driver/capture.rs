//! Stream capture, and what ruins it.

use std::sync::Arc;

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::*;
use cudarc::driver::sys::CUstreamCaptureStatus::*;
use cudarc::driver::{CudaGraph, CudaStream, DriverError};

use crate::common::*;

fn end(stream: &Arc<CudaStream>) -> Result<Option<CudaGraph>, DriverError> {
    // SAFETY: 1 is a flag, whether this version of cudarc makes the type an enum or a struct.
    stream.end_capture(unsafe { std::mem::transmute::<u32, CUgraphInstantiate_flags>(1) })
}

#[test]
fn captured_work_runs_at_each_launch_and_not_before() {
    alone(|stream| {
        let (side, mut source) = (new_stream(), pages(PAGE));
        let _pinned = register(&source);
        let mut data = stream.alloc_zeros::<u8>(4).unwrap();
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        stream.memcpy_htod(&source[..4], &mut data).unwrap();
        side.join(&stream).unwrap();
        assert_eq!(
            side.capture_status().unwrap(),
            CU_STREAM_CAPTURE_STATUS_ACTIVE
        );
        add(&side, 1, 1, address(&data));
        stream.join(&side).unwrap();
        let graph = end(&stream).unwrap().unwrap();

        assert_eq!(stream.clone_dtoh(&data).unwrap(), [0; 4]);
        for value in [10, 20] {
            source[0] = value;
            graph.launch().unwrap();
            assert_eq!(stream.clone_dtoh(&data).unwrap(), [value + 1, 0, 0, 0]);
        }
    });
}

#[test]
fn a_capture_with_an_unjoined_stream_fails() {
    alone(|stream| {
        let (side, data) = (new_stream(), stream.alloc_zeros::<u32>(1).unwrap());
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        side.join(&stream).unwrap();
        add(&side, 1, 1, address(&data));
        assert_eq!(error_code(end(&stream)), 904);
    });
}

#[test]
fn registering_on_another_thread_ruins_a_global_capture_unless_that_thread_is_relaxed() {
    for (mut mode, registered, ended) in [
        (CU_STREAM_CAPTURE_MODE_GLOBAL, 900, 901),
        (CU_STREAM_CAPTURE_MODE_RELAXED, 0, 0),
    ] {
        alone(|stream| {
            let memory = pages(MIB);
            stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            let other_thread = || {
                stream.context().bind_to_thread().unwrap();
                call!(cuThreadExchangeStreamCaptureMode(&mut mode));
                try_register(&memory)
            };
            assert_eq!(
                std::thread::scope(|scope| scope.spawn(other_thread).join().unwrap()),
                registered
            );
            assert_eq!(error_code(end(&stream)), ended);
        });
    }
}

#[test]
fn asking_after_captured_work_ruins_even_a_relaxed_capture() {
    type Ask = fn(&Arc<CudaStream>) -> u32;
    let asks: [(Ask, u32); 4] = [
        (|stream| error_code(stream.synchronize()), 900),
        (|stream| code!(cuStreamQuery(stream.cu_stream())), 900),
        (|stream| error_code(stream.context().synchronize()), 900),
        (
            |stream| error_code(stream.record_event(None).unwrap().synchronize()),
            907,
        ),
    ];
    for (ask, code) in asks {
        alone(|stream| {
            stream
                .begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED)
                .unwrap();
            assert_eq!(ask(&stream), code);
            assert_eq!(
                stream.capture_status().unwrap(),
                CU_STREAM_CAPTURE_STATUS_INVALIDATED
            );
            assert_eq!(error_code(end(&stream)), 901);
            stream.synchronize().unwrap();
        });
    }
}

#[test]
fn the_legacy_stream_is_unusable_while_a_blocking_stream_captures() {
    alone(|stream| {
        let data = stream.alloc_zeros::<u8>(1).unwrap();
        let blocking = stream.context().per_thread_stream();
        blocking
            .begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED)
            .unwrap();
        assert_eq!(
            code!(cuMemsetD8Async(address(&data), 0, 1, std::ptr::null_mut())),
            906
        );
        assert_eq!(error_code(end(&blocking)), 901);
    });
}

#[test]
fn waiting_for_the_context_ruins_another_threads_capture_even_if_both_are_relaxed() {
    alone(|stream| {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        stream.begin_capture(mode).unwrap();
        let other_thread = || {
            call!(cuThreadExchangeStreamCaptureMode(&mut mode));
            error_code(stream.context().synchronize())
        };
        let code = std::thread::scope(|scope| scope.spawn(other_thread).join().unwrap());
        assert_eq!((code, error_code(end(&stream))), (900, 901));
    });
}

#[test]
fn an_event_on_the_legacy_stream_spares_a_capture_on_a_non_blocking_stream() {
    alone(|stream| {
        let legacy = stream.context().default_stream();
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let status = |stream: &CudaStream| stream.capture_status().unwrap();
        assert_eq!(status(&legacy), CU_STREAM_CAPTURE_STATUS_NONE);
        legacy.record_event(None).unwrap();
        assert_eq!(status(&stream), CU_STREAM_CAPTURE_STATUS_ACTIVE);
        assert_eq!(error_code(end(&stream)), 0);
    });
}
