// RWKV's scan, with a thread for each column of each head's state. Options: SIZE (a head's width), ERASES.
#include "flow.h"

KERNEL(32) key_value_scan(const float *r, const float *k, const float *v, const float *decay, const float *a,
                          const float *b, float *states, const int *source, const int *target, float *out, int tokens,
                          int channels) {
    if (ITEM >= channels) return;
    GLOBAL float *own = states + ITEM / SIZE * SIZE * SIZE + ITEM % SIZE;
    float state[SIZE];
    for (int token = 0; token < tokens; token++) {
        enter_state(state, own, SIZE * channels, SIZE, source, target, token);
        const int head = token * channels + ITEM / SIZE * SIZE;
        const float value = v[token * channels + ITEM];
        float erased = 0.0f, sum = 0.0f;
        if (ERASES) UNROLL for (int i = 0; i < SIZE; i++) erased += a[head + i] * state[i];
        UNROLL for (int i = 0; i < SIZE; i++) {
            const float next = decay[head + i] * state[i] + k[head + i] * value - (ERASES ? b[head + i] * erased : 0.0f);
            sum += r[head + i] * (ERASES ? next : state[i]);
            state[i] = next;
        }
        out[token * channels + ITEM] = sum;
        leave_state(state, own, SIZE * channels, SIZE, source, target, token, tokens);
    }
}
