// A stand-in for NVIDIA's driver library, under the real pycuda and cuda-bindings.
//
// It is as strict as the driver API's reference allows: work waits in its stream until that is synchronized, new memory
// holds NaN and ends at a page that cannot be touched, and every call checks its context and any capture.
// A module's image is the path of a shared library that g++ made of the kernel's source.
// The null card is for timing the host. It checks and counts each call, and then does nothing.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "threads.h"

using Work = std::vector<std::function<bool()>>;

struct CUctx_st {
    const char *name;
    int major, minor, multiprocessors;
    bool has_watchdog;
    size_t total, used;
    std::map<CUdeviceptr, size_t> allocations;
    std::vector<CUstream> streams;
};
struct CUstream_st { CUcontext context; Work waiting; CUgraph captured; bool ends_in_kernel; };
struct CUgraph_st { Work work; };
struct CUgraphExec_st { CUcontext context; Work work; };
struct CUevent_st { CUcontext context; bool is_recorded; std::chrono::steady_clock::time_point time; };
struct CUmod_st { CUcontext context; void *library; };
struct CUfunc_st { CUcontext context; Entry entry; unsigned max_dynamic_bytes = 48 << 10; };

// For tests to read, and to set.
extern "C" {
struct { long kernel_launches, dependent_launches, graph_launches, graphs, bytes_up, bytes_down, events; } emulated_counts;
bool emulated_is_null;
}

namespace {

CUctx_st emulated_cards[] = {
    {"Emulated Hopper", 9, 0, 6, false, 4ul << 30},
    {"Emulated Ampere", 8, 0, 6, false, 4ul << 30},
    {"Emulated Turing", 7, 5, 6, true, 1ul << 30},
    {"Emulated Pascal", 6, 1, 6, false, 1ul << 30},
};
CUctx_st null_card[] = {{"Null H100", 9, 0, 132, false, 80ul << 30}};
std::map<char *, size_t> pinned;
thread_local std::vector<CUcontext> stack;
std::mutex one_call;

std::span<CUctx_st> cards() { return emulated_is_null ? std::span<CUctx_st>(null_card) : emulated_cards; }

CUcontext current() { return stack.empty() ? nullptr : stack.back(); }

int setting(const char *name, int usual) { return std::getenv(name) ? std::atoi(std::getenv(name)) : usual; }

size_t rounded(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

bool is_allocated(CUdeviceptr start, size_t bytes) {
    auto after = current()->allocations.upper_bound(start);
    return after != current()->allocations.begin() && (--after, start + bytes <= after->first + after->second);
}

bool is_pinned(const void *start) {
    auto after = pinned.upper_bound((char *)start);
    return after != pinned.begin() && (--after, start < after->first + after->second);
}

CUresult finish(CUstream stream) {
    if (stream->captured) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    const Work work = std::move(stream->waiting);
    for (const auto &item : work)
        if (!item()) return CUDA_ERROR_LAUNCH_FAILED;
    return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<bool()> item, bool is_kernel = false) {
    stream->ends_in_kernel = is_kernel;
    if (!emulated_is_null) (stream->captured ? stream->captured->work : stream->waiting).push_back(item);
    return CUDA_SUCCESS;
}

}  // namespace

#define REQUIRE(condition, error) if (!(condition)) return CUDA_ERROR_##error
#define IN_CONTEXT std::lock_guard turn(one_call); REQUIRE(current(), INVALID_CONTEXT)
#define OWN(thing) REQUIRE(thing && thing->context == current(), INVALID_HANDLE)
#define GIVE(to, value) return *to = value, CUDA_SUCCESS

// Variables give other machines: a driver that fails or is old, or only the cards from some number on.
CUresult cuInit(unsigned) { return (CUresult)setting("EMULATED_INIT_ERROR", CUDA_SUCCESS); }
CUresult cuDriverGetVersion(int *version) { GIVE(version, setting("EMULATED_VERSION", 13000)); }
CUresult cuDeviceGetCount(int *count) { GIVE(count, cards().size() - setting("EMULATED_FIRST_CARD", 0)); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { GIVE(device, ordinal + setting("EMULATED_FIRST_CARD", 0)); }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { GIVE(bytes, cards()[device].total); }
CUresult cuCtxPushCurrent(CUcontext context) { return stack.push_back(context), CUDA_SUCCESS; }

// EMULATED_REFUSAL is the error that the first card gives, as one does that is full or is another process's alone.
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (const int error = setting("EMULATED_REFUSAL", 0); error && device == setting("EMULATED_FIRST_CARD", 0))
        return (CUresult)error;
    GIVE(context, &cards()[device]);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    GIVE(text, strdup(("emulated error " + std::to_string(error)).c_str()));
}

CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, (std::string(name) + "_v2").c_str()) ?: dlsym(self, name);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    return std::snprintf(name, size, "%s", cards()[device].name), CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
    *major = cards()[device].major;
    GIVE(minor, cards()[device].minor);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT) GIVE(value, cards()[device].has_watchdog);
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, NOT_SUPPORTED);
    GIVE(value, cards()[device].multiprocessors);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    IN_CONTEXT;
    *context = current();
    return stack.pop_back(), CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    *free = current()->total - current()->used;
    GIVE(total, current()->total);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(bytes, INVALID_VALUE);
    REQUIRE(current()->used + bytes <= current()->total, OUT_OF_MEMORY);
    const size_t size = rounded(bytes, 1 << 16);
    char *start = (char *)mmap(nullptr, size + (1 << 16), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(start != MAP_FAILED, OUT_OF_MEMORY);
    if (!emulated_is_null) {
        mprotect(start, size, PROT_READ | PROT_WRITE);
        std::memset(start, 0xFF, size);
    }
    *address = (CUdeviceptr)(start + size - rounded(bytes, 256));
    current()->used += current()->allocations[*address] = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    REQUIRE(current()->allocations.count(address), INVALID_VALUE);
    for (CUstream stream : current()->streams)
        if (CUresult error = finish(stream)) return error;
    const size_t bytes = current()->allocations.extract(address).mapped();
    current()->used -= bytes;
    munmap((char *)address + rounded(bytes, 256) - rounded(bytes, 1 << 16), rounded(bytes, 1 << 16) + (1 << 16));
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) {
    IN_CONTEXT;
    pinned[(char *)(*address = std::calloc(bytes, 1))] = bytes;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned) {
    IN_CONTEXT;
    GIVE(stream, current()->streams.emplace_back(new CUstream_st{current()}));
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    OWN(stream);
    return finish(stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    OWN(stream);
    REQUIRE(is_allocated(to, bytes), INVALID_VALUE);
    return enqueue(stream, [=] { return std::memset((void *)to, value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    OWN(stream);
    REQUIRE(is_allocated(to, bytes) && !stream->captured, INVALID_VALUE);
    emulated_counts.bytes_up += bytes;
    if (emulated_is_null || is_pinned(from)) return enqueue(stream, [=] { return std::memcpy((void *)to, from, bytes); });
    return enqueue(stream, [=, staged = std::string((const char *)from, bytes)] { return std::memcpy((void *)to, staged.data(), bytes); });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    OWN(stream);
    REQUIRE(is_allocated(from, bytes) && !stream->captured, INVALID_VALUE);
    emulated_counts.bytes_down += bytes;
    return enqueue(stream, [=] { return std::memcpy(to, (void *)from, bytes); });
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    if (emulated_is_null) GIVE(module, new CUmod_st{current()});
    void *library = dlopen((const char *)image, RTLD_NOW);
    REQUIRE(library, INVALID_IMAGE);
    const int architecture = *(int *)dlsym(library, "architecture");
    REQUIRE(architecture / 10 == current()->major && architecture % 10 <= current()->minor, NO_BINARY_FOR_GPU);
    GIVE(module, (new CUmod_st{current(), library}));
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    OWN(module);
    if (emulated_is_null) GIVE(function, new CUfunc_st{current()});
    const Entry *entry = (Entry *)dlsym(module->library, (std::string(name) + "_entry").c_str());
    REQUIRE(entry, NOT_FOUND);
    GIVE(function, (new CUfunc_st{current(), *entry}));
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    OWN(module);
    return delete module, CUDA_SUCCESS;
}

// EMULATED_MAX_THREADS stands for a kernel that needs many registers.
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    IN_CONTEXT;
    OWN(function);
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, NOT_SUPPORTED);
    GIVE(value, setting("EMULATED_MAX_THREADS", emulated_is_null ? 1024 : function->entry.threads));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT;
    OWN(function);
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, NOT_SUPPORTED);
    REQUIRE(value <= (current()->major == 9 ? 227 : current()->major == 7 ? 64 : current()->minor ? 99 : 163) << 10, INVALID_VALUE);
    function->max_dynamic_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    IN_CONTEXT;
    OWN(function);
    OWN(config->hStream);
    const Entry &entry = function->entry;
    const unsigned groups = config->gridDimX;
    REQUIRE(groups > 0 && groups < 1u << 31 && (emulated_is_null || config->blockDimX == entry.threads), INVALID_VALUE);
    REQUIRE(config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1, NOT_SUPPORTED);
    REQUIRE(!extra, NOT_SUPPORTED);
    REQUIRE(config->sharedMemBytes <= function->max_dynamic_bytes && config->sharedMemBytes >= entry.dynamic_bytes, INVALID_VALUE);
    bool is_dependent = false;
    for (const CUlaunchAttribute &attribute : std::span(config->attrs, config->numAttrs)) {
        REQUIRE(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, NOT_SUPPORTED);
        is_dependent = attribute.value.programmaticStreamSerializationAllowed;
    }
    REQUIRE(!is_dependent || (current()->major >= 9 && config->hStream->ends_in_kernel), INVALID_VALUE);
    std::vector<unsigned long> arguments;
    for (int i = 0; entry.argument_bytes[i]; i++) std::memcpy(&arguments.emplace_back(), parameters[i], entry.argument_bytes[i]);
    emulated_counts.kernel_launches++;
    emulated_counts.dependent_launches += is_dependent;
    const auto run = [=, &entry] {
        const char *fault = run_grid(entry, groups, arguments.data(), is_dependent);
        if (fault) std::fprintf(stderr, "%s, in group %u, thread %u: %s\n", entry.name, blockIdx.x, threadIdx.x, fault);
        return !fault;
    };
    return enqueue(config->hStream, run, true);
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    IN_CONTEXT;
    emulated_counts.events++;
    GIVE(event, new CUevent_st{current()});
}

// In a capture, only an external event becomes a node. Any other just orders the work, and takes no time.
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    IN_CONTEXT;
    OWN(event);
    OWN(stream);
    const bool is_external = flags == CU_EVENT_RECORD_EXTERNAL;
    REQUIRE(stream->captured || !is_external, ILLEGAL_STATE);
    if (stream->captured && !is_external) return CUDA_SUCCESS;
    return enqueue(stream, [=] { return event->time = std::chrono::steady_clock::now(), event->is_recorded = true; });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT;
    OWN(start);
    OWN(end);
    for (CUstream stream : current()->streams) REQUIRE(stream->waiting.empty(), NOT_READY);
    REQUIRE(emulated_is_null || (start->is_recorded && end->is_recorded), INVALID_HANDLE);
    GIVE(milliseconds, (std::chrono::duration<float, std::milli>(end->time - start->time).count()));
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    OWN(event);
    emulated_counts.events--;
    return delete event, CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    IN_CONTEXT;
    OWN(stream);
    REQUIRE(!stream->captured, ILLEGAL_STATE);
    stream->ends_in_kernel = false;
    GIVE(&stream->captured, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    OWN(stream);
    REQUIRE(stream->captured, ILLEGAL_STATE);
    *graph = stream->captured;
    GIVE(&stream->captured, nullptr);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    IN_CONTEXT;
    emulated_counts.graphs++;
    GIVE(executable, (new CUgraphExec_st{current(), graph->work}));
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    IN_CONTEXT;
    OWN(graph);
    OWN(stream);
    emulated_counts.graph_launches++;
    for (const auto &item : graph->work) enqueue(stream, item);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    IN_CONTEXT;
    OWN(graph);
    emulated_counts.graphs--;
    return delete graph, CUDA_SUCCESS;
}
