// The host forms are in src/kernels/solvers.rs.
#include "grid.cuh"

// It takes four elements at a time, so that it keeps the link full when `data` is host memory.
KERNEL count_and_add_u32(u64 n, u32 first, u32 value, uint4* data, u64* count) {
    __shared__ u32 in_block;
    if (thread_in_block() == 0) in_block = 0;
    __syncthreads();
    u32 matches = 0;
    FOR_EACH(i, n / 4) {
        uint4 four = data[i];
        u32 due = first + 4 * (u32)i;
        matches += (four.x == due) + (four.y == due + 1) + (four.z == due + 2) + (four.w == due + 3);
        if (value != 0) data[i] = make_uint4(four.x + value, four.y + value, four.z + value, four.w + value);
    }
    atomicAdd(&in_block, matches);
    __syncthreads();
    if (thread_in_block() == 0) atomicAdd(count, (u64)in_block);
}

KERNEL poisson_f64(u64 side, const double* x, double* y) {
    FOR_EACH(i, side * side) {
        u64 row = i / side, column = i % side;
        double above = row > 0 ? x[i - side] : 0, below = row + 1 < side ? x[i + side] : 0;
        double left = column > 0 ? x[i - 1] : 0, right = column + 1 < side ? x[i + 1] : 0;
        y[i] = fma(4.0, x[i], -(above + below + left + right));
    }
}

KERNEL axpby_f64(u64 n, double a, const double* x, double b, double* y) {
    FOR_EACH(i, n) y[i] = fma(a, x[i], b * y[i]);
}

// The order of the additions is fixed, so the result is the same under any launch shape.
KERNEL dot_f64(u64 n, const double* x, const double* y, double* out) {
    const u64 LANES = 256;
    __shared__ double sums[LANES];
    if (block_in_grid() != 0) return;
    for (u64 lane = thread_in_block(); lane < LANES; lane += block_threads()) {
        double sum = 0;
#pragma unroll 1
        for (u64 i = lane; i < n; i += LANES) sum = fma(x[i], y[i], sum);
        sums[lane] = sum;
    }
    __syncthreads();
    if (thread_in_block() != 0) return;
    double total = 0;
#pragma unroll 1
    for (u64 lane = 0; lane < LANES; lane++) total += sums[lane];
    *out = total;
}
