// Loads that do next to nothing but read or multiply: the limits that other kernels are measured against.

FUNCTION u32 hashed(u32 x) {
    x = (x ^ x >> 16) * 0x45D9F3Bu;
    return (x ^ x >> 16) * 0x45D9F3Bu + 1;
}

// Writes 32 KiB of noise a group. Zeros draw less power, and so may run at a higher clock.
KERNEL(256) fill(u32 *data) {
    for (int i = 0; i < 32; i++) data[(GROUP * 32 + i) * 256 + THREAD] = hashed((GROUP * 32 + i) * 256 + THREAD);
}

// Reads 32 KiB a group.
KERNEL(256) read_through(const uint4 *data, u32 *out) {
    u32 bits = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        const uint4 piece = data[(GROUP * 8 + i) * 256 + THREAD];
        bits |= piece.x | piece.y | piece.z | piece.w;
    }
    if (bits == 0x5EED) out[0] = bits;
}

// 64 multiply-adds a thread in each turn, in chains that do not wait for each other.
KERNEL(256) multiply_floats(float *out, int turns) {
    const float factor = 0.5f + (hashed(ITEM) >> 8) * 0x1p-26f;
    float sums[16], total = 0.0f;
    UNROLL for (int i = 0; i < 16; i++) sums[i] = THREAD + i;
    for (int turn = 0; turn < turns; turn++)
        UNROLL for (int i = 0; i < 64; i++) sums[i % 16] = sums[i % 16] * -factor + factor;
    UNROLL for (int i = 0; i < 16; i++) total += sums[i];
    out[ITEM] = total;
}

// 512 multiply-adds of signed bytes a thread in each turn, by the instructions that matmul's tiles use.
KERNEL(256) multiply_bytes(int *out, int turns) {
    u32 w[4];
    int sums[16], total = 0;
    UNROLL for (int i = 0; i < 4; i++) w[i] = hashed(4 * ITEM + i);
    UNROLL for (int i = 0; i < 16; i++) sums[i] = i;
    for (int turn = 0; turn < turns; turn++) {
#ifdef WARP
        UNROLL for (int i = 0; i < 4; i++) warp_dots32(sums + 4 * i, w, w + i % 3);
#else
        // A sum is its own next factor, or the compiler would compute the products once.
        UNROLL for (int i = 0; i < 128; i++) sums[i % 16] = dot_bytes(w[i / 16 % 4], sums[i % 16], i);
#endif
    }
    UNROLL for (int i = 0; i < 16; i++) total ^= sums[i];
    out[ITEM] = total;
}
