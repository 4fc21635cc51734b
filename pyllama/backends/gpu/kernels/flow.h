// A scan's thread keeps its SIZE numbers of a state in registers, and takes the tokens in order.
// They lie `apart` in the slot, from `own` on. Memory is touched only where the flow changes slots.

FUNCTION void enter_state(float *state, GLOBAL const float *own, int slot_size, int apart, GLOBAL const int *source,
                          GLOBAL const int *target, int token) {
    if (token > 0 && source[token] == target[token - 1]) return;
    UNROLL for (int i = 0; i < SIZE; i++) state[i] = own[(i64)source[token] * slot_size + i * apart];
}

FUNCTION void leave_state(const float *state, GLOBAL float *own, int slot_size, int apart, GLOBAL const int *source,
                          GLOBAL const int *target, int token, int tokens) {
    if (token + 1 < tokens && source[token + 1] == target[token] && target[token + 1] == target[token]) return;
    UNROLL for (int i = 0; i < SIZE; i++) own[(i64)target[token] * slot_size + i * apart] = state[i];
}
