// matmul.c's tile of quantized weights, which are staged as signed bytes. Lines past the last repeat earlier ones.

#define CHUNK 128
#define GROUP_WORDS (8 / GROUPS)

typedef struct {
    uint4 w[64 * PITCH / 4], x[64 * PITCH / 4];
    float scales[4 * GROUPS * 64], offsets[4 * GROUPS * 64];  // by group, and then by row
    float x_scales[4 * 64], x_sums[4 * GROUPS * 64];
} Stage;

FUNCTION void stage_weights(LOCAL Stage *stage, GLOBAL const u8 *matrix, int row, int rows, int column, int columns) {
    const int line = THREAD % 64, place = THREAD / 64, span = column / 32 + place;
    if (span >= columns / 32) return;
    const i64 block = (i64)(min(row + line, rows - 1) / PANEL) * (columns / 32 / BLOCK_SPANS) + span / BLOCK_SPANS;
    const Span w = decode_span(matrix + block * PANEL * BLOCK_BYTES, line % PANEL, span % BLOCK_SPANS);
    UNROLL for (int side = 0; side < 2; side++) {
        const uint4 codes = {w.codes[4 * side], w.codes[4 * side + 1], w.codes[4 * side + 2], w.codes[4 * side + 3]};
        stage->w[line * (PITCH / 4) + 2 * place + side] = codes;
    }
    UNROLL for (int group = 0; group < GROUPS; group++) {
        stage->scales[(place * GROUPS + group) * 64 + line] = w.scales[group];
        if (HAS_OFFSET) stage->offsets[(place * GROUPS + group) * 64 + line] = w.offsets[group];
    }
}

FUNCTION void stage_tokens(LOCAL Stage *stage, GLOBAL const u8 *x, int token, int tokens, int column, int columns) {
    const int line = THREAD / 4, place = THREAD % 4, span = column / 32 + place;
    if (span >= columns / 32) return;
    GLOBAL const uint4 *record = (GLOBAL const uint4 *)x + 3 * (min(token + line, tokens - 1) * (columns / 32) + span);
    UNROLL for (int side = 0; side < 2; side++) stage->x[line * (PITCH / 4) + 2 * place + side] = record[side];
    const uint4 rest = record[2];
    stage->x_scales[place * 64 + line] = as_float(rest.x);
    if (HAS_OFFSET) stage->x_sums[place * GROUPS * 64 + line] = as_float(GROUPS == 2 ? rest.y : rest.w);
    if (HAS_OFFSET && GROUPS == 2) stage->x_sums[(place * GROUPS + 1) * 64 + line] = as_float(rest.z);
}

// A thread's 16 dot products over one group of columns.
FUNCTION void group_dots(int *dots, LOCAL const Stage *stage, int group) {
    UNROLL for (int i = 0; i < 16; i++) dots[i] = 0;
#ifdef WARP
    const int word = THREAD % 32 / 4 * PITCH + group * GROUP_WORDS + THREAD % 4;
    const u32 *rows = (const u32 *)stage->w + WARP_ROW * PITCH + word;
    const u32 *tokens = (const u32 *)stage->x + WARP_TOKEN * PITCH + word;
    u32 w[4], x[2];
    UNROLL for (int i = 0; i < GROUP_WORDS / 2; i++) w[i] = rows[i % 2 * 8 * PITCH + i / 2 * 4];
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
        UNROLL for (int i = 0; i < GROUP_WORDS / 4; i++) x[i] = tokens[eighth * 8 * PITCH + 4 * i];
        if (GROUPS == 2) warp_dots16(dots + 4 * eighth, w, x);
        else warp_dots32(dots + 4 * eighth, w, x);
    }
#else
    for (int piece = group * GROUP_WORDS / 4; piece < (group + 1) * GROUP_WORDS / 4; piece++)
        UNROLL for (int i = 0; i < 16; i++) {
            const uint4 w = stage->w[OWN_ROW(i) * (PITCH / 4) + piece], x = stage->x[OWN_TOKEN(i) * (PITCH / 4) + piece];
            dots[i] = dot_bytes(w.x, x.x, dot_bytes(w.y, x.y, dot_bytes(w.z, x.z, dot_bytes(w.w, x.w, dots[i]))));
        }
#endif
}

FUNCTION void add_chunk(float *sums, LOCAL const Stage *stage, int columns) {
    for (int group = 0; group < columns / 32 * GROUPS; group++) {
        int dots[16];
        group_dots(dots, stage, group);
        UNROLL for (int i = 0; i < 16; i++) {
            const int row = group * 64 + OWN_ROW(i);
            sums[i] += stage->scales[row] * stage->x_scales[group / GROUPS * 64 + OWN_TOKEN(i)] * dots[i];
            if (HAS_OFFSET) sums[i] += stage->offsets[row] * stage->x_sums[group * 64 + OWN_TOKEN(i)];
        }
    }
}
