//! What a limit does, and does not do, while a kernel is running.

use std::sync::Arc;
use std::time::Duration;

use cuheap::allocator_api2::vec::Vec as VecIn;
use cuheap::cudarc::driver::{CudaContext, CudaEvent, sys};
use cuheap::{Device, ErrorKind, Kind, Path, Pinned, PinnedInPlace, Pool, Queue};
use cuheap_support::{isolated, kernels, sim};

use crate::{MIB, counters};

const LIMITED: &[(&str, &str)] = &[("CUHEAP_PINNED_LIMIT", "64M")];

/// Starts a long kernel, and gives the event of its end.
fn long_kernel() -> CudaEvent {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    kernels::stall(&stream, Duration::from_secs(2));
    let end = stream.record_event(None).unwrap();
    std::mem::forget(stream);
    end
}

fn try_box(len: usize) -> Result<(), ErrorKind> {
    Pinned::<[u8]>::try_uninit(len)
        .map(drop)
        .map_err(|error| error.kind())
}

#[test]
fn a_try_call_at_the_limit_does_not_wait_for_a_kernel() {
    isolated(LIMITED, || {
        let _keeps_a_segment_warm = Pinned::new(0u8);
        try_box(40 * MIB).unwrap();
        let end = long_kernel();
        assert_eq!(try_box(50 * MIB), Err(ErrorKind::LimitReached));
        let pool = Pool::new(Kind::Pinned, usize::MAX).unwrap();
        assert!(Pinned::<[u8]>::try_uninit_in(50 * MIB, &pool).is_err());
        // This one fits, but the driver would register it only after the unpinning.
        assert_eq!(try_box(5 * MIB), Err(ErrorKind::LimitReached));
        assert_eq!(try_box(1000), Ok(()));
        assert!(!end.is_complete());
        assert_eq!(Pinned::<[u8]>::uninit(50 * MIB).kind(), Kind::Pinned);
    });
}

#[test]
fn a_collection_waits_out_an_unpinning_that_would_otherwise_abort_it() {
    for is_at_limit in [false, true] {
        isolated(LIMITED, || {
            try_box(40 * MIB).unwrap();
            let _end = long_kernel();
            let trimming = (!is_at_limit).then(|| std::thread::spawn(cuheap::trim));
            // Time for the other thread to reach the driver.
            std::thread::sleep(Duration::from_millis(200));
            let pool = Pool::new(Kind::Pinned, usize::MAX).unwrap();
            let len = if is_at_limit { 50 * MIB } else { 5 * MIB };
            let grown = VecIn::<u8, _>::with_capacity_in(len, pool);
            assert_eq!(cuheap::kind_of(grown.as_ptr()), Kind::Pinned);
            trimming
                .into_iter()
                .for_each(|thread| thread.join().unwrap());
        });
    }
}

#[test]
fn a_copy_beside_an_unpinning_registers_nothing_and_still_sees_what_others_have_pinned() {
    isolated(&[("CUHEAP_SIM", "1")], || {
        let queue = Queue::open(0).unwrap();
        let on_gpu = Device::<[u8]>::zeroed(&queue, 100).unwrap();
        let unregistered = crate::on_use::long_vector(1);
        let mut plain = VecIn::new_in(Pool::new(Kind::Plain, usize::MAX).unwrap());
        plain.resize(MIB, 1u8);
        queue.context().bind_to_thread().unwrap();
        // SAFETY: the block stays allocated until the process ends.
        unsafe { sys::cuMemHostRegister_v2(plain.as_mut_ptr().cast(), MIB, 0) }
            .result()
            .unwrap();
        let plain = plain.leak();

        try_box(40 * MIB).unwrap();
        let _end = long_kernel();
        let trimming = std::thread::spawn(cuheap::trim);
        while sim::calls("cuMemHostUnregister") == 0 {
            std::thread::yield_now();
        }
        let path_of = |bytes: &[u8]| queue.path(&bytes[..100], &on_gpu).unwrap();
        assert_eq!(path_of(&unregistered), Path::Small);
        assert_eq!(path_of(plain), Path::PinnedElsewhere);
        assert!(!trimming.is_finished());
    });
}

#[test]
fn nothing_is_unpinned_for_a_request_that_would_still_not_fit() {
    isolated(LIMITED, || {
        let _live = Pinned::<[u8]>::try_uninit(40 * MIB).unwrap();
        try_box(10 * MIB).unwrap();
        let before = counters(Kind::Pinned);
        for len in [30 * MIB, 100 * MIB] {
            assert_eq!(try_box(len), Err(ErrorKind::LimitReached));
        }
        assert_eq!(counters(Kind::Pinned), before);
    });
}

#[test]
fn a_full_pool_or_a_hopeless_request_empties_no_cache() {
    isolated(&[("CUHEAP_PINNED_LIMIT", "256M")], || {
        let queue = Queue::open(0).unwrap();
        queue.upload(&vec![1u8; 32 * MIB]).unwrap();
        queue.synchronize().unwrap();
        let staging = counters(Kind::Pinned).live;
        assert!(staging > 0);
        let pool = Pool::new(Kind::Pinned, MIB).unwrap();
        assert!(Pinned::<[u8]>::try_uninit_in(2 * MIB, &pool).is_err());
        assert_eq!(try_box(300 * MIB), Err(ErrorKind::LimitReached));
        assert_eq!(counters(Kind::Pinned).live, staging);
        assert_eq!(Pinned::<[u8]>::uninit(256 * MIB).kind(), Kind::Pinned);
    });
}

#[test]
fn a_try_call_does_not_wait_for_the_work_of_a_dropped_box() {
    isolated(LIMITED, || {
        let (queue, pool) = (
            Queue::open(0).unwrap(),
            Pool::new(Kind::Pinned, 40 * MIB).unwrap(),
        );
        let in_pool = || Pinned::<[u8]>::try_zeroed_in(40 * MIB, &pool);
        let mut on_gpu = cuheap::Device::<[u8]>::zeroed(&queue, 40 * MIB).unwrap();
        let source = in_pool().unwrap();
        kernels::stall(queue.stream(), Duration::from_secs(2));
        let end = queue.stream().record_event(None).unwrap();
        drop(queue.upload_async(source, &mut on_gpu).unwrap());
        assert!(in_pool().is_err() && try_box(40 * MIB).is_err() && !end.is_complete());
    });
}

#[test]
fn dropping_a_buffer_that_is_pinned_in_place_does_not_wait_for_a_kernel() {
    isolated(&[], || {
        let shared: Arc<[u8]> = vec![1; MIB].into();
        let pinned = PinnedInPlace::read_only(shared.clone()).unwrap();
        let end = long_kernel();
        drop(pinned);
        drop(PinnedInPlace::read_only(shared.clone()).unwrap());
        assert!(!end.is_complete() && Arc::strong_count(&shared) == 2);
        cuheap::trim();
        assert_eq!(Arc::strong_count(&shared), 1);
    });
}
