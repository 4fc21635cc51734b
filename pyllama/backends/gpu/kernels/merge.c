// Joins the partials that attention.c leaves for each row.

KERNEL(64) merge_partials(const float *partials, const float *sinks, float *out, int count, int heads, int width,
                          int splits) {
    if (ITEM >= count) return;
    const int row = ITEM / width, pitch = width + 2;
    GLOBAL const float *own = partials + (i64)row * splits * pitch;
    const float sink = sinks ? sinks[row % heads] : -UNLIMITED;
    float peak = sink, sum = 0.0f;
    for (int split = 0; split < splits; split++) peak = fmax(peak, own[split * pitch + width]);
    float total = exp(sink - peak);
    for (int split = 0; split < splits; split++) {
        const float fade = exp(own[split * pitch + width] - peak);
        sum += fade * own[split * pitch + ITEM % width];
        total += fade * own[split * pitch + width + 1];
    }
    out[ITEM] = sum / total;
}
