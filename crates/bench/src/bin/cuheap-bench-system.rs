//! The worker on the system allocator.

cuheap_support::init!();

fn trim() {
    // SAFETY: it takes no pointer, and releases only free memory, under glibc's own locks.
    unsafe { libc::malloc_trim(0) };
}

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::System, trim)
}
