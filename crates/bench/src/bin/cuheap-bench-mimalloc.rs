//! The worker on mimalloc.

cuheap_support::init!();

#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn trim() {
    unsafe extern "C" {
        fn mi_collect(force: bool);
    }
    // SAFETY: this is its signature in mimalloc.h, and it releases only free memory.
    unsafe { mi_collect(true) };
}

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::Mimalloc, trim)
}
