//! The worker on jemalloc.

cuheap_support::init!();

#[global_allocator]
static HEAP: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::Jemalloc)
}
