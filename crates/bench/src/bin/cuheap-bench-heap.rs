//! The worker on `Heap::new()`.

cuheap_support::init!();

#[global_allocator]
static HEAP: cuheap::Heap = cuheap::Heap::new();

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::Heap, cuheap::trim)
}
