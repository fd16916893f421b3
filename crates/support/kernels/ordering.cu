// The host forms are in src/kernels/ordering.rs.
#include "grid.cuh"

KERNEL accumulate_u32(u64 n, const u32* x, u32* y) {
    FOR_EACH(i, n) y[i] += x[i];
}

// The flag is host memory, so each look at it crosses the link: the thread sleeps between looks.
KERNEL wait_for_flag(u64 nanoseconds, volatile u32* flag) {
    if (thread_in_grid() != 0) return;
    for (u64 start = now(); *flag == 0; __nanosleep(10000)) {
        if (now() - start >= nanoseconds) *flag = 1;
    }
}
