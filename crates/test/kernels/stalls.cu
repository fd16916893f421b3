// The closures are in src/gate.rs. Each kernel is launched with one thread.
typedef unsigned long long u64;

__device__ inline u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void cuheap_test_stall(u64 nanoseconds) {
    for (u64 start = now(); now() - start < nanoseconds;) {}
}

// The flag is host memory, so each look at it crosses the link: the thread sleeps between looks.
extern "C" __global__ void cuheap_test_gate(u64 nanoseconds, volatile unsigned* flag) {
    for (u64 start = now(); *flag == 0; __nanosleep(10000)) {
        if (now() - start >= nanoseconds) *flag = 1;
    }
}
