// Attention over a paged cache, a page at a time, with a running softmax.
// Options: KEY_TYPE, KEY_WIDTH, KEY_STEP (which divides it), VALUE_TYPE, VALUE_WIDTH, ROWS (a multiple of 4, up to 32).
//
// A row is one head of one token. A group takes up to ROWS rows that share a key head, and every `splits`-th page.
// It leaves a partial for each row: the weighted values, the peak score, and the total weight.
#include "elements.h"

#define OWN (ROWS / 4)  // the rows of a thread, which has one cell's scores and then some columns' sums
#define COLUMNS ((VALUE_WIDTH + 63) / 64)
#define PITCH (ROWS + 4)  // keeps the cells of a row in different banks

FUNCTION void score_cell(float *scores, LOCAL const float *q, GLOBAL const u8 *sheet, int cell) {
    UNROLL for (int r = 0; r < OWN; r++) scores[r] = 0.0f;
    // Unrolled whole, this would take all of an AMD card's registers.
    _Pragma("unroll 1") for (int start = 0; start < KEY_WIDTH; start += KEY_STEP)
        UNROLL for (int i = 0; i < KEY_STEP; i++) {
            const float key = element(KEY_TYPE, sheet, PAGE_CELLS, cell, start + i);
            UNROLL for (int r = 0; r < OWN; r++) scores[r] += key * q[(start + i) * ROWS + r];
        }
}

FUNCTION void add_cell(float *sums, LOCAL const float *weights, GLOBAL const u8 *value, int column) {
    UNROLL for (int c = 0; c < COLUMNS; c++) {
        const float one = element(VALUE_TYPE, value, 1, 0, min(column + 64 * c, VALUE_WIDTH - 1));
        UNROLL for (int r = 0; r < OWN; r++) sums[r * COLUMNS + c] += one * weights[r];
    }
}

// A `reach` below zero means that the terms are ALiBi's slopes.
FUNCTION float distance_bias(GLOBAL const float *terms, int reach, int heads, int head, int apart) {
    if (reach < 0) return -terms[head] * fabs((float)apart);
    return terms[(max(-reach, min(apart, reach)) + reach) * heads + head];
}

KERNEL(256) attend(const float *queries, const u8 *keys, const u8 *values, const int *tables, const int *table,
                   const int *last, const int *first, const float *bias, const int *query_positions,
                   const int *cell_positions, float *partials, int tokens, int heads, int kv_heads, int table_pages,
                   int tile_rows, int splits, int reach, float scale, float soft_cap) {
    SHARED float q[KEY_WIDTH * ROWS], weights[PAGE_CELLS * PITCH], fades[ROWS], scratch[256];
    SHARED int row_index[ROWS], row_table[ROWS], row_first[ROWS], row_last[ROWS];
    const int sharing = heads / kv_heads, split = GROUP % splits, kv_head = GROUP / splits % kv_heads;
    const int start = GROUP / splits / kv_heads * tile_rows, n_rows = min(tile_rows, tokens * sharing - start);
    if (THREAD < ROWS) {
        const int row = start + min(THREAD, n_rows - 1), token = row / sharing;
        row_index[THREAD] = token * heads + kv_head * sharing + row % sharing;
        row_table[THREAD] = table[token];
        row_first[THREAD] = first ? min(first[token], last[token]) : 0;
        row_last[THREAD] = last[token];
    }
    sync_threads();
    for (int i = THREAD; i < KEY_WIDTH * ROWS; i += 256) q[i] = queries[row_index[i % ROWS] * KEY_WIDTH + i / ROWS] * scale;
    sync_threads();

    const int lane = THREAD % 64, own = THREAD / 64 * OWN;
    const int soft_row = THREAD / 8, member = THREAD % 8;  // eight threads keep each row's softmax
    float sums[OWN * COLUMNS], peak = -UNLIMITED, total = 0.0f;
    UNROLL for (int i = 0; i < OWN * COLUMNS; i++) sums[i] = 0.0f;

    // Rows go together while they see one unbroken range of one sequence. Cells outside it may hold anything.
    for (int from = 0, to = 1; from < n_rows; from = to++) {
        const int sequence = row_table[from];
        int low = row_first[from], high = row_last[from];
        for (; to < n_rows && row_table[to] == sequence && row_first[to] <= high + 1 && row_last[to] >= low - 1; to++)
            low = min(low, row_first[to]), high = max(high, row_last[to]);
        const bool works = own < to && own + OWN > from;
        const int first_page = low / PAGE_CELLS + (split + splits - low / PAGE_CELLS % splits) % splits;
        for (int page = first_page; page <= high / PAGE_CELLS; page += splits) {
            const i64 first_row = ((i64)tables[sequence * table_pages + page] * kv_heads + kv_head) * PAGE_CELLS;
            const int base = page * PAGE_CELLS, at = base + lane;
            float scores[OWN];
            if (works) score_cell(scores, q + own, keys + first_row * row_bytes(KEY_TYPE, KEY_WIDTH), lane);
            UNROLL for (int r = 0; r < OWN; r++) {
                const int row = own + r, index = row_index[row];
                float score = -UNLIMITED;
                if (row >= from && row < to && at >= row_first[row] && at <= row_last[row]) {
                    score = scores[r];
                    if (bias) {
                        const int position = cell_positions[sequence * table_pages * PAGE_CELLS + at];
                        const int apart = position - query_positions[index / heads];
                        score += distance_bias(bias, reach, heads, index % heads, apart);
                    }
                    if (soft_cap > 0.0f) score = soft_cap * tanh(score / soft_cap);
                }
                weights[lane * PITCH + row] = score;
            }
            sync_threads();

            const int cells = soft_row < ROWS ? PAGE_CELLS : 0;
            float highest = peak;
            for (int cell = member; cell < cells; cell += 8) highest = fmax(highest, weights[cell * PITCH + soft_row]);
            highest = team_max(highest, 8, scratch);
            const float level = highest > -UNLIMITED ? highest : 0.0f, fade = exp(peak - level);
            peak = highest, total *= fade;
            for (int cell = member; cell < cells; cell += 8) {
                const float weight = exp(weights[cell * PITCH + soft_row] - level);
                weights[cell * PITCH + soft_row] = weight, total += weight;
            }
            if (soft_row < ROWS && member == 0) fades[soft_row] = fade;
            sync_threads();

            if (works) {
                UNROLL for (int i = 0; i < OWN * COLUMNS; i++) sums[i] *= fades[own + i / COLUMNS];
                const int stop = min(high - base + 1, PAGE_CELLS), value_bytes = row_bytes(VALUE_TYPE, VALUE_WIDTH);
                GLOBAL const u8 *sheet = values + first_row * value_bytes;
                _Pragma("unroll 8") for (int cell = max(low - base, 0); cell < stop; cell++)
                    add_cell(sums, weights + cell * PITCH + own, sheet + cell * value_bytes, lane);
            }
            sync_threads();
        }
    }

    total = team_sum(total, 8, scratch);
    if (soft_row < n_rows && member == 0) {
        GLOBAL float *partial = partials + (i64)(row_index[soft_row] * splits + split) * (VALUE_WIDTH + 2);
        partial[VALUE_WIDTH] = peak, partial[VALUE_WIDTH + 1] = total;
    }
    UNROLL for (int i = 0; i < OWN * COLUMNS; i++) {
        const int row = own + i / COLUMNS, column = lane + i % COLUMNS * 64;
        if (row < n_rows && column < VALUE_WIDTH)
            partials[(i64)(row_index[row] * splits + split) * (VALUE_WIDTH + 2) + column] = sums[i];
    }
}
