//! cudarc's copies take any `&[T]` for pageable, and wait for nothing else. So no safe reference may
//! point at memory that the driver knows as pinned.

use std::sync::Arc;

use allocator_api2::alloc::Allocator;
use cudarc::driver::CudaStream;
use cuheap::{Kind, Pinned, PinnedAlloc, Pool};
use cuheap_support::kernels::stall;

use crate::common::*;
use crate::setup::*;

const LEN: usize = 64 * KIB;

/// Stands for a library that knows only slices and cudarc.
fn copies_end_with_their_calls(stream: &Arc<CudaStream>, words: &mut [u32]) {
    let mut on_gpu = stream.clone_htod(&vec![7; words.len()]).unwrap();
    stall(stream, 5 * BRIEF);
    stream.memcpy_dtoh(&on_gpu, words).unwrap();
    assert_all(words, 7);

    words.fill(1);
    stall(stream, 5 * BRIEF);
    stream.memcpy_htod(words, &mut on_gpu).unwrap();
    words.fill(2);
    assert_all(&stream.clone_dtoh(&on_gpu).unwrap(), 1);
}

fn zeros_in<A: Allocator>(allocator: A) -> allocator_api2::vec::Vec<u32, A> {
    let mut words = allocator_api2::vec::Vec::new_in(allocator);
    words.resize(LEN, 0);
    words
}

#[test]
fn a_pinned_box_its_views_and_its_pieces_pass_as_plain_slices() {
    opened_beside_default(|_, stream| {
        let mut pinned = Pinned::<[u32]>::try_zeroed(LEN).unwrap();
        copies_end_with_their_calls(&stream, &mut pinned);
        copies_end_with_their_calls(&stream, &mut pinned.view_mut(100..900));
        copies_end_with_their_calls(&stream, &mut pinned.split(LEN / 2).1);
        copies_end_with_their_calls(&stream, &mut *Pinned::try_new([0; 4]).unwrap());
    });
}

#[test]
fn vectors_of_the_pinned_allocators_pass_as_plain_slices() {
    opened_beside_default(|_, stream| {
        let pool = Pool::new(Kind::Pinned, 16 * MIB).unwrap();
        copies_end_with_their_calls(&stream, &mut zeros_in(PinnedAlloc));
        copies_end_with_their_calls(&stream, &mut zeros_in(pool.clone()));
        let mut boxed = Pinned::<[u32]>::try_zeroed_in(LEN, &pool).unwrap();
        copies_end_with_their_calls(&stream, &mut boxed);
    });
}

#[test]
fn a_download_into_a_dropped_box_does_not_land_in_the_next() {
    opened_beside_default(|_, stream| {
        let on_gpu = stream.clone_htod(&vec![7u32; LEN]).unwrap();
        let mut pinned = Pinned::<[u32]>::try_zeroed(LEN).unwrap();
        stall(&stream, 5 * BRIEF);
        stream.memcpy_dtoh(&on_gpu, &mut pinned[..]).unwrap();
        drop(pinned);
        let next = Pinned::<[u32]>::zeroed(LEN);
        stream.synchronize().unwrap();
        assert_all(&next, 0);
    });
}

#[test]
fn a_kernel_reaches_a_pinned_box_by_the_boxs_own_pointer() {
    opened_beside_default(|_, stream| {
        let mut pinned = Pinned::<[u32]>::try_zeroed(LEN).unwrap();
        let address = pinned.as_mut_ptr() as u64;
        add_by_builder!(stream, LEN, 3, &address);
        stream.synchronize().unwrap();
        assert_all(&pinned, 3);
    });
}
