// matmul.c's tile of floating-point weights. Lines past the last repeat it, and columns past the last are zeros.
#include "elements.h"

#define CHUNK 32

typedef struct {
    float w[64 * PITCH], x[64 * PITCH];
} Stage;

FUNCTION void stage_lines(LOCAL float *to, int type, GLOBAL const u8 *from, int first, int count, int column,
                          int columns) {
    const int at = column + THREAD % 32;
    UNROLL for (int i = 0; i < 8; i++) {
        const int line = THREAD / 32 + 8 * i;
        GLOBAL const u8 *own = from + (i64)min(first + line, count - 1) * row_bytes(type, columns);
        to[line * PITCH + THREAD % 32] = at < columns ? element(type, own, 1, 0, at) : 0.0f;
    }
}

FUNCTION void stage_weights(LOCAL Stage *stage, GLOBAL const u8 *matrix, int row, int rows, int column, int columns) {
    stage_lines(stage->w, TYPE, matrix, row, rows, column, columns);
}

FUNCTION void stage_tokens(LOCAL Stage *stage, GLOBAL const u8 *x, int token, int tokens, int column, int columns) {
    stage_lines(stage->x, F32, x, token, tokens, column, columns);
}

FUNCTION void add_chunk(float *sums, LOCAL const Stage *stage, int columns) {
    for (int at = 0; at < columns; at += 4)
        UNROLL for (int i = 0; i < 16; i++) {
            const float4 w = *(LOCAL const float4 *)(stage->w + OWN_ROW(i) * PITCH + at);
            const float4 x = *(LOCAL const float4 *)(stage->x + OWN_TOKEN(i) * PITCH + at);
            sums[i] = sums[i] + w.x * x.x + w.y * x.y + w.z * x.z + w.w * x.w;
        }
}
