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

// What `read_deep` makes of a `Vec`, a slice or a buffer.
template <typename T> struct Slice {
    T* data;
    size_t len;
};

KERNEL sum_nested_f32(const Slice<Slice<float>>* rows, float* sums) {
    FOR_EACH(i, rows->len) {
        Slice<float> row = rows->data[i];
        float sum = 0;
#pragma unroll 4
        for (u64 j = 0; j < row.len; j++) sum += row.data[j];
        sums[i] = sum;
    }
}

KERNEL add_to_rows_u32(u64 n, u32 value, const Slice<u32>* rows) {
#pragma unroll 1
    for (u64 row = 0; row < n; row++) FOR_EACH(i, rows[row].len) rows[row].data[i] += value;
}

struct Patch {
    u32 steps;
    float power;
    Slice<float> cells;
};

struct Mesh {
    float dt;
    Slice<Patch> patches;
};

// A block takes a patch at a time.
KERNEL heat_patches(Mesh* mesh) {
#pragma unroll 1
    for (u64 i = block_in_grid(); i < mesh->patches.len; i += grid_blocks()) {
        Patch& patch = mesh->patches.data[i];
#pragma unroll 1
        for (u64 j = thread_in_block(); j < patch.cells.len; j += block_threads())
            patch.cells.data[j] = fmaf(patch.power, mesh->dt, patch.cells.data[j]);
        if (thread_in_block() == 0) patch.steps++;
    }
}

// It also ruins the pointers and lengths of the two inner levels.
KERNEL add_three_levels_u32(u32 value, Slice<Slice<Slice<u32>>>* planes) {
    FOR_EACH(i, planes->len) {
        Slice<Slice<u32>>& plane = planes->data[i];
#pragma unroll 1
        for (u64 j = 0; j < plane.len; j++) {
            Slice<u32>& row = plane.data[j];
#pragma unroll 1
            for (u64 k = 0; k < row.len; k++) row.data[k] += value;
            row = {(u32*)8, ~0ull};
        }
        plane = {(Slice<u32>*)8, ~0ull};
    }
}

struct Inner {
    u32 word;
    u8 byte;
};

struct Padded {
    u8 first;
    double wide;
    unsigned short half;
    Inner inner[2];
    u8 after;
    Slice<u8> bytes;
    float4 vector;
    Slice<float4> vectors;
    u64* boxed;
    u8 last;
};

// The host form has these offsets written out.
#define AT(field, offset) static_assert(offsetof(Padded, field) == offset, #field);
AT(first, 0) AT(wide, 8) AT(half, 16) AT(inner, 20) AT(after, 36) AT(bytes, 40) AT(vector, 64)
AT(vectors, 80) AT(boxed, 96) AT(last, 104)
static_assert(sizeof(Inner) == 8 && sizeof(Padded) == 112, "sizes");

__device__ inline float4 incremented(float4 v) { return {v.x + 1, v.y + 1, v.z + 1, v.w + 1}; }

// Adds 1 to every number; to `half`, as bits. A `float4` is loaded whole, which traps if it is misaligned.
KERNEL increment_padded(Slice<Padded>* all) {
    FOR_EACH(i, all->len) {
        Padded& it = all->data[i];
        it.first++, it.wide++, it.half++, it.after++, it.last++, ++*it.boxed;
        for (Inner& inner : it.inner) inner.word++, inner.byte++;
        it.vector = incremented(it.vector);
#pragma unroll 1
        for (u64 j = 0; j < it.bytes.len; j++) it.bytes.data[j]++;
#pragma unroll 1
        for (u64 j = 0; j < it.vectors.len; j++) it.vectors.data[j] = incremented(it.vectors.data[j]);
    }
}
