//! The calls that take nanoseconds, for comparing one revision with another. The comparisons with
//! peers are in `crates/bench`.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion};
use cuheap::{Heap, Pinned};

cuheap_support::init!();

#[global_allocator]
static HEAP: Heap = Heap::new();

fn main() {
    let mut criterion = Criterion::default().configure_from_args();

    let bytes = vec![0u8; 1000];
    let interior = &raw const bytes[500];
    assert!(cuheap::lookup(interior).is_some());
    criterion.bench_function("lookup", |bencher| {
        bencher.iter(|| cuheap::lookup(black_box(interior)))
    });

    for size in [16, 256, 4096] {
        criterion.bench_with_input(
            BenchmarkId::new("heap pair", size),
            &size,
            |bencher, &size| bencher.iter(|| Vec::<u8>::with_capacity(black_box(size))),
        );
    }
    for size in [4 << 10, 1 << 20, 16 << 20] {
        criterion.bench_with_input(
            BenchmarkId::new("Pinned pair", size),
            &size,
            |bencher, &size| {
                bencher
                    .iter(|| Pinned::<[u8]>::try_uninit(black_box(size)).expect("it can be pinned"))
            },
        );
    }
    criterion.final_summary();
}
