// Norms, softmax, and the rounding of activations to 8 bits. A `team` of threads takes each row.

// A span's record is three uint4: 32 signed codes; then as floats their scale, and that times the sum of the first
// 16 codes, of the last 16, and of all.
FUNCTION void write_span(const float *values, GLOBAL uint4 *record) {
    u32 peak = 0;  // compared as bits, so that a NaN wins, and spoils the scale
    UNROLL for (int i = 0; i < 32; i++) peak = max(peak, as_uint(values[i]) & 0x7FFFFFFFu);
    const float scale = as_float(peak) / 127.0f, inverse = scale > 1e-37f ? 1.0f / scale : 0.0f;
    u32 words[8];
    int sums[2] = {0, 0};
    UNROLL for (int word = 0; word < 8; word++) {
        words[word] = 0;
        UNROLL for (int i = 0; i < 4; i++) {
            const int code = (int)rint(fmin(values[4 * word + i] * inverse, 127.0f));
            words[word] |= (u32)(code & 0xFF) << 8 * i;
            sums[word / 4] += code;
        }
    }
    const uint4 low = {words[0], words[1], words[2], words[3]}, high = {words[4], words[5], words[6], words[7]};
    const uint4 rest = {as_uint(scale), as_uint(scale * sums[0]), as_uint(scale * sums[1]),
                        as_uint(scale * (sums[0] + sums[1]))};
    record[0] = low, record[1] = high, record[2] = rest;
}

FUNCTION void read_span(float *values, GLOBAL const float *from) {
    UNROLL for (int i = 0; i < 8; i++) {
        const float4 four = ((GLOBAL const float4 *)from)[i];
        values[4 * i] = four.x, values[4 * i + 1] = four.y, values[4 * i + 2] = four.z, values[4 * i + 3] = four.w;
    }
}

KERNEL(64) quantize(const float *x, uint4 *out, int count) {
    if (ITEM >= count) return;
    float values[32];
    read_span(values, x + 32 * ITEM);
    write_span(values, out + 3 * ITEM);
}

// Writes either floats to `out`, or records to `spans`.
KERNEL(256) normalize_rows(const float *x, const float *weight, const float *bias, float *out, uint4 *spans, int rows,
                           int width, int team, int centered, float epsilon) {
    SHARED float scratch[256];
    const int row = ITEM / team, member = ITEM % team, stop = row < rows ? width : 0;
    GLOBAL const float *own = x + min(row, rows - 1) * width;
    float mean = 0.0f, squares = 0.0f;
    if (centered) {
        for (int i = member; i < stop; i += team) mean += own[i];
        mean = team_sum(mean, team, scratch) / width;
    }
    for (int i = member; i < stop; i += team) squares += (own[i] - mean) * (own[i] - mean);
    const float factor = 1.0f / sqrt(team_sum(squares, team, scratch) / width + epsilon);
    if (out) {
        for (int i = member; i < stop; i += team)
            out[row * width + i] = (own[i] - mean) * factor * weight[i] + (bias ? bias[i] : 0.0f);
        return;
    }
    for (int span = member; span < stop / 32; span += team) {
        float values[32], weights[32];
        read_span(values, own + 32 * span);
        read_span(weights, weight + 32 * span);
        UNROLL for (int i = 0; i < 32; i++)
            values[i] = (values[i] - mean) * factor * weights[i] + (bias ? bias[32 * span + i] : 0.0f);
        write_span(values, spans + 3 * (row * (width / 32) + span));
    }
}

KERNEL(256) softmax(const float *x, float *out, int rows, int width, int team) {
    SHARED float scratch[256];
    const int row = ITEM / team, member = ITEM % team, stop = row < rows ? width : 0;
    float peak = -UNLIMITED, total = 0.0f;
    for (int i = member; i < stop; i += team) peak = fmax(peak, x[row * width + i]);
    peak = team_max(peak, team, scratch);
    for (int i = member; i < stop; i += team) total += exp(x[row * width + i] - peak);
    total = team_sum(total, team, scratch);
    for (int i = member; i < stop; i += team) out[row * width + i] = exp(x[row * width + i] - peak) / total;
}
