//! The worker on the system allocator.

cuheap_support::init!();

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::System)
}
