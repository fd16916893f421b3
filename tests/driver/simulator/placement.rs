//! Where managed pages are, and what moves them.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, PushKernelArg, sys};
use cuheap_support::sim::Place::{Gpu, Host};
use cuheap_support::sim::{self, Migrations, Place};
use cuheap_support::{Gate, kernels};

use super::managed::managed;
use super::simulated;
use crate::common::*;

const CPU: i32 = -1;
const SET_READ_MOSTLY: u32 = 1;
const UNSET_READ_MOSTLY: u32 = 2;
const SET_PREFERRED: u32 = 3;
const SET_ACCESSED_BY: u32 = 5;
const ALL: usize = 8 * PAGE;

/// Eight whole managed pages, and a stream that uses them.
struct Rig {
    stream: Arc<CudaStream>,
    start: u64,
}

impl Rig {
    fn new() -> Self {
        let stream = new_stream();
        let start = managed(ALL + PAGE).next_multiple_of(PAGE as u64);
        Self { stream, start }
    }

    fn page(&self, index: usize) -> u64 {
        self.start + (index * PAGE) as u64
    }

    fn places(&self) -> Vec<Place> {
        sim::places(self.start as *const u8, ALL)
    }

    fn advise(&self, advice: u32, device: i32) {
        let advise: extern "C" fn(u64, usize, u32, i32) -> u32 = symbol("cuMemAdvise").unwrap();
        assert_eq!(advise(self.start, ALL, advice, device), 0);
    }

    fn prefetch(&self, address: u64, bytes: usize, device: i32) {
        let prefetch: extern "C" fn(u64, usize, i32, sys::CUstream) -> u32 =
            symbol("cuMemPrefetchAsync").unwrap();
        assert_eq!(prefetch(address, bytes, device, self.stream.cu_stream()), 0);
    }

    fn write_in_kernel(&self) {
        add(&self.stream, ALL as u64 / 4, 1, self.start);
    }

    fn read_in_kernel(&self) {
        let kernel = kernels::load(self.stream.context(), "checksum_u8");
        let mut sum = self.stream.alloc_zeros::<u64>(1).unwrap();
        let mut launch = self.stream.launch_builder(&kernel);
        launch.arg(&(ALL as u64)).arg(&self.start).arg(&mut sum);
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.launch(cudarc::driver::LaunchConfig::for_num_elems(1)) }.unwrap();
    }

    /// The migrations that `work` causes: their count, and the pages that go up, go down and fault.
    fn moved(&self, work: impl FnOnce()) -> (usize, [usize; 3]) {
        let Migrations {
            count,
            bytes_to_gpus,
            bytes_to_host,
            faulted_bytes,
        } = sim::migrations_during(|| {
            work();
            self.stream.synchronize().unwrap();
        });
        (
            count,
            [bytes_to_gpus, bytes_to_host, faulted_bytes].map(|bytes| bytes / PAGE),
        )
    }
}

const NOTHING: (usize, [usize; 3]) = (0, [0; 3]);

#[test]
fn a_prefetch_moves_whole_pages_in_its_turn_and_only_once() {
    simulated(&[], || {
        let rig = Rig::new();
        let moved = rig.moved(|| {
            let _gate = Gate::on(&rig.stream);
            rig.prefetch(rig.page(2) - 1, 2, 0);
            assert_eq!(rig.places(), [Host]);
        });
        assert_eq!((moved, rig.places()), ((1, [2, 0, 0]), vec![Host, Gpu(0)]));
        assert_eq!(sim::bytes_in(Gpu(0), (rig.page(1) - 5) as *const u8, 12), 7);
        assert_eq!(
            rig.moved(|| rig.prefetch(rig.start, ALL, 0)),
            (2, [6, 0, 0])
        );
        assert_eq!(rig.moved(|| rig.write_in_kernel()), NOTHING);
        assert_eq!(
            rig.moved(|| rig.prefetch(rig.start, ALL, CPU)),
            (1, [0, 8, 0])
        );
    });
}

#[test]
fn kernels_and_the_host_fault_in_what_they_touch() {
    simulated(&[], || {
        let rig = Rig::new();
        assert_eq!(
            rig.moved(|| add(&rig.stream, 1, 1, rig.page(3))),
            (1, [1, 0, 1])
        );
        assert_eq!(rig.moved(|| rig.read_in_kernel()), (2, [7, 0, 7]));
        assert_eq!(rig.places(), [Gpu(0)]);
        assert_eq!(
            rig.moved(|| sim::note_host_read(rig.start as *const u8, 1)),
            (1, [0, 1, 1])
        );
    });
}

#[test]
fn a_copy_uses_pages_from_the_side_that_its_call_names() {
    simulated(&[], || {
        let rig = Rig::new();
        let on_gpu = rig.stream.alloc_zeros::<u8>(ALL).unwrap();
        let (device, start, raw) = (address(&on_gpu), rig.start, rig.stream.cu_stream());
        let as_host = || call!(cuMemcpyHtoDAsync_v2(device, start as _, ALL, raw));
        let as_either = || call!(cuMemcpyAsync(device, start, ALL, raw));
        assert_eq!(rig.moved(as_host), NOTHING);
        assert_eq!(rig.moved(as_either), (1, [8, 0, 8]));
        assert_eq!(rig.moved(as_host), (1, [0, 8, 8]));
        assert_eq!(
            rig.moved(|| call!(cuMemsetD8Async(start, 0, 1, raw))),
            (1, [1, 0, 1])
        );
        rig.advise(SET_PREFERRED, CPU);
        assert_eq!(rig.moved(as_either), (1, [0, 1, 1]));
    });
}

#[test]
fn mostly_read_pages_are_in_many_places_until_a_write() {
    simulated(&[("CUHEAP_SIM_GPUS", "2")], || {
        let rig = Rig::new();
        rig.advise(SET_READ_MOSTLY, 0);
        assert_eq!(rig.moved(|| rig.read_in_kernel()), (1, [8, 0, 8]));
        assert_eq!(
            rig.moved(|| rig.prefetch(rig.start, ALL, 1)),
            (1, [8, 0, 0])
        );
        assert_eq!(rig.places(), [Host, Gpu(0), Gpu(1)]);
        assert_eq!(
            (rig.moved(|| rig.write_in_kernel()), rig.places()),
            (NOTHING, vec![Gpu(0)])
        );
        sim::note_host_read(rig.start as *const u8, ALL);
        sim::note_host_write(rig.start as *const u8, 1);
        assert_eq!(sim::bytes_in(Gpu(0), rig.start as *const u8, ALL), 7 * PAGE);

        rig.moved(|| rig.prefetch(rig.start, ALL, 1));
        rig.advise(SET_PREFERRED, 1);
        assert_eq!(
            (rig.moved(|| rig.advise(UNSET_READ_MOSTLY, 0)), rig.places()),
            (NOTHING, vec![Gpu(1)])
        );
    });
}

#[test]
fn advice_moves_nothing_and_can_keep_a_kernel_from_moving_pages() {
    for (advice, device) in [(SET_PREFERRED, CPU), (SET_ACCESSED_BY, 0)] {
        simulated(&[], || {
            let rig = Rig::new();
            rig.advise(advice, device);
            assert_eq!(
                (rig.moved(|| rig.write_in_kernel()), rig.places()),
                (NOTHING, vec![Host])
            );
            let advice = sim::advice_over((rig.start - 1) as *const u8, ALL);
            assert!(advice.len() == 2 && advice[0] == sim::Advice::default());

            assert_eq!(rig.moved(|| rig.advise(SET_PREFERRED, 0)), NOTHING);
            assert_eq!(rig.moved(|| rig.write_in_kernel()), (1, [8, 0, 8]));
        });
    }
}

#[test]
fn pages_stay_on_their_preferred_gpu_only_if_the_other_can_map_them() {
    for (peers, place) in [("1", Gpu(1)), ("0", Gpu(0))] {
        simulated(
            &[("CUHEAP_SIM_GPUS", "2"), ("CUHEAP_SIM_PEERS", peers)],
            || {
                let (_second, rig) = (CudaContext::new(1).unwrap(), Rig::new());
                rig.advise(SET_PREFERRED, 1);
                rig.prefetch(rig.start, ALL, 1);
                rig.moved(|| rig.write_in_kernel());
                assert_eq!(rig.places(), [place]);
            },
        );
    }
}
