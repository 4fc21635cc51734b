// Runs a group of threads with one fibre each: a warp at a time, from one meeting to the next.
#include "threads.h"

#include <cstring>
#include <ucontext.h>

Index threadIdx, blockIdx, blockDim;

namespace {

struct Fibre {
    void *jump[5];
    bool is_made;
    Wait waits;
    int line;
    char stack[256 << 10];
};

Fibre fibres[1024];
void *scheduler[5];
const Entry *entry;
const char *arguments;

// swapcontext makes a system call each time, so it serves only to start a fibre.
__attribute__((noinline)) void jump_to(void **place) { __builtin_longjmp(place, 1); }

void serve() {
    for (;;) {
        entry->run(arguments);
        emulated_wait(FINISHED, 0);
    }
}

__attribute__((noinline)) void resume(unsigned thread) {
    Fibre &fibre = fibres[threadIdx.x = thread];
    if (__builtin_setjmp(scheduler)) return;
    if (fibre.is_made) jump_to(fibre.jump);
    fibre.is_made = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = fibre.stack, start.uc_stack.ss_size = sizeof fibre.stack;
    makecontext(&start, serve, 0);
    setcontext(&start);
}

bool wait_alike(unsigned first, unsigned count) {
    for (unsigned thread = first; thread < first + count; thread++)
        if (fibres[thread].waits != fibres[first].waits || fibres[thread].line != fibres[first].line) return false;
    return true;
}

bool run_group(unsigned threads, bool backwards) {
    std::memset(entry->shared_start, 0xFF, entry->shared_stop - entry->shared_start);
    do {
        for (unsigned turn = 0; turn < threads; turn += 32) {
            const unsigned warp = backwards ? threads - 32 - turn : turn;
            do {
                for (unsigned lane = 0; lane < 32; lane++) resume(warp + (backwards ? 31 - lane : lane));
                if (!wait_alike(warp, 32)) return false;
            } while (fibres[warp].waits == FOR_WARP);
        }
        if (!wait_alike(0, threads)) return false;
    } while (fibres[0].waits != FINISHED);
    return true;
}

}  // namespace

void emulated_wait(Wait kind, int line) {
    Fibre &fibre = fibres[threadIdx.x];
    fibre.waits = kind, fibre.line = line;
    if (!__builtin_setjmp(fibre.jump)) jump_to(scheduler);
}

// False if threads went separate ways at a meeting. Odd groups run their threads backwards, to bring races out.
bool run_grid(const Entry &kernel, unsigned groups, const char *packed) {
    entry = &kernel, arguments = packed, blockDim.x = kernel.threads;
    for (blockIdx.x = 0; blockIdx.x < groups; blockIdx.x++)
        if (!run_group(kernel.threads, blockIdx.x % 2)) {
            for (Fibre &fibre : fibres) fibre.is_made = false;
            return false;
        }
    return true;
}
