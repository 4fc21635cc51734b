// Rows of a table, as floats. Options: a format, or the TYPE of a plain table.

#ifdef TYPE
#include "elements.h"
#endif

// A thread for each element of a plain table, and otherwise for each span.
KERNEL(64) get_rows(const u8 *table, const int *rows, float *out, int count, int columns) {
    if (ITEM >= count) return;
#ifdef TYPE
    out[ITEM] = element(TYPE, table + (i64)rows[ITEM / columns] * row_bytes(TYPE, columns), 1, 0, ITEM % columns);
#else
    const int spans = columns / 32, row = rows[ITEM / spans], span = ITEM % spans;
    const i64 block = (i64)(row / PANEL) * (spans / BLOCK_SPANS) + span / BLOCK_SPANS;
    const Span w = decode_span(table + block * PANEL * BLOCK_BYTES, row % PANEL, span % BLOCK_SPANS);
    UNROLL for (int i = 0; i < 32; i++) {
        const int group = i * GROUPS / 32;
        out[32 * ITEM + i] = w.scales[group] * (i8)(w.codes[i / 4] >> i % 4 * 8) + (HAS_OFFSET ? w.offsets[group] : 0.0f);
    }
#endif
}
