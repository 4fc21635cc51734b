// The vocabulary of common.h in OpenCL 1.2. It needs no extension, and no size of sub-group.

#define GLOBAL __global
#define LOCAL __local
#define SHARED __local __attribute__((aligned(16)))
#define TABLE __constant
#define FUNCTION static inline __attribute__((always_inline))
#define THREAD ((int)get_local_id(0))
#define GROUP ((int)get_group_id(0))
#define ITEM ((int)get_global_id(0))
#define sync_threads() barrier(CLK_LOCAL_MEM_FENCE)

typedef char i8;
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef long i64;

FUNCTION float from_half(u32 bits) {
    const u16 narrow = bits;
    return vload_half(0, (const half *)&narrow);
}

FUNCTION u16 to_half(float x) {
    u16 narrow;
    vstore_half_rte(x, 0, (half *)&narrow);
    return narrow;
}

FUNCTION int dot_bytes(u32 a, u32 b, int sum) {
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + products.x + products.y + products.z + products.w;
}

FUNCTION u32 translate(u32 indices, u32 a, u32 b, u32 c, u32 d) {
    return as_uint(shuffle(as_uchar16((uint4)(a, b, c, d)), as_uchar4(indices)));
}
