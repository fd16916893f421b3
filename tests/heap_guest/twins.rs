//! Boxes, allocators and pools are twin-mapped, and stay pinned through a fork.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use cuheap::allocator_api2::vec::Vec as VecIn;
use cuheap::cudarc::driver::CudaContext;
use cuheap::{Kind, Pinned, PinnedAlloc, Pool, Queue, Route, kind_of, lookup};
use cuheap_support::{isolated, kernels};

use crate::forking::{forked, page_survives_a_fork};
use crate::model::holds_only;
use crate::{MIB, counters};

fn visible_pool() -> Pool {
    // SAFETY: only boxes, which are twins in any pool, are given to cudarc's copies.
    unsafe { Pool::driver_visible(Kind::Pinned, usize::MAX) }.unwrap()
}

fn zeros_in<A: cuheap::allocator_api2::alloc::Allocator>(allocator: A) -> VecIn<u8, A> {
    let mut vector = VecIn::new_in(allocator);
    vector.resize(MIB, 0);
    vector
}

/// Runs `check` on a mebibyte of each safe form of pinned memory.
fn for_each_safe_form(check: impl Fn(&mut [u8])) {
    check(&mut Pinned::<[u8]>::zeroed(MIB));
    check(&mut Pinned::<[u8]>::try_zeroed_in(MIB, &visible_pool()).unwrap());
    check(&mut zeros_in(PinnedAlloc));
    check(&mut zeros_in(Pool::new(Kind::Pinned, MIB).unwrap()));
}

fn set_limit(resource: libc::__rlimit_resource_t, most: u64) {
    let limit = libc::rlimit {
        rlim_cur: most,
        rlim_max: most,
    };
    // SAFETY: `limit` is valid for reading.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

#[test]
fn cudarcs_copies_of_a_bare_slice_are_over_when_they_return() {
    isolated(&[], || {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        for_each_safe_form(|slice| {
            assert_eq!(kind_of(slice.as_ptr()), Kind::Pinned);
            slice.fill(7);
            kernels::stall(&stream, Duration::from_millis(20));
            let on_gpu = stream.clone_htod(&*slice).unwrap();
            slice.fill(0);
            kernels::stall(&stream, Duration::from_millis(20));
            stream.memcpy_dtoh(&on_gpu, slice).unwrap();
            assert!(holds_only(slice, 7));
        });
    });
}

#[test]
fn both_views_are_known_and_hold_the_same_bytes() {
    for_each_safe_form(|slice| {
        let block = lookup(&slice[999]).unwrap();
        let second = block.device_address().unwrap() as *const u8;
        assert!(block.base() == slice.as_ptr() && second != block.base());
        let again = lookup(second.wrapping_add(999)).unwrap();
        assert_eq!((again.base(), again.size()), (second, block.size()));
        assert_eq!(again.device_address(), block.device_address());
        assert_eq!(
            (again.kind(), kind_of(second)),
            (Kind::Pinned, Kind::Pinned)
        );
        std::hint::black_box(&mut *slice)[999] = 42;
        // SAFETY: the second view maps the same block, which nothing is writing.
        assert_eq!(unsafe { second.add(999).read_volatile() }, 42);
    });
}

#[test]
fn a_released_twin_is_known_by_neither_view() {
    isolated(&[], || {
        let first = zeros_in(PinnedAlloc);
        let block = lookup(first.as_ptr()).unwrap();
        drop(first);
        cuheap::trim();
        for view in [block.base(), block.device_address().unwrap() as *const u8] {
            assert_eq!((lookup(view), kind_of(view)), (None, Kind::Plain));
        }
    });
}

#[test]
fn the_driver_visible_forms_are_registered_at_their_own_address() {
    // SAFETY: nothing here is copied to a GPU.
    let alone = zeros_in(unsafe { PinnedAlloc::driver_visible() });
    let pooled = zeros_in(visible_pool());
    for start in [alone.as_ptr(), pooled.as_ptr()] {
        assert_eq!(lookup(start).unwrap().device_address(), Some(start as u64));
    }
}

#[test]
fn a_fork_leaves_the_parent_its_pinned_pages_and_gives_the_child_a_copy() {
    isolated(&[], || {
        let queue = Queue::open(0).unwrap();
        let check = |slice: &mut [u8]| {
            assert!(page_survives_a_fork(&mut slice[5000]));
            slice.fill(3);
            let in_child = || {
                let right = holds_only(slice, 3) && kind_of(slice.as_ptr()) == Kind::Plain;
                std::hint::black_box(&mut *slice).fill(4);
                right
            };
            forked(in_child, || ());
            assert!(holds_only(slice, 3));
            slice.fill(5);
            let direct = || cuheap::stats().transfers(Route::Direct).calls;
            let before = direct();
            let on_gpu = queue.upload(&*slice).unwrap();
            assert_eq!(direct(), before + 1);
            assert!(holds_only(&queue.stream().clone_dtoh(&on_gpu).unwrap(), 5));
        };
        for_each_safe_form(check);
        check(&mut zeros_in(visible_pool()));
    });
}

#[test]
fn a_child_reads_a_box_whose_download_had_finished() {
    isolated(&[], || {
        let queue = Queue::open(0).unwrap();
        let stream = queue.stream();
        let on_gpu = stream.clone_htod(&vec![7u8; MIB]).unwrap();
        let mut on_host = Pinned::<[u8]>::zeroed(MIB);
        drop(queue.copy_async(&on_gpu, &mut on_host).unwrap());
        // cuheap does not see this wait.
        stream.context().synchronize().unwrap();
        let reads = AssertUnwindSafe(|| holds_only(&on_host, 7));
        forked(|| catch_unwind(reads).unwrap_or(false), || ());
    });
}

#[test]
fn a_fork_copies_only_live_blocks() {
    isolated(&[("CUHEAP_RESERVE", "256M")], || {
        drop(Pinned::<[u8]>::from_fn(200 * MIB, |_| 1));
        let small = Pinned::<[u8]>::from_fn(100, |_| 2);
        assert_eq!(counters(Kind::Pinned).reserved, 256 * MIB);
        let statm = |field: usize| {
            let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
            pages
                .split(' ')
                .nth(field)
                .unwrap()
                .parse::<usize>()
                .unwrap()
                * 4096
        };
        // The child also inherits the private memory of a real driver.
        let (resident, private) = (|| statm(1), statm(1) - statm(2));
        forked(
            || holds_only(&small, 2) && resident() < private + 100 * MIB,
            || (),
        );
    });
}

#[test]
fn boxes_are_pinned_where_no_file_can_be_made() {
    for resource in [libc::RLIMIT_FSIZE, libc::RLIMIT_NOFILE] {
        isolated(&[], || {
            if resource == libc::RLIMIT_NOFILE && !cuheap_support::on_simulator() {
                return cuheap_support::skip("a real driver opens files of its own to pin memory");
            }
            let queue = Queue::open(0).unwrap();
            let mut on_gpu = queue.zeros(9 * MIB).unwrap();
            set_limit(resource, 0);
            let mut pinned = Pinned::<[u8]>::try_from_fn(9 * MIB, |_| 6).unwrap();
            forked(|| holds_only(&pinned, 6), || ());
            queue.copy(&pinned, &mut on_gpu).unwrap();
            pinned.fill(0);
            queue.copy(&on_gpu, &mut pinned).unwrap();
            assert!(holds_only(&pinned, 6));
            assert_eq!(cuheap::stats().transfers(Route::Direct).calls, 2);
        });
    }
}
