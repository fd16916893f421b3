// What makes a kernel right under any launch shape, and the clock.
#pragma once

typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned char u8;

#define KERNEL extern "C" __global__ void

__device__ inline u64 block_threads() { return (u64)blockDim.x * blockDim.y * blockDim.z; }
__device__ inline u64 thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
__device__ inline u64 grid_blocks() { return (u64)gridDim.x * gridDim.y * gridDim.z; }
__device__ inline u64 block_in_grid() { return blockIdx.x + gridDim.x * (blockIdx.y + (u64)gridDim.y * blockIdx.z); }
__device__ inline u64 thread_in_grid() { return block_in_grid() * block_threads() + thread_in_block(); }

__device__ inline u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Visits each index below n once, spread over the whole grid.
#define FOR_EACH(i, n) \
    _Pragma("unroll 1") for (u64 i = thread_in_grid(); i < (n); i += grid_blocks() * block_threads())
