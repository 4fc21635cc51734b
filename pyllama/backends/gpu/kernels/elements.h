// Reads the types that a cache can have, which include those of plain weights. `type` is known when compiling.
// Each item is followed by the same item of `cells - 1` other rows, as in a sheet of keys (see paged.py).

FUNCTION int row_bytes(int type, int width) {
    return type == Q8_0 ? width / 32 * 34 : type == Q4_0 ? width / 32 * 18 : width * (type == F32 ? 4 : 2);
}

FUNCTION float widened(int type, u32 bits) { return type == F16 ? from_half(bits) : as_float(bits << 16); }

FUNCTION float element(int type, GLOBAL const u8 *rows, int cells, int cell, int at) {
    if (type == F32) return ((GLOBAL const float *)rows)[at * cells + cell];
    if (type == F16 || type == BF16) return widened(type, ((GLOBAL const u16 *)rows)[at * cells + cell]);
    GLOBAL const u8 *block = rows + row_bytes(type, at & ~31) * cells, *codes = block + 2 * cells + cell;
    const int level = type == Q8_0 ? (i8)codes[(at & 31) * cells] : (codes[(at & 15) * cells] >> (at & 16) / 4 & 15) - 8;
    return from_half(((GLOBAL const u16 *)block)[cell]) * level;
}
