//! What bad input and a lacking machine are answered with.

use cuheap::{Device, ErrorKind, Kind, Managed, Pinned, Placement, Queue};
use cuheap_support::sim;

use crate::common::*;

#[test]
fn mismatched_lengths_name_both_and_change_nothing() {
    let queue = queue();
    let mut on_gpu = queue.upload(&[7u32; 10]).unwrap();
    let mut host = vec![1u32; 12];
    let mismatch = |result| assert_error::<(), _>(result, ErrorKind::LengthMismatch, &["10", "12"]);
    mismatch(queue.copy(&host, &mut on_gpu));
    mismatch(queue.copy(&on_gpu, &mut host));
    mismatch(queue.copy_bytes(&[0; 48], &mut on_gpu));
    mismatch(queue.path(&host, &on_gpu).map(drop));
    mismatch(
        queue
            .copy_async(&Pinned::from(&host[..]), &mut on_gpu)
            .map(drop),
    );
    mismatch(queue.scope(|scope| scope.upload(&host, &mut on_gpu).map(drop)));

    let failed = queue.upload_async(host, &mut on_gpu).unwrap_err();
    mismatch(Err(failed.error));
    let failed = queue.download_async(&on_gpu, failed.buffer).unwrap_err();
    mismatch(Err(failed.error));
    assert_eq!(failed.buffer, [1; 12]);
    assert_eq!(queue.download(&on_gpu).unwrap(), [7; 10]);
}

#[test]
fn bytes_must_make_whole_elements() {
    assert_error(
        queue().upload_bytes::<f64>(&[0; 13]),
        ErrorKind::LengthMismatch,
        &["13 bytes", "8-byte"],
    );
}

#[test]
fn a_missing_gpu_is_named() {
    for ordinal in [99, 1 << 32, usize::MAX] {
        let words = [&format!("no GPU {ordinal}"), "CUDA_VISIBLE_DEVICES"];
        assert_error(Queue::open(ordinal), ErrorKind::NoDevice, &words);
    }
}

#[test]
fn without_a_gpu_queues_fail_and_boxes_are_plain() {
    for (variable, kind, word) in [
        (("CUHEAP_SIM", "none"), ErrorKind::NoDriver, "driver"),
        (("CUHEAP_SIM_HIDE", "*"), ErrorKind::NoDriver, "lacks"),
        (("CUHEAP_SIM_GPUS", "0"), ErrorKind::NoDevice, "no GPU"),
    ] {
        cuheap_support::isolated(&[variable], || {
            if variable.1 == "none" && Queue::open(0).is_ok() {
                return cuheap_support::skip("this machine has a driver");
            }
            assert_error(Queue::open(0), kind, &[word]);
            assert_error(Pinned::try_new(1), kind, &[word]);
            // SAFETY: cudarc's copies are given no bare slice of it.
            assert_error(unsafe { Managed::try_new(1) }, kind, &[word]);
            // SAFETY: cudarc's copies are given no bare slice of it.
            let (pinned, managed) = (Pinned::new(1), unsafe { Managed::new(2) });
            assert_eq!((pinned.kind(), managed.kind()), (Kind::Plain, Kind::Plain));
            assert_eq!(*pinned + *managed, 3);
        });
    }
}

#[test]
fn a_reached_limit_names_its_variable_and_the_fallback_copies_rightly() {
    alone_with(
        &[("CUHEAP_PINNED_LIMIT", "8M"), ("CUHEAP_MANAGED_LIMIT", "0")],
        || {
            let limit = ErrorKind::LimitReached;
            assert_error(
                Pinned::<[u8]>::try_zeroed(9 * MIB),
                limit,
                &["CUHEAP_PINNED_LIMIT", "8"],
            );
            // SAFETY: cudarc's copies are given no bare slice of it.
            assert_error(
                unsafe { Managed::try_new(1) },
                limit,
                &["CUHEAP_MANAGED_LIMIT"],
            );

            let (queue, plain) = (queue(), Pinned::from(vec![5u8; 9 * MIB]));
            assert_eq!(plain.kind(), Kind::Plain);
            assert_all(
                &queue
                    .download_pinned(&queue.upload(&plain).unwrap())
                    .unwrap(),
                5,
            );
        },
    );
}

#[test]
fn impossible_sizes_are_refused_and_the_queue_goes_on() {
    alone(|queue| {
        let invalid = ErrorKind::InvalidArgument;
        assert_error(queue.zeros::<u64>(usize::MAX / 4), invalid, &["overflow"]);
        assert_error(
            Device::<[u64]>::zeroed(&queue, usize::MAX),
            invalid,
            &["overflow"],
        );
        assert_error(
            Pinned::<[u64]>::try_zeroed(usize::MAX / 4),
            invalid,
            &["overflow"],
        );
        assert_error(
            Pinned::try_new_in(1, Placement::aligned(48)),
            invalid,
            &["48", "power of two"],
        );
        let too_much = Device::<[u8]>::unwritten(&queue, 1 << 42);
        assert_error(
            too_much,
            ErrorKind::OutOfMemory,
            &["GPU 0", "4398046511104"],
        );
        assert_eq!(Device::new(&queue, 5).unwrap().get(&queue).unwrap(), 5);
    });
}

#[test]
fn a_full_gpu_first_takes_back_what_dropped_boxes_hold() {
    alone_with(&[("CUHEAP_SIM", "1")], || {
        sim::set_device_bytes(100 * MIB);
        let home = queue();
        let other = home.sibling().unwrap();
        let first = Device::<[u8]>::unwritten(&home, 64 * MIB).unwrap();
        stall(&other, 10 * BRIEF);
        let _reading = other.download_async(&first.view(..8), vec![0; 8]).unwrap();
        drop(first);
        Device::<[u8]>::unwritten(&home, 64 * MIB).unwrap();
    });
}

#[test]
fn the_programs_own_errors_pass_through_a_scope_and_a_region() {
    #[derive(Debug, PartialEq)]
    enum Own {
        Cancelled,
        Gpu(ErrorKind),
    }
    impl From<cuheap::Error> for Own {
        fn from(error: cuheap::Error) -> Self {
            Self::Gpu(error.kind())
        }
    }
    let queue = queue();
    let (on_gpu, mut host) = (queue.upload(&[7u32; 10]).unwrap(), [0u32; 10]);
    stall(&queue, BRIEF);
    let cancelled = queue.scope_with(|scope| {
        scope.download(&on_gpu, &mut host)?;
        Err::<(), _>(Own::Cancelled)
    });
    assert_eq!((cancelled, host), (Err(Own::Cancelled), [7; 10]));
    let mismatched = queue.region_with(cuheap::clause::copy(&mut host), |host| {
        Ok::<_, Own>(queue.copy(&on_gpu, &mut host[..3])?)
    });
    assert_eq!(mismatched, Err(Own::Gpu(ErrorKind::LengthMismatch)));

    let unread = queue.region(cuheap::clause::copy_in(&host), |_| Ok(std::fs::read("")?));
    let not_found = ErrorKind::Io(std::io::ErrorKind::NotFound);
    assert_eq!(unread.unwrap_err().kind(), not_found);
}
