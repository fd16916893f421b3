//! The heap under `Heap::new()`.

#[path = "../heap_common/mod.rs"]
mod common;
mod footprint;
mod forks;
mod memory;
mod process;

cuheap_support::init!();

#[global_allocator]
static HEAP: cuheap::Heap = cuheap::Heap::new();
const DRIVER_VISIBLE: bool = false;

use common::{ALL_PINNED, MANAGED, MIB, PINNED, SIMULATOR, filled, holds_only, says, with};
use cuheap::cudarc::driver::CudaContext;
use cuheap::{Kind, kind_of};
use cuheap_support::{isolated, on_simulator, sim};

#[test]
fn a_program_that_uses_only_cudarc_stays_right_on_a_pinned_heap() {
    isolated(PINNED, || {
        let len = if on_simulator() { 2 * MIB } else { 256 * MIB };
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        for round in 1..=100 {
            let mut source = filled(len, round);
            // This registers the twin, as a queue's first copy would.
            assert_eq!(kind_of(source.as_ptr()), Kind::Pinned);
            let mut on_gpu = stream.clone_htod(&source).unwrap();
            source.fill(0);
            drop(std::hint::black_box(source));
            let mut back = stream.clone_dtoh(&on_gpu).unwrap();
            assert!(back[len - 1] == round && holds_only(&back, round));

            back.fill(!round);
            stream.memcpy_htod(&back, &mut on_gpu).unwrap();
            std::hint::black_box(&mut back).fill(0);
            stream.memcpy_dtoh(&on_gpu, &mut back).unwrap();
            assert!(back[len - 1] == !round && holds_only(&back, !round));
        }
    });
}

#[test]
fn a_twin_that_is_pinned_in_place_gives_an_address_that_the_driver_knows() {
    use cuheap::cudarc::driver::sys;
    isolated(PINNED, || {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let data = filled(3 * MIB, 7);
        let own_address = data.as_ptr();
        let mut pinned = cuheap::PinnedInPlace::new(data).unwrap();
        common::forking::forked(|| true, || ());
        stream.context().bind_to_thread().unwrap();
        let (start, mut on_gpu) = (pinned.as_mut_ptr(), 0);
        // SAFETY: the address is valid for 3 MiB, and the fill is waited for.
        unsafe {
            let found = sys::cuMemHostGetDevicePointer_v2(&mut on_gpu, start.cast(), 0);
            assert_eq!((found.result(), on_gpu), (Ok(()), start as u64));
            sys::cuMemsetD8Async(on_gpu, 9, 3 * MIB, stream.cu_stream())
                .result()
                .unwrap();
        }
        stream.synchronize().unwrap();
        let data = pinned.into_inner();
        assert!(data.as_ptr() == own_address && holds_only(&data, 9));
    });
}

#[test]
fn the_heap_never_calls_the_driver() {
    isolated(
        &with(ALL_PINNED, &[SIMULATOR, ("CUHEAP_RESERVE", "8M")]),
        || {
            let blocks = [1, MIB, 50 * MIB].map(|len| filled(len, 1));
            assert_eq!(
                cuheap::lookup(blocks[2].as_ptr()).unwrap().kind(),
                Kind::Pinned
            );
            drop(blocks);
            cuheap::trim();
            assert_eq!(sim::total_calls(), 0);
        },
    );
}

#[test]
fn a_managed_policy_points_to_the_other_constructor() {
    says(MANAGED, &["Heap::driver_visible()"], || {
        assert_eq!(kind_of(filled(MIB, 1).as_ptr()), Kind::Plain);
    });
}

#[test]
fn a_small_file_size_limit_gives_plain_memory() {
    says(PINNED, &["ftruncate"], || {
        let limit = libc::rlimit {
            rlim_cur: 4096,
            rlim_max: 4096,
        };
        // SAFETY: `limit` is valid for reading.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        assert_eq!(kind_of(filled(10 * MIB, 1).as_ptr()), Kind::Plain);
    });
}
