// What the emulated driver and the kernels that it runs know of each other.
#pragma once

struct Index { unsigned x; };
enum Wait { FOR_WARP, FOR_GROUP, FINISHED };

struct Entry {
    void (*run)(const char *arguments);  // one thread
    unsigned long argument_bytes;
    unsigned threads;
    char *shared_start, *shared_stop;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim;
// Lets the other threads run. All that meet must wait at the same line.
void emulated_wait(Wait kind, int line);
}
