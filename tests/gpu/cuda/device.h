// CUDA's built-in functions for g++, after the PTX ISA and the CUDA C++ Programming Guide.
#include "threads.h"

#define __device__
#define __global__
#define __forceinline__ static inline
#define __launch_bounds__(threads, groups)
#define __shared__ static __attribute__((section("shared_memory")))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulated_wait(FOR_GROUP, __LINE__)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

#define UNARY(name) static inline float name(float x) { return __builtin_##name##f(x); }
#define BINARY(name) static inline float name(float x, float y) { return __builtin_##name##f(x, y); }
UNARY(cos) UNARY(erfc) UNARY(exp) UNARY(fabs) UNARY(log1p) UNARY(rint) UNARY(sin) UNARY(sqrt) UNARY(tanh)
BINARY(copysign) BINARY(fmax) BINARY(fmin)
static inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
static inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

static inline signed char byte_of(unsigned word, int index) { return word >> 8 * index; }

static inline int __dp4a(int a, int b, int c) {
    for (int i = 0; i < 4; i++) c += byte_of(a, i) * byte_of(b, i);
    return c;
}

static inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++) {
        const unsigned index = selector >> 4 * i & 15;
        if (index > 7) __builtin_trap();  // the instruction would then give the byte's sign
        result |= (unsigned char)byte_of(index < 4 ? x : y, index & 3) << 8 * i;
    }
    return result;
}

// One warp runs at a time, so all share the places where lanes meet.
static inline float __shfl_xor_sync(unsigned mask, float x, int distance) {
    static float offered[32];
    if (mask != 0xFFFFFFFFu) __builtin_trap();
    offered[threadIdx.x % 32] = x;
    emulated_wait(FOR_WARP, 1);
    x = offered[threadIdx.x % 32 ^ distance];
    emulated_wait(FOR_WARP, 2);
    return x;
}

// Inline PTX becomes calls of these, with the operands in the instruction's order.
static inline void cvt_f32_f16(float &d, unsigned short a) { d = __builtin_bit_cast(_Float16, a); }
static inline void cvt_rn_f16_f32(unsigned short &d, float a) { d = __builtin_bit_cast(unsigned short, (_Float16)a); }

// The ISA's "Matrix Fragments" for signed bytes, of which m8n8k16 and m16n8k16 have the first elements of m16n8k32's.
template <int M, int K>
__attribute__((noinline)) static void mma(int *(&&d)[M / 4], unsigned (&&a)[M * K / 128], unsigned (&&b)[K / 16],
                                          int (&&c)[M / 4]) {
    static signed char A[M][K], B_transposed[8][K];
    const int group = threadIdx.x % 32 >> 2, in_group = threadIdx.x % 4;
    for (int i = 0; i < M * K / 32; i++)
        A[group + (i < 4 || (8 <= i && i < 12) ? 0 : 8)][in_group * 4 + (i & 3) + (i < 8 ? 0 : 16)] = byte_of(a[i / 4], i % 4);
    for (int i = 0; i < K / 4; i++) B_transposed[group][in_group * 4 + (i & 3) + (i < 4 ? 0 : 16)] = byte_of(b[i / 4], i % 4);
    emulated_wait(FOR_WARP, 3);
    for (int i = 0; i < M / 4; i++) {
        int sum = c[i];
        for (int k = 0; k < K; k++) sum += A[group + (i < 2 ? 0 : 8)][k] * B_transposed[in_group * 2 + (i & 1)][k];
        *d[i] = sum;
    }
    emulated_wait(FOR_WARP, 4);
}
#define mma_sync_aligned_m8n8k16_row_col_s32_s8_s8_s32 mma<8, 16>
#define mma_sync_aligned_m16n8k16_row_col_s32_s8_s8_s32 mma<16, 16>
#define mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32 mma<16, 32>

// A kernel's arguments come packed, each at a multiple of its size.
template <class T> static unsigned long place(unsigned long &at) {
    at = (at + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
    return at - sizeof(T);
}

struct InOrder {
    template <class F, class... A> InOrder(F function, A... arguments) { function(arguments...); }
};

__shared__ __attribute__((used)) __align__(16) char shared_is_never_empty[16];
extern "C" __attribute__((visibility("hidden"))) char __start_shared_memory[], __stop_shared_memory[];

template <auto kernel, class... A> static Entry entry_of(unsigned threads, void (*)(A...)) {
    unsigned long bytes = 0;
    (place<A>(bytes), ...);
    const auto run = [](const char *packed) {
        unsigned long at = 0;
        InOrder{kernel, *(const A *)(packed + place<A>(at))...};
    };
    return {run, bytes, threads, __start_shared_memory, __stop_shared_memory};
}
