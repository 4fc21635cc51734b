// The vocabulary of common.h in CUDA. It uses inline PTX in place of headers, which NVRTC does not come with.

#define GLOBAL
#define LOCAL
#define SHARED __shared__ __align__(16)
#define TABLE __device__ const
#define FUNCTION __device__ __forceinline__
#define THREAD ((int)threadIdx.x)
#define GROUP ((int)blockIdx.x)
#define ITEM ((int)(blockIdx.x * blockDim.x + threadIdx.x))
#define sync_threads() __syncthreads()
#define as_float __uint_as_float
#define as_uint __float_as_uint
#define dot_bytes(a, b, sum) __dp4a((int)(a), (int)(b), sum)
#define WARP 32
#define warp_partner(x, distance) __shfl_xor_sync(0xFFFFFFFFu, x, distance)

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;

FUNCTION float from_half(u32 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits));
    return x;
}

FUNCTION u16 to_half(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// __byte_perm chooses among eight bytes by nibbles, so each half of the table is tried, and the top bit decides.
FUNCTION u32 translate(u32 indices, u32 a, u32 b, u32 c, u32 d) {
    const u32 nibbles = __byte_perm(indices | indices >> 4, 0, 0x20), within = nibbles & 0x7777;
    return __byte_perm(__byte_perm(a, b, within), __byte_perm(c, d, within), 0x3210 | (nibbles >> 1 & 0x4444));
}

// A warp adds the products of 16 rows of weights and 8 tokens, over 16 or 32 columns of signed bytes.
// Lane 4g + t gives word t of each 16 columns: `w` has those of rows g and g + 8 in turn, and `x` those of token g.
// Its `dots` are row g by tokens 2t and 2t + 1, and then row g + 8 by the same.
#if __CUDA_ARCH__ >= 800
FUNCTION void warp_dots16(int *dots, const u32 *w, const u32 *x) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
                 : "r"(w[0]), "r"(w[1]), "r"(x[0]));
}

FUNCTION void warp_dots32(int *dots, const u32 *w, const u32 *x) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
                 : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]));
}
#else
FUNCTION void warp_dots16(int *dots, const u32 *w, const u32 *x) {
#pragma unroll
    for (int row = 0; row < 2; row++)
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(dots[2 * row]), "+r"(dots[2 * row + 1])
                     : "r"(w[row]), "r"(x[0]));
}

FUNCTION void warp_dots32(int *dots, const u32 *w, const u32 *x) {
    warp_dots16(dots, w, x);
    warp_dots16(dots, w + 2, x + 1);
}
#endif
