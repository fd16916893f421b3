//! The worker on `Heap::driver_visible()`.

cuheap_support::init!();

#[global_allocator]
// SAFETY: the benchmarks wait for each copy that they queue, and add no stream callbacks.
static HEAP: cuheap::Heap = unsafe { cuheap::Heap::driver_visible() };

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::Visible, cuheap::trim)
}
