//! The device limit, and what happens at it.

use cuheap::{Device, ErrorKind, Kind, Unified};
use cuheap_support::sim;

use crate::common::*;

/// Elements in a mebibyte.
const M: usize = MIB / 4;

#[test]
fn it_covers_boxes_slices_and_temporaries() {
    limited("4M", |queue| {
        let device = || cuheap::stats().kind(Kind::Device);
        let (boxed, slice) = (
            Device::<[u32]>::zeroed(queue, 2 * M)?,
            queue.zeros::<u32>(2 * M)?,
        );
        assert_eq!(device().live, 4 * MIB);
        for error in [
            queue.zeros::<u32>(M).unwrap_err(),
            add(queue, &mut vec![0u32; M], M, 1).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            assert!(error.to_string().contains("CUHEAP_DEVICE_LIMIT"), "{error}");
        }
        drop(slice);
        queue.context().synchronize()?;
        assert_eq!(device().live, 2 * MIB);
        assert!(
            device().reserved >= 4 * MIB,
            "the pool keeps the slice's memory"
        );
        let slice = boxed.into_cuda_slice()?;
        let _fits = Device::<[u32]>::zeroed(queue, 2 * M)?;
        assert!(Device::<[u32]>::zeroed(queue, M).is_err());
        assert_eq!((device().live, slice.len()), (4 * MIB, 2 * M));
        Ok(())
    });
}

#[test]
fn other_memory_evicts_buffers_and_unchanged_ones_go_for_free() {
    limited("4M", |queue| {
        let (clean, mut dirty) = (
            Unified::from(counting(0..2 * M)),
            Unified::<[u32]>::zeroed(2 * M),
        );
        accumulate(queue, &clean, &mut dirty, 2 * M)?;
        let room = moved(|| Device::<[u32]>::zeroed(queue, 4 * M).map(drop));
        assert_eq!(
            (room.evicted.calls, room.written_back.bytes, room.resident),
            (2, 2 * MIB as u64, 0)
        );
        assert_eq!(dirty[..], clean[..]);
        assert!(cuheap::stats().to_string().contains("unified evictions: 2"));
        Ok(())
    });
}

#[test]
fn only_what_a_launch_names_must_fit() {
    limited("4M", |queue| {
        let (mut x, mut y) = (on_gpu(queue, 3 * M, 1)?, Unified::from(vec![5u32; 3 * M]));
        let error = accumulate(queue, &x, &mut y, 3 * M).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        for word in ["names 6", "at most 4", "views", file!()] {
            assert!(error.to_string().contains(word), "no {word:?} in: {error}");
        }
        // `x` is resident as a whole, which leaves no room for this much of `y`.
        accumulate(queue, &x.view(..M), &mut y.view_mut(..3 * M), M)?;
        add(queue, &mut x, 3 * M, 1)?;
        assert_eq!([x[0], y[M - 1], y[M]], [2, 6, 5]);
        Ok(())
    });
}

#[test]
fn evict_gives_the_memory_back() {
    alone(&[], |queue| {
        let data = on_gpu(queue, M, 3)?;
        let eviction = moved(|| data.evict());
        assert_eq!(
            (eviction.resident, eviction.written_back.bytes),
            (0, MIB as u64)
        );
        assert_eq!(cuheap::stats().kind(Kind::Device).live, 0);
        assert_eq!(host_moves(|| assert_eq!(data[..], [3; M])), (0, 0));
        Ok(())
    });
}

#[test]
fn a_full_card_evicts_as_the_limit_does() {
    alone(&[("CUHEAP_SIM_DEVICE_BYTES", "4194304")], |queue| {
        let mut blocks: Vec<_> = (0..6).map(|_| Unified::<[u32]>::zeroed(M)).collect();
        for _ in 0..3 {
            blocks
                .iter_mut()
                .try_for_each(|block| add(queue, block, M, 1))?;
        }
        assert!(blocks.iter().all(|block| block[..] == [3; M]));
        Ok(())
    });
}

#[test]
fn a_failed_eviction_says_so_and_loses_nothing() {
    alone(
        &[("CUHEAP_SIM", "1"), ("CUHEAP_DEVICE_LIMIT", "1M")],
        |queue| {
            let (old, mut new) = (on_gpu(queue, M, 3)?, Unified::<[u32]>::zeroed(M));
            let fault = sim::fail_nth_call_to("cuMemcpyAsync", 1, 999);
            let error = add(queue, &mut new, M, 1).unwrap_err();
            assert!(
                fault.fired().is_some() && error.to_string().contains("an eviction failed"),
                "{error}"
            );
            let fault = sim::fail_nth_call_to("cuMemcpyAsync", 1, 999);
            assert_eq!(old.try_read().unwrap_err().kind(), ErrorKind::Driver(999));
            drop(fault);
            add(queue, &mut new, M, 1)?;
            assert_eq!((&old[..], &new[..]), (&[3; M][..], &[1; M][..]));
            Ok(())
        },
    );
}
