// Lays whole panels of rows out (see panels.py), a word for each thread. `order` says where each byte of a panel's
// block is in those rows, counting from the block's place in the first.
KERNEL(256) repack(const u8 *rows, const int *order, u32 *out, int count, int blocks, int block_bytes) {
    if (ITEM >= count) return;
    const int words = PANEL * block_bytes / 4, block = ITEM / words;
    GLOBAL const u8 *from = rows + (block / blocks * PANEL * blocks + block % blocks) * block_bytes;
    GLOBAL const int *own = order + ITEM % words * 4;
    out[ITEM] = from[own[0]] | from[own[1]] << 8 | from[own[2]] << 16 | (u32)from[own[3]] << 24;
}

// Reads 32 KiB a group, and writes next to nothing: the limit that generation is measured against.
KERNEL(256) read_through(const uint4 *data, u32 *out) {
    u32 bits = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        const uint4 piece = data[(GROUP * 8 + i) * 256 + THREAD];
        bits |= piece.x | piece.y | piece.z | piece.w;
    }
    if (bits == 0x5EED) out[0] = bits;
}
