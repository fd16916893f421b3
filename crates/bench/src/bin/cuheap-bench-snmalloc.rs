//! The worker on snmalloc.

cuheap_support::init!();

#[global_allocator]
static HEAP: snmalloc_rs::SnMalloc = snmalloc_rs::SnMalloc;

/// snmalloc has no such call.
fn trim() {}

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::Snmalloc, trim)
}
