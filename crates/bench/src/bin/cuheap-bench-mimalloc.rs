//! The worker on mimalloc.

cuheap_support::init!();

#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::Mimalloc)
}
