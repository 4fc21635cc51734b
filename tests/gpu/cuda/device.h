// CUDA's built-in functions for g++, after the PTX ISA and the CUDA C++ Programming Guide.
#include "threads.h"

#define __device__
#define __global__
#define __forceinline__ static
#define __launch_bounds__(...)
#define __syncthreads() emulated_wait(FOR_GROUP, __LINE__)

struct alignas(8) uint2 { unsigned x, y; };
static inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
struct alignas(16) uint4 { unsigned x, y, z, w; };
static inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

#define UNARY(name) static inline float name(float x) { return __builtin_##name##f(x); }
#define BINARY(name) static inline float name(float x, float y) { return __builtin_##name##f(x, y); }
UNARY(exp) UNARY(fabs) UNARY(rint) UNARY(sqrt) BINARY(fmax) BINARY(fmin)
static inline int abs(int x) { return x < 0 ? -x : x; }
static inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
static inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

#define __dp4a emulated_dp4a
#define __byte_perm emulated_byte_perm
#define __shfl_xor_sync(mask, x, distance) ({ static_assert(mask == 0xFFFFFFFFu); emulated_shuffle_xor(__LINE__, x, distance); })

static inline unsigned char *shared_array(int number, unsigned bytes) { return emulated_shared + (2 * number + 1) * SHARED_PAGE - bytes; }
static inline unsigned __cvta_generic_to_shared(const void *address) { return (const unsigned char *)address - emulated_shared; }

// Until a kernel has waited for the one before, the buffers that may be changing are at addresses that fault.
template <class... T> static void toggle_hidden(T *&...buffers) { ((buffers = (T *)((unsigned long)buffers ^ 1ul << 62)), ...); }

// Inline PTX becomes calls of these, with the operands in the instruction's order.
static inline void cvt_f32_f16(float &d, unsigned short a) { d = __builtin_bit_cast(_Float16, a); }
static inline void cvt_rn_f16_f32(unsigned short &d, float a) { d = __builtin_bit_cast(unsigned short, (_Float16)a); }
static inline void cvt_rn_f16x2_f32(unsigned &d, float a, float b) {
    d = __builtin_bit_cast(unsigned short, (_Float16)a) << 16 | __builtin_bit_cast(unsigned short, (_Float16)b);
}
static inline void ex2_approx_ftz_f32(float &d, float a) { d = a < -126 ? 0 : __builtin_exp2f(a); }

#define ldmatrix_sync_aligned_m8n8_x4_shared_b16 load_matrices<false>
#define ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 load_matrices<true>
#define mma_sync_aligned_m8n8k16_row_col_s32_s8_s8_s32 mma<S8, 8, 16>
#define mma_sync_aligned_m16n8k16_row_col_s32_s8_s8_s32 mma<S8, 16, 16>
#define mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32 mma<S8, 16, 32>
#define mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32 mma<F16, 16, 8>
#define mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 mma<F16, 16, 16>
#define mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 mma<BF16, 16, 16>
#define cp_async_cg_shared_global(to, from, bytes) ({ static_assert(bytes == 16); emulated_copy_async(to, from); })
#define cp_async_wait_all emulated_wait_for_copies
#define prefetch_global_L2(from)  // a hint, which cannot fault
#define cp_async_bulk_prefetch_L2_global(from, bytes) \
    ({ if ((unsigned long)(from) % 16 || (bytes) % 16 || (bytes) <= 0) emulated_fault("a misaligned or empty bulk prefetch"); \
       (void)((const volatile char *)((unsigned long)(from) & ~(1ul << 62)))[(bytes) - 1]; })
#define griddepcontrol_launch_dependents()
#define griddepcontrol_wait() (emulated_wait_for_previous(), toggle_hidden(CHANGING_BUFFERS))

template <bool transposed> static void load_matrices(unsigned *(&&d)[4], unsigned address) {
    emulated_load_matrices(-1 - transposed, transposed, d, address);
}

template <Element element, int M, int K, int HALVES = K / (element == S8 ? 16 : 8)>
static void mma(unsigned *(&&d)[M / 4], unsigned (&&a)[M / 8 * HALVES], unsigned (&&b)[HALVES], unsigned (&&c)[M / 4]) {
    emulated_mma(-(M * K + element), element, M, K, d, a, b, c);
}

struct InOrder {
    template <class F, class... A> InOrder(F function, A... arguments) { function(arguments...); }
};

template <auto kernel, unsigned... shared_bytes, class... A> static Entry entry_of(const char *name, unsigned threads, unsigned dynamic_bytes, void (*)(A...)) {
    const auto run = [](const unsigned long *arguments) { InOrder{kernel, *(const A *)arguments++...}; };
    return {name, run, threads, dynamic_bytes, {sizeof(A)...}, {shared_bytes...}};
}
