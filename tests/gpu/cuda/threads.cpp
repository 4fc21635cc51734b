// Runs a group of threads with one fibre each: a warp at a time, from one meeting to the next.
#include "threads.h"

#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>
#include <utility>
#include <vector>

Index threadIdx, blockIdx;
unsigned round_parity;
unsigned char *emulated_shared = [] {
    auto *start = (unsigned char *)mmap(nullptr, 2 * SHARED_PAGE * MAX_SHARED_ARRAYS, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (unsigned i = 0; i < MAX_SHARED_ARRAYS; i++) mprotect(start + 2 * SHARED_PAGE * i, SHARED_PAGE, PROT_READ | PROT_WRITE);
    return start;
}();

namespace {

struct Fibre {
    void *jump[5];
    bool is_made, has_waited;
    Wait waits;
    int line;
    std::vector<std::pair<void *, const void *>> copies;  // that have not landed
    char stack[(256 << 10) + 576];                        // or all the tops would fall in one set of the cache
};

Fibre fibres[1024];
void *scheduler[5];
const Entry *entry;
const unsigned long *arguments;
const char *fault;

// swapcontext makes a system call each time, so it serves only to start a fibre.
__attribute__((noinline)) void jump_to(void **place) { __builtin_longjmp(place, 1); }

void serve() {
    for (;;) {
        fibres[threadIdx.x].has_waited = false;
        fibres[threadIdx.x].copies.clear();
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

const char *run_group(unsigned threads, bool backwards, bool is_dependent) {
    for (unsigned i = 0; const unsigned bytes = entry->shared_bytes[i]; i++)
        std::memset(emulated_shared + (2 * i + 1) * SHARED_PAGE - bytes, 0xFF, bytes);
    do {
        for (unsigned turn = 0; turn < threads; turn += 32) {
            const unsigned warp = backwards ? threads - 32 - turn : turn;
            do {
                round_parity ^= 1;
                for (unsigned lane = 0; lane < 32; lane++)
                    if (resume(warp + (backwards ? 31 - lane : lane)); fault) return fault;
                if (!wait_alike(warp, 32)) return "a warp's lanes part ways at a meeting";
            } while (fibres[warp].waits == FOR_WARP);
        }
        if (!wait_alike(0, threads)) return "threads part ways at a barrier";
    } while (fibres[0].waits != FINISHED);
    // Or this kernel could end before the last, and the next would not wait for that one.
    for (unsigned thread = 0; is_dependent && thread < threads; thread++)
        if (!fibres[thread].has_waited) return "a thread does not wait for the kernel before";
    return nullptr;
}

void on_signal(int number) {
    emulated_fault(number == SIGSEGV ? "an access out of bounds, or before the wait for the kernel before" : "a misaligned access");
}

}  // namespace

void emulated_wait(Wait kind, int line) {
    Fibre &fibre = fibres[threadIdx.x];
    fibre.waits = kind, fibre.line = line;
    if (!__builtin_setjmp(fibre.jump)) jump_to(scheduler);
}

void emulated_fault(const char *reason) {
    fault = reason;
    jump_to(scheduler);
    __builtin_unreachable();
}

// A real copy may land at any time up to the wait, so until then the place holds neither the old bytes nor the new.
void emulated_copy_async(unsigned to, const void *from) {
    if (to % 16 || (unsigned long)from % 16) emulated_fault("a misaligned cp.async");
    std::memset(emulated_shared + to, 0xFF, 16);
    (void)*(const volatile char *)from;
    fibres[threadIdx.x].copies.emplace_back(emulated_shared + to, from);
}

void emulated_wait_for_copies() {
    for (const auto &[to, from] : fibres[threadIdx.x].copies) std::memcpy(to, from, 16);
    fibres[threadIdx.x].copies.clear();
}

void emulated_wait_for_previous() { fibres[threadIdx.x].has_waited = true; }

// Gives what went wrong, if anything did. Odd groups run their threads backwards, to bring races out.
const char *run_grid(const Entry &kernel, unsigned groups, const unsigned long *given, bool is_dependent) {
    constexpr int signals[] = {SIGSEGV, SIGILL, SIGTRAP};
    struct sigaction own = {}, others[std::size(signals)];
    own.sa_handler = on_signal, own.sa_flags = SA_NODEFER;
    for (unsigned i = 0; i < std::size(signals); i++) sigaction(signals[i], &own, &others[i]);
    entry = &kernel, arguments = given, fault = nullptr;
    for (blockIdx.x = 0; blockIdx.x < groups; blockIdx.x++)
        if ((fault = run_group(kernel.threads, blockIdx.x % 2, is_dependent))) {
            for (Fibre &fibre : fibres) fibre.is_made = false;
            break;
        }
    for (unsigned i = 0; i < std::size(signals); i++) sigaction(signals[i], &others[i], nullptr);
    return fault;
}
