// The host forms are in src/kernels/basic.rs.
#include "grid.cuh"

__device__ inline void wait(u64 nanoseconds) {
    for (u64 start = now(); now() - start < nanoseconds;) {}
}

KERNEL saxpy(u64 n, float a, const float* x, float* y) {
    FOR_EACH(i, n) y[i] = fmaf(a, x[i], y[i]);
}

KERNEL spin(u64 nanoseconds) {
    if (thread_in_grid() == 0) wait(nanoseconds);
}

KERNEL fill_u32(u64 n, u32 value, u32* out) {
    FOR_EACH(i, n) out[i] = value;
}

KERNEL add_u32(u64 n, u32 value, u32* data) {
    FOR_EACH(i, n) data[i] += value;
}

// The first block does all the work, so that the wait is not repeated for each wave of blocks.
KERNEL slow_add_u32(u64 nanoseconds, u64 n, u32 value, u32* data) {
    if (block_in_grid() != 0) return;
    wait(nanoseconds);
#pragma unroll 1
    for (u64 i = thread_in_block(); i < n; i += block_threads()) data[i] += value;
}

// The first block does all the work, so that `out` need not be zeroed and may be host memory.
KERNEL checksum_u8(u64 n, const u8* data, u64* out) {
    __shared__ u64 total;
    if (block_in_grid() != 0) return;
    if (thread_in_block() == 0) total = 0;
    __syncthreads();
    u64 sum = 0;
#pragma unroll 4
    for (u64 i = thread_in_block(); i < n; i += block_threads()) {
        u64 mixed = (i + 1) * 0x9E3779B97F4A7C15ull;
        sum += ((mixed ^ (mixed >> 32)) | 1) * (data[i] + 1ull);
    }
    atomicAdd(&total, sum);
    __syncthreads();
    if (thread_in_block() == 0) *out = total;
}
