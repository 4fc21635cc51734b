// A thread for each of `count` results.

// Element i meets y[i / repeats % period], so y may be a whole tensor, a row or a column.
KERNEL(256) combine(const float *x, const float *y, float *out, int count, int repeats, int period, int multiplies) {
    if (ITEM >= count) return;
    const float other = y[ITEM / repeats % period];
    out[ITEM] = multiplies ? x[ITEM] * other : x[ITEM] + other;
}

KERNEL(256) affine(const float *x, float *out, int count, float factor, float shift, float low, float high) {
    if (ITEM >= count) return;
    const float y = x[ITEM] * factor + shift;
    out[ITEM] = y < low ? low : y > high ? high : y;
}

// Columns `start` to `start + width` of x and y side by side.
KERNEL(256) take_columns(const float *x, const float *y, float *out, int count, int start, int width, int x_width,
                         int y_width) {
    if (ITEM >= count) return;
    const int row = ITEM / width, column = ITEM % width + start;
    out[ITEM] = column < x_width ? x[row * x_width + column] : y[row * y_width + column - x_width];
}

// A thread for each column, which takes the rows in order.
KERNEL(64) add_column_squares(float *sums, const float *x, const int *which, int rows, int width) {
    if (ITEM >= width) return;
    for (int row = 0; row < rows; row++) {
        const float value = x[row * width + ITEM];
        sums[(which ? which[row] : 0) * width + ITEM] += value * value;
    }
}
