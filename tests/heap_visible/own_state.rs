//! Under the managed policy, the program's blocks are managed and cuheap's own state is not.

use std::io::Write;

use cuheap::cudarc::driver::{CudaContext, LaunchConfig};
use cuheap::{Device, Kind, Pinned, PinnedInPlace, Pool, Queue, Unified, clause};
use cuheap::{kind_of, plain_scope};
use cuheap_support::{isolated, kernels};

use crate::common::{MANAGED, MIB, SIMULATOR, counters, filled, with};

#[track_caller]
fn unmanaged<R>(make: impl FnOnce() -> R) -> R {
    let before = counters(Kind::Managed).live;
    let made = make();
    assert_eq!(counters(Kind::Managed).live, before);
    made
}

#[test]
fn nothing_that_cuheap_keeps_is_managed() {
    isolated(&with(MANAGED, &[SIMULATOR]), || {
        // The harness's main thread allocates too, until it sleeps to wait for this test.
        while !std::fs::read_to_string("/proc/self/stat")
            .unwrap()
            .contains(") S ")
        {
            std::thread::yield_now();
        }
        let plain = |len| plain_scope(|| filled(len, 1));
        let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
        let _wrapped = unmanaged(|| Queue::from(&theirs));
        let queue = unmanaged(|| Queue::open(0).unwrap());
        let other = unmanaged(|| queue.sibling().unwrap());
        for len in [100, 9 * MIB] {
            let slice = unmanaged(|| queue.upload(&plain(len)).unwrap());
            let mut boxed = unmanaged(|| Device::<[u8]>::zeroed(&queue, len).unwrap());
            unmanaged(|| other.copy(&slice, &mut boxed).unwrap());
            let _halves = unmanaged(|| queue.download_pinned(&boxed).unwrap().split(50));
            let transfer = unmanaged(|| other.download_async(&boxed, plain(len)).unwrap());
            unmanaged(|| transfer.wait().unwrap());
        }
        let pool = unmanaged(|| Pool::new(Kind::Pinned, MIB).unwrap());
        let _pooled = unmanaged(|| Pinned::<[u8]>::try_zeroed_in(100, &pool).unwrap());
        let _in_place = unmanaged(|| PinnedInPlace::new(plain(MIB)).unwrap());

        let (mapped, kernel) = (plain(MIB), kernels::load(queue.context(), "add_u32"));
        unmanaged(|| queue.enter(clause::copy_in(&mapped)).unwrap());
        let mut data = unmanaged(|| Unified::<[u32]>::from(plain_scope(|| vec![1; 256])));
        unmanaged(|| {
            let mut launch = queue.launch(&kernel);
            launch.arg(256u64).arg(2u32).read_write(&mut data);
            // SAFETY: the arguments are the kernel's.
            unsafe { launch.run(LaunchConfig::for_num_elems(256)) }.unwrap();
        });
        unmanaged(|| data[7] += 1);
        assert_eq!(data[7], 4);
    });
}

#[test]
fn what_a_call_allocates_for_the_program_is_managed() {
    isolated(&with(MANAGED, &[SIMULATOR]), || {
        let queue = Queue::open(0).unwrap();
        let mut on_gpu = queue.upload(&filled(100, 1)).unwrap();
        let back = queue.download(&on_gpu).unwrap();
        assert_eq!(kind_of(back.as_ptr()), Kind::Managed);
        let in_region = queue.region(clause::copy_in(&back), |_| Ok(filled(100, 1)));
        assert_eq!(kind_of(in_region.unwrap().as_ptr()), Kind::Managed);

        let (mut file, mut steps) = (tempfile::tempfile().unwrap(), Vec::new());
        file.write_all(&back).unwrap();
        let mut load = queue.load_file(&file);
        load.range(0, &mut on_gpu);
        load.run_with_progress(|done, _| steps.push(done)).unwrap();
        assert_eq!(kind_of(steps.as_ptr()), Kind::Managed);
    });
}
