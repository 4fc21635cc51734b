// Choosing and mixing experts. A rank is found by counting what comes before, which needs no order among threads.
// Options: MOST_SCORES, LEAST_TOTAL.

FUNCTION int rank_among(LOCAL const float *scores, int count, int own) {
    int rank = 0;
    for (int i = 0; i < count; i++) rank += scores[i] > scores[own] || (scores[i] == scores[own] && i < own);
    return rank;
}

// A group for each row.
KERNEL(256) top_k(const float *x, int *out, int width, int k, int groups, int kept, int best) {
    SHARED float scores[MOST_SCORES], counted[MOST_SCORES], totals[MOST_SCORES];
    const int size = width / groups;
    for (int i = THREAD; i < width; i += 256) {
        const float score = x[GROUP * width + i];
        scores[i] = score < 1e30f ? fmax(score, -1e30f) : 1e30f;
    }
    sync_threads();
    const int contested = kept < groups ? width : 0;
    for (int i = THREAD; i < contested; i += 256)
        counted[i] = rank_among(scores + i / size * size, size, i % size) < best ? scores[i] : 0.0f;
    sync_threads();
    for (int group = THREAD; group < contested / size; group += 256) {
        float total = 0.0f;
        for (int i = 0; i < size; i++) total += counted[group * size + i];
        totals[group] = total;
    }
    sync_threads();
    for (int i = THREAD; i < contested; i += 256)
        if (rank_among(totals, groups, i / size) >= kept) scores[i] = -UNLIMITED;
    sync_threads();
    for (int i = THREAD; i < width; i += 256) {
        const int rank = rank_among(scores, width, i);
        if (rank < k) out[GROUP * k + rank] = i;
    }
}

// Writes one of the three.
KERNEL(64) sort_choices(const int *chosen, int *experts, int *tokens, int *places, int count, int k) {
    if (ITEM >= count) return;
    const int own = chosen[ITEM];
    int place = 0;
    for (int i = 0; i < count; i++) place += chosen[i] < own + (i < ITEM);
    if (experts) experts[place] = own;
    if (tokens) tokens[place] = ITEM / k;
    if (places) places[ITEM] = place;
}

KERNEL(64) sparse_mixer(const float *x, float *out, int count, int width, float margin) {
    if (ITEM >= count) return;
    const int column = ITEM % width;
    const float own = x[ITEM];
    float total = 0.0f;
    for (int i = 0; i < width; i++) {
        const float other = x[ITEM - column + i];
        const bool is_above = other > own || (other == own && i < column);
        if (!(is_above || own - other > margin * fmax(fabs(other), own))) total += exp(other - own);
    }
    out[ITEM] = 1.0f / total;
}

KERNEL(256) mix_experts(const float *y, const int *places, const float *scores, const int *chosen, float *out,
                        int count, int width, int k, int experts, int normalizes, float scale) {
    if (ITEM >= count) return;
    const int token = ITEM / width;
    float sum = 0.0f, total = 0.0f;
    for (int i = token * k; i < (token + 1) * k; i++) {
        const float score = scores[token * experts + chosen[i]];
        sum += score * y[places[i] * width + ITEM % width];
        total += score;
    }
    out[ITEM] = sum * scale / (normalizes ? fmax(total, LEAST_TOTAL) : 1.0f);
}
