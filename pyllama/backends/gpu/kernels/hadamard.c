// Sylvester's transform of each SIZE elements, adding in the order that cell_codec.py does. A group takes CHUNK.

KERNEL(256) hadamard(const float *x, float *out, int count, float factor) {
    SHARED float mixed[CHUNK];
    const int start = GROUP * CHUNK, own = min(CHUNK, count - start);
    for (int i = THREAD; i < own; i += 256) mixed[i] = x[start + i];
    sync_threads();
    for (int apart = 1; apart < SIZE; apart *= 2) {
        for (int pair = THREAD; pair < own / 2; pair += 256) {
            const int i = pair + (pair & -apart);
            const float a = mixed[i], b = mixed[i + apart];
            mixed[i] = a + b, mixed[i + apart] = a - b;
        }
        sync_threads();
    }
    for (int i = THREAD; i < own; i += 256) out[start + i] = mixed[i] * factor;
}
