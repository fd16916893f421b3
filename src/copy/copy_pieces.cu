// Many small copies within the GPU, as one launch. scripts/build-ptx makes copy_pieces.ptx from this file.

typedef unsigned long long u64;

struct Piece {
    u64 src, dst, len;
};

enum { THREADS = 256, VECTOR = 16, TILE = THREADS * VECTOR };

// Block i copies table[i]. Each tile passes through shared memory, so that both sides use aligned
// 16-byte accesses whatever their offsets are: narrow accesses waste bandwidth.
extern "C" __global__ void __launch_bounds__(THREADS) cuheap_copy_pieces(const Piece* table) {
    __shared__ Piece piece;
    __shared__ uint4 vectors[THREADS + 1];
    unsigned char* bytes = (unsigned char*)vectors;
    if (threadIdx.x < 3) ((u64*)&piece)[threadIdx.x] = ((const u64*)(table + blockIdx.x))[threadIdx.x];
    __syncthreads();

    for (u64 done = 0; done < piece.len; done += TILE) {
        const u64 src = piece.src + done, dst = piece.dst + done;
        const int len = piece.len - done < TILE ? piece.len - done : TILE;
        const int src_skew = src % VECTOR, dst_skew = dst % VECTOR;

        // `at` is the offset of an aligned vector in the tile; the first may start before it.
        for (int at = threadIdx.x * VECTOR - src_skew; at < len; at += TILE) {
            if (at >= 0 && at + VECTOR <= len) {
                vectors[(at + src_skew) / VECTOR] = *(const uint4*)(src + at);
            } else {
                for (int i = max(at, 0); i < min(at + VECTOR, len); i++)
                    bytes[i + src_skew] = *(const unsigned char*)(src + i);
            }
        }
        __syncthreads();
        for (int at = threadIdx.x * VECTOR - dst_skew; at < len; at += TILE) {
            if (at >= 0 && at + VECTOR <= len) {
                uint4 value;
                if (src_skew == dst_skew) value = vectors[(at + src_skew) / VECTOR];
                else memcpy(&value, bytes + at + src_skew, VECTOR);
                *(uint4*)(dst + at) = value;
            } else {
                for (int i = max(at, 0); i < min(at + VECTOR, len); i++)
                    *(unsigned char*)(dst + i) = bytes[i + src_skew];
            }
        }
        __syncthreads();
    }
}
