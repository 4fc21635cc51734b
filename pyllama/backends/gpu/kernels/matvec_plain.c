// Floating-point weights by a few tokens. Options: TYPE, TOKENS (1 if there are experts), UNROLLED.
// A row has 32 threads.
#include "elements.h"
#include "product.h"

#define PIECE (TYPE == F32 ? 4 : 8)  // the weights in 16 bytes

FUNCTION float piece_product(uint4 w, GLOBAL const float4 *x) {
    const float4 a = x[0];
    if (TYPE == F32) return as_float(w.x) * a.x + as_float(w.y) * a.y + as_float(w.z) * a.z + as_float(w.w) * a.w;
    const float4 b = x[1];
    return widened(TYPE, w.x) * a.x + widened(TYPE, w.x >> 16) * a.y + widened(TYPE, w.y) * a.z +
           widened(TYPE, w.y >> 16) * a.w + widened(TYPE, w.z) * b.x + widened(TYPE, w.z >> 16) * b.y +
           widened(TYPE, w.w) * b.z + widened(TYPE, w.w >> 16) * b.w;
}

FUNCTION void add_products(float *sums, GLOBAL const u8 *row, GLOBAL const float *x, int columns, int tokens) {
    const bool is_aligned = columns % PIECE == 0;
    UNROLL_BY(UNROLLED) for (int piece = THREAD % 32; piece < (is_aligned ? columns / PIECE : 0); piece += 32) {
        const uint4 w = ((GLOBAL const uint4 *)row)[piece];
        UNROLL for (int t = 0; t < TOKENS; t++)
            sums[t] += piece_product(w, (GLOBAL const float4 *)(x + min(t, tokens - 1) * columns + piece * PIECE));
    }
    for (int at = THREAD % 32; at < (is_aligned ? 0 : columns); at += 32)
        UNROLL for (int t = 0; t < TOKENS; t++)
            sums[t] += element(TYPE, row, 1, 0, at) * x[min(t, tokens - 1) * columns + at];
}

KERNEL(256) matvec(const float *x, const u8 *matrix, const u8 *second, const int *experts, const float *bias,
                   const float *residual, float *out, i64 expert_bytes, int tokens, int rows, int columns, int gate) {
    SHARED float scratch[256], totals[2 * TOKENS * 8];
    const int batches = ceil_div(tokens, TOKENS), token = GROUP % batches * TOKENS;
    const int team = THREAD / 32, member = THREAD % 32, row = GROUP / batches * 8 + team;
    const i64 start = (experts ? experts[token] * expert_bytes : 0) + (i64)min(row, rows - 1) * row_bytes(TYPE, columns);
    for (int pass = 0; pass < (gate ? 2 : 1); pass++) {
        float sums[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) sums[t] = 0.0f;
        add_products(sums, (pass ? second : matrix) + start, x + token * columns, columns, tokens - token);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const float total = team_sum(sums[t], 32, scratch);
            if (member == t) totals[(pass * TOKENS + t) * 8 + team] = total;
        }
    }
    if (member < min(TOKENS, tokens - token) && row < rows) {
        const int at = (token + member) * rows + row;
        const float other = gate ? totals[(TOKENS + member) * 8 + team] : 0.0f;
        out[at] = finished(totals[member * 8 + team], other, gate, bias, residual, row, at);
    }
}
