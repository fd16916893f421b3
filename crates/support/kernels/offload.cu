// The host forms are in src/kernels/offload.rs.
#include "grid.cuh"

// The first block does all the work, so that `out` need not be zeroed.
KERNEL sum_powers_i32(u64 n, u32 power, const int* data, u64* out) {
    __shared__ u64 total;
    if (block_in_grid() != 0) return;
    if (thread_in_block() == 0) total = 0;
    __syncthreads();
#pragma unroll 1
    for (u64 i = thread_in_block(); i < n; i += block_threads()) {
        long long term = 1;
#pragma unroll 1
        for (u32 factor = 0; factor < power; factor++) term *= data[i];
        atomicAdd(&total, (u64)term);
    }
    __syncthreads();
    if (thread_in_block() == 0) *out = total;
}

KERNEL add_f32(u64 n, float value, float* data) {
    FOR_EACH(i, n) data[i] += value;
}

KERNEL multiply_add_f32(u64 n, const float* b, const float* c, float* a) {
    FOR_EACH(i, n) a[i] = fmaf(c[i], b[i], a[i]);
}

KERNEL jacobi_f64(u64 rows, u64 columns, const double* old, double* next) {
    FOR_EACH(i, rows * columns) {
        u64 row = i / columns, column = i % columns;
        if (row > 0 && row + 1 < rows && column > 0 && column + 1 < columns)
            next[i] = (old[i - columns] + old[i + columns] + old[i - 1] + old[i + 1]) * 0.25;
    }
}

// The size of a Rust `Vec` and the places of two of its fields, in words.
struct VecLayout {
    u64 words, pointer, len;
};

KERNEL sum_rows_f32(u64 n, VecLayout layout, const u64* rows, float* sums) {
    FOR_EACH(i, n) {
        const u64* row = rows + i * layout.words;
        const float* elements = (const float*)row[layout.pointer];
        float sum = 0;
#pragma unroll 1
        for (u64 j = 0; j < row[layout.len]; j++) sum += elements[j];
        sums[i] = sum;
    }
}
