// Quantized weights by a few tokens. Options: TOKENS (1 if there are experts), UNROLLED (or 0), and a format.
// A thread has one row of a panel and every `slices`-th block, so 16 threads read neighbouring bytes.
#include "product.h"

FUNCTION float span_product(const Span *w, GLOBAL const uint4 *record) {
    const uint4 rest = record[2];
    int dots[2];
    UNROLL for (int side = 0; side < 2; side++) {
        const uint4 x = record[side];
        const u32 *codes = w->codes + 4 * side;
        dots[side] = dot_bytes(codes[0], x.x, dot_bytes(codes[1], x.y, GROUPS == 1 && side ? dots[0] : 0));
        dots[side] = dot_bytes(codes[2], x.z, dot_bytes(codes[3], x.w, dots[side]));
    }
    float sum = w->scales[GROUPS - 1] * dots[1];
    if (GROUPS == 2) sum += w->scales[0] * dots[0];
    sum *= as_float(rest.x);
    if (HAS_OFFSET) sum += w->offsets[GROUPS - 1] * as_float(GROUPS == 2 ? rest.z : rest.w);
    if (HAS_OFFSET && GROUPS == 2) sum += w->offsets[0] * as_float(rest.y);
    return sum;
}

KERNEL(256) matvec(const uint4 *x, const u8 *matrix, const u8 *second, const int *experts, const float *bias,
                   const float *residual, float *out, i64 expert_bytes, int tokens, int rows, int columns, int gate,
                   int slices) {
    SHARED float partial[2 * TOKENS * 256];
    const int batches = ceil_div(tokens, TOKENS), token = GROUP % batches * TOKENS;
    const int lane = THREAD % PANEL, slice = THREAD / PANEL % slices;
    const int panel = (GROUP / batches * (256 / PANEL) + THREAD / PANEL) / slices, row = panel * PANEL + lane;
    const int spans = columns / 32, blocks = spans / BLOCK_SPANS;
    const int turns = panel * PANEL < rows ? ceil_div(blocks - slice, slices) : 0;
    const i64 start = (experts ? experts[token] * expert_bytes : 0) + (i64)panel * blocks * PANEL * BLOCK_BYTES;
    for (int pass = 0; pass < (gate ? 2 : 1); pass++) {
        GLOBAL const u8 *own = (pass ? second : matrix) + start;
        float sums[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) sums[t] = 0.0f;
#if UNROLLED
        UNROLL_BY(UNROLLED)
#endif
        for (int turn = 0; turn < turns; turn++) {  // counted in ones, or each unrolled read would wait for a test
            const int at = slice + turn * slices;
            const Block block = read_block(own + at * PANEL * BLOCK_BYTES, lane);
            UNROLL for (int span = 0; span < BLOCK_SPANS; span++) {
                const Span w = unpack_span(&block, span);
                UNROLL for (int t = 0; t < TOKENS; t++) {
                    GLOBAL const uint4 *records = x + 3 * (min(token + t, tokens - 1) * spans + at * BLOCK_SPANS);
                    sums[t] += span_product(&w, records + 3 * span);
                }
            }
        }
        UNROLL for (int t = 0; t < TOKENS; t++) partial[(pass * TOKENS + t) * 256 + THREAD] = sums[t];
    }
    sync_threads();
    for (int t = slice; t < min(TOKENS, tokens - token) && row < rows; t += slices) {
        LOCAL const float *own = partial + t * 256 + THREAD - slice * PANEL;
        float sum = 0.0f, other = 0.0f;
        for (int i = 0; i < slices; i++) {
            sum += own[i * PANEL];
            if (gate) other += own[TOKENS * 256 + i * PANEL];
        }
        const int at = (token + t) * rows + row;
        out[at] = finished(sum, other, gate, bias, residual, row, at);
    }
}
