//! The model, under each setting that changes how copies are made.

use std::ops::Range;

use cuheap::Setting;

use crate::common::*;
use crate::model;

#[track_caller]
fn play(variables: &[(&str, &str)], seeds: Range<u64>, size: usize) {
    alone_with(variables, || {
        // A value that is refused leaves the default, and the test would pass on that.
        let from_environment = |setting: &Setting| setting.origin == cuheap::Origin::Environment;
        let taken = cuheap::settings()
            .list()
            .into_iter()
            .filter(from_environment);
        let taken: Vec<_> = taken.map(|setting| setting.name).collect();
        for (name, _) in variables {
            assert!(taken.contains(name), "{name} was refused");
        }
        seeds.for_each(|seed| model::play(seed, size, 150))
    });
}

#[test]
fn small_buffers_on_every_sort_of_stream() {
    play(&[], 0..28, 300 * KIB);
}

#[test]
fn large_buffers() {
    play(&[], 100..scaled(104, 101), 13 * MIB);
}

#[test]
fn a_small_ring_that_wraps_around() {
    play(
        &[("CUHEAP_BUFFER_SIZE", "256K")],
        200..scaled(207, 204),
        2 * MIB + 77,
    );
}

#[test]
fn no_helper_threads() {
    play(
        &[("CUHEAP_COPY_THREADS", "0"), ("CUHEAP_BUFFER_SIZE", "4K")],
        300..303,
        MIB + 5,
    );
}

#[test]
fn many_helper_threads() {
    play(
        &[
            ("CUHEAP_COPY_THREADS", "12"),
            ("CUHEAP_BUFFER_SIZE", "300k"),
        ],
        400..402,
        2 * MIB + 5,
    );
}

#[test]
fn no_pinned_memory() {
    play(&[("CUHEAP_PINNED_LIMIT", "0")], 500..507, MIB + 5);
}

#[test]
fn little_pinned_memory() {
    play(&[("CUHEAP_PINNED_LIMIT", "4M")], 600..604, MIB + 5);
}

#[test]
fn several_threads_at_once() {
    alone_with(&[("CUHEAP_BUFFER_SIZE", "256K")], || {
        std::thread::scope(|scope| {
            for seed in 700..709 {
                scope.spawn(move || model::play(seed, MIB + 5, 60));
            }
        });
    });
}
