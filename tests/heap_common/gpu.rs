//! The heap beside a driver that is doing other things.

use std::ffi::c_void;
use std::thread;

use cuheap::cudarc::driver::CudaContext;
use cuheap::cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cuheap::{Kind, kind_of, trim};
use cuheap_support::{isolated, on_simulator, sim};

use super::{MIB, PINNED, PLAIN, counters, filled, with};

#[test]
fn growing_the_pinned_heap_does_not_ruin_a_capture() {
    isolated(PINNED, || {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: there is one stream, so no event is needed.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        let mut target = stream.alloc_zeros::<u8>(100).unwrap();
        stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
            .unwrap();
        stream.memset_zeros(&mut target).unwrap();
        let grow = || assert_eq!(kind_of(filled(40 * MIB, 1).as_ptr()), Kind::Pinned);
        thread::spawn(grow).join().unwrap();
        assert_eq!(kind_of(filled(80 * MIB, 1).as_ptr()), Kind::Pinned);
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        stream
            .end_capture(flags)
            .unwrap()
            .unwrap()
            .launch()
            .unwrap();
        stream.synchronize().unwrap();
    });
}

#[test]
fn a_stream_callback_may_drop_pinned_vectors() {
    unsafe extern "C" fn drop_vector(vector: *mut c_void) {
        // SAFETY: the pointer is the box leaked below, and a callback runs once.
        drop(unsafe { Box::from_raw(vector.cast::<Vec<u8>>()) });
    }
    isolated(PINNED, || {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let before = counters(Kind::Pinned).live;
        for round in 0..1000 {
            let vector = Vec::<u8>::with_capacity(if round % 2 == 0 { MIB / 2 } else { 4 * MIB });
            assert_eq!(kind_of(vector.as_ptr()), Kind::Pinned);
            let vector = Box::into_raw(Box::new(vector)).cast();
            // SAFETY: the stream is live, and the callback takes this argument.
            unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(drop_vector), vector) }
                .result()
                .unwrap();
            if round % 20 == 19 {
                stream.synchronize().unwrap();
            }
        }
        assert_eq!(counters(Kind::Pinned).live, before);
        trim();
        assert!(counters(Kind::Pinned).reserved <= 2 * MIB);
        assert!(!on_simulator() || sim::calls_in_callbacks() == 0);
    });
}

#[test]
fn only_the_selected_gpu_gets_a_context() {
    let allocate_on_fresh_threads = || {
        let allocate = || assert_eq!(kind_of(filled(40 * MIB, 1).as_ptr()), Kind::Pinned);
        [(); 3]
            .map(|()| thread::spawn(allocate))
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        trim();
        assert!(sim::has_context(1) && !sim::has_context(0));
    };
    isolated(
        &with(PINNED, &[("CUHEAP_SIM_GPUS", "2"), ("CUHEAP_DEVICE", "1")]),
        allocate_on_fresh_threads,
    );
    isolated(&with(PINNED, &[("CUHEAP_SIM_GPUS", "2")]), || {
        let _context = CudaContext::new(1).unwrap();
        allocate_on_fresh_threads();
    });
}

#[test]
fn pinning_leaves_the_callers_context_as_it_was() {
    isolated(PINNED, || {
        assert_eq!(kind_of(filled(40 * MIB, 1).as_ptr()), Kind::Pinned);
        assert_eq!(
            cuheap::cudarc::driver::result::ctx::get_current().unwrap(),
            None
        );
    });
}

#[test]
fn kind_of_knows_what_others_pinned_or_allocated() {
    use cuheap::cudarc::driver::DevicePtr;
    isolated(PLAIN, || {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let on_gpu = stream.alloc_zeros::<u8>(1000).unwrap();
        assert_eq!(
            kind_of((on_gpu.device_ptr(&stream).0 + 999) as *const u8),
            Kind::Device
        );
        let mut vector = filled(MIB, 1);
        let start = vector.as_mut_ptr().cast();
        // SAFETY: the vector is unregistered before it is freed.
        unsafe {
            sys::cuMemHostRegister_v2(start, MIB, 0).result().unwrap();
            trim();
            assert_eq!(kind_of(&vector[MIB - 1]), Kind::Pinned);
            sys::cuMemHostUnregister(start).result().unwrap();
        }
        assert_eq!(kind_of(vector.as_ptr()), Kind::Plain);
    });
}
