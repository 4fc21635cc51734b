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

// For each byte of `indices`, that byte of `set` if it has the bit, and otherwise of `clear`.
FUNCTION u32 by_bit(u32 indices, int bit, u32 clear, u32 set) {
    const u32 ones = indices >> bit & 0x01010101u;
    return bitselect(clear, set, (ones << 8) - ones);
}

FUNCTION u32 by_low_bits(u32 indices, u32 word) {
    const uint4 bytes = ((uint4)(word, word >> 8, word >> 16, word >> 24) & 0xFFu) * 0x01010101u;
    return by_bit(indices, 1, by_bit(indices, 0, bytes.x, bytes.y), by_bit(indices, 0, bytes.z, bytes.w));
}

// A tree of choices for four bytes at once. AMD's compiler makes such a tree for each byte of a `shuffle`.
FUNCTION u32 translate(u32 indices, u32 a, u32 b, u32 c, u32 d) {
    return by_bit(indices, 3, by_bit(indices, 2, by_low_bits(indices, a), by_low_bits(indices, b)),
                  by_bit(indices, 2, by_low_bits(indices, c), by_low_bits(indices, d)));
}
