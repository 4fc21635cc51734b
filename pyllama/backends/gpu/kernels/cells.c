// Writes keys or values to a paged cache, with the bytes that cell_codec.py gives.
// Options: TYPE, BLOCK (its elements), BELOW_HALF.
#include "elements.h"

FUNCTION u16 to_bfloat(float x) {
    const u32 bits = as_uint(x);
    return x != x ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

FUNCTION u8 code_of(float x, float inverse) {
    const float product = x * inverse, scaled = fabs(product) < UNLIMITED ? product : 0.0f;
    return TYPE == Q8_0 ? (int)(scaled + copysign(BELOW_HALF, scaled)) : (int)fmin(scaled + 8.5f, 15.0f);
}

FUNCTION void write_block(GLOBAL const float *x, GLOBAL u8 *block, int cells, int cell) {
    float peak = x[0];
    for (int i = 1; i < 32; i++)
        if (fabs(x[i]) > fabs(peak) || x[i] != x[i]) peak = x[i];
    const float scale = TYPE == Q8_0 ? fabs(peak) / 127.0f : peak * -0.125f, inverse = 1.0f / scale;
    ((GLOBAL u16 *)block)[cell] = to_half(scale);
    for (int i = 0; i < (TYPE == Q8_0 ? 32 : 16); i++)
        block[(2 + i) * cells + cell] = code_of(x[i], inverse) | (TYPE == Q8_0 ? 0 : code_of(x[i + 16], inverse) << 4);
}

// A thread for each of `count` blocks.
KERNEL(64) store_cells(u8 *cache, const float *x, const int *slots, int count, int heads, int width, int transposed) {
    if (ITEM >= count) return;
    const int row = ITEM * BLOCK / width, at = ITEM * BLOCK % width, slot = slots[row / heads];
    const int cells = transposed ? PAGE_CELLS : 1, cell = transposed ? slot % PAGE_CELLS : 0;
    const i64 first_row = ((i64)(slot / PAGE_CELLS) * heads + row % heads) * PAGE_CELLS + slot % PAGE_CELLS - cell;
    GLOBAL u8 *to = cache + first_row * row_bytes(TYPE, width) + row_bytes(TYPE, at) * cells;
    if (BLOCK > 1) write_block(x + ITEM * BLOCK, to, cells, cell);
    else if (TYPE == F32) ((GLOBAL float *)to)[cell] = x[ITEM];
    else ((GLOBAL u16 *)to)[cell] = TYPE == F16 ? to_half(x[ITEM]) : to_bfloat(x[ITEM]);
}
