// The host forms are in src/kernels/ordering.rs.
#include "grid.cuh"

KERNEL accumulate_u32(u64 n, const u32* x, u32* y) {
    FOR_EACH(i, n) y[i] += x[i];
}
