// Any weights by many tokens. Options: a format, or the TYPE of plain weights.
//
// A group has a tile of 64 rows by 64 tokens, and stages CHUNK columns of each at a time: 32 words to a line.
// Each 32 threads have 16 rows by 32 tokens, shared out as a tensor core gives its results.
#include "product.h"

#define PITCH 36  // words from line to line, which puts neighbouring lines in different banks
#define WARP_ROW (THREAD / 32 % 4 * 16)
#define WARP_TOKEN (THREAD / 128 * 32)
#define OWN_ROW(i) (WARP_ROW + THREAD % 32 / 4 + (i) % 4 / 2 * 8)  // of a thread's sum i, of 16
#define OWN_TOKEN(i) (WARP_TOKEN + (i) / 4 * 8 + THREAD % 4 * 2 + (i) % 2)

#ifdef TYPE
#include "tile_plain.h"
#else
#include "tile_quantized.h"
#endif

KERNEL(256) matmul(const u8 *x, const u8 *matrix, const u8 *second, const int *experts, const float *bias,
                   const float *residual, float *out, i64 expert_bytes, int tokens, int rows, int columns, int gate) {
    SHARED Stage stage;
    const int batches = ceil_div(tokens, 64), token = GROUP % batches * 64, row = GROUP / batches * 64;
    const int count = min(64, tokens - token);
    // The tile is computed once for each run of tokens with one expert.
    for (int from = 0, to; from < count; from = to) {
        const int expert = experts ? experts[token + from] : 0;
        for (to = experts ? from + 1 : count; to < count && experts[token + to] == expert;) to++;
        const bool works = WARP_TOKEN < to && WARP_TOKEN + 32 > from;
        float sums[16], earlier[16];
        UNROLL for (int i = 0; i < 16; i++) sums[i] = 0.0f;
        for (int pass = 0; pass < (gate ? 2 : 1); pass++) {
            UNROLL for (int i = 0; i < 16; i++) earlier[i] = sums[i], sums[i] = 0.0f;
            GLOBAL const u8 *own = (pass ? second : matrix) + expert * expert_bytes;
            for (int column = 0; column < columns; column += CHUNK) {
                stage_weights(&stage, own, row, rows, column, columns);
                stage_tokens(&stage, x, token, tokens, column, columns);
                sync_threads();
                if (works) add_chunk(sums, &stage, min(CHUNK, columns - column));
                sync_threads();
            }
        }
        UNROLL for (int i = 0; i < 16; i++)
            if (OWN_TOKEN(i) >= from && OWN_TOKEN(i) < to && row + OWN_ROW(i) < rows) {
                const int at = (token + OWN_TOKEN(i)) * rows + row + OWN_ROW(i);
                out[at] = finished(gate ? earlier[i] : sums[i], sums[i], gate, bias, residual, row + OWN_ROW(i), at);
            }
    }
}
