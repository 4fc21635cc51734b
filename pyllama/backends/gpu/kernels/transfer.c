// Lays whole panels of rows out (see panels.py), a word for each thread. `order` says where each byte of a panel's
// block is in those rows, counting from the block's place in the first.
KERNEL(256) repack(const u8 *rows, const int *order, u32 *out, int count, int blocks, int block_bytes) {
    if (ITEM >= count) return;
    const int words = PANEL * block_bytes / 4, block = ITEM / words;
    GLOBAL const u8 *from = rows + (block / blocks * PANEL * blocks + block % blocks) * block_bytes;
    GLOBAL const int *own = order + ITEM % words * 4;
    out[ITEM] = from[own[0]] | from[own[1]] << 8 | from[own[2]] << 16 | (u32)from[own[3]] << 24;
}
