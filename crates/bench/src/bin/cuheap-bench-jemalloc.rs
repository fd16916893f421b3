//! The worker on jemalloc.

use std::ptr::null_mut;

cuheap_support::init!();

#[global_allocator]
static HEAP: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn trim() {
    // 4096 is `MALLCTL_ARENAS_ALL`.
    for command in [c"thread.tcache.flush", c"arena.4096.purge"] {
        // SAFETY: the name is a C string, and neither command reads or writes a value.
        let status = unsafe {
            tikv_jemalloc_sys::mallctl(command.as_ptr(), null_mut(), null_mut(), null_mut(), 0)
        };
        assert_eq!(status, 0, "jemalloc refused {command:?}");
    }
}

fn main() -> std::process::ExitCode {
    cuheap_bench::work(cuheap_bench::Allocator::Jemalloc, trim)
}
