// What the emulated driver and the kernels that it runs know of each other.
#pragma once

struct Index { unsigned x; };
enum Wait { FOR_WARP, FOR_GROUP, FINISHED };
enum Element { S8, F16, BF16 };

// Shared array number i ends where page i of these does, and nothing can be touched in the next.
constexpr unsigned long SHARED_PAGE = 256 << 10, MAX_SHARED_ARRAYS = 32;

struct Entry {
    const char *name;
    void (*run)(const unsigned long *arguments);  // one thread
    unsigned threads, dynamic_bytes;
    unsigned char argument_bytes[256];  // of each, up to a zero
    unsigned shared_bytes[MAX_SHARED_ARRAYS];
};

extern "C" {
extern Index threadIdx, blockIdx;
extern unsigned char *emulated_shared;
// Lets the other threads run. All that meet must wait at the same line.
void emulated_wait(Wait kind, int line);
[[noreturn]] void emulated_fault(const char *reason);

void emulated_copy_async(unsigned to, const void *from);
void emulated_wait_for_copies();
void emulated_wait_for_previous();

// In instructions.cpp.
int emulated_dp4a(int a, int b, int c);
unsigned emulated_byte_perm(unsigned x, unsigned y, unsigned selector);
// A line tells lanes that have come to different instructions.
float emulated_shuffle_xor(int line, float x, int distance);
void emulated_load_matrices(int line, bool transposed, unsigned *const *d, unsigned address);
void emulated_mma(int line, Element element, int m, int k, unsigned *const *d, const unsigned *a, const unsigned *b, const unsigned *c);
}

// Whether the warp's lanes are in an odd or an even round of turns.
extern unsigned round_parity;
const char *run_grid(const Entry &kernel, unsigned groups, const unsigned long *arguments, bool is_dependent);
