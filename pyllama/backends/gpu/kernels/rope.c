// A float cannot hold a late position's angle closely enough. So the position is split into two parts that floats hold
// exactly, and the turn is made of three: by each part's rounded angle, and by what those roundings lost.
KERNEL(64) rope_table(const int *positions, const float *frequencies, float *out, int count, int pairs,
                      float magnitude) {
    if (ITEM >= count) return;
    const int token = ITEM / pairs, pair = ITEM % pairs;
    const float high = positions[token] & ~0xFFF, low = positions[token] & 0xFFF, frequency = frequencies[pair];
    float angles[3] = {high * frequency, low * frequency, 0.0f};
    angles[2] = fma(high, frequency, -angles[0]) + fma(low, frequency, -angles[1]);
    float x = magnitude, y = 0.0f;
    for (int i = 0; i < 3; i++) {
        const float cosine = cos(angles[i]), sine = sin(angles[i]), turned = x * cosine - y * sine;
        y = x * sine + y * cosine;
        x = turned;
    }
    out[2 * token * pairs + pair] = x;
    out[(2 * token + 1) * pairs + pair] = y;
}

KERNEL(256) rope(const float *x, const float *table, float *out, int count, int heads, int width, int pairs,
                 int interleaved) {
    if (ITEM >= count) return;
    const int at = ITEM % width;
    float value = x[ITEM];
    if (at < 2 * pairs) {
        const int pair = interleaved ? at / 2 : at % pairs, apart = interleaved ? 1 : pairs;
        const bool is_second = interleaved ? at % 2 == 1 : at >= pairs;
        GLOBAL const float *cosine = table + ITEM / width / heads * 2 * pairs + pair;
        value = value * cosine[0] + (is_second ? x[ITEM - apart] : -x[ITEM + apart]) * cosine[pairs];
    }
    out[ITEM] = value;
}
