// A stand-in for NVIDIA's driver library, under the real pycuda and cuda-bindings.
//
// It is as strict as the driver API's reference allows: work waits in its stream until that is synchronized, new memory
// holds NaN and ends at a page that cannot be touched, and every call checks its context and any capture.
// A module's image is the path of a shared library that g++ made of the kernels' source.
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
#include <string>
#include <vector>

#include "threads.h"

bool run_grid(const Entry &kernel, unsigned groups, const char *packed);

using Work = std::vector<std::function<bool()>>;

struct CUctx_st {
    const char *name;
    int major, minor;
    size_t total, used;
    std::map<CUdeviceptr, size_t> allocations;
    std::vector<CUstream> streams;
};
struct CUstream_st { CUcontext context; Work waiting; CUgraph captured; };
struct CUgraph_st { Work work; };
struct CUgraphExec_st { CUcontext context; Work work; };
struct CUevent_st { CUcontext context; bool is_recorded; std::chrono::steady_clock::time_point time; };
struct CUmod_st { CUcontext context; void *library; };
struct CUfunc_st { CUcontext context; Entry entry; };

// For tests to read.
extern "C" { struct { long kernel_launches, graph_launches, graphs, bytes_up, bytes_down, events; } emulated_counts; }

namespace {

CUctx_st cards[] = {{"Emulated Ampere", 8, 0, 4ul << 30}, {"Emulated Turing", 7, 5, 1ul << 30}, {"Emulated Pascal", 6, 1, 1ul << 30}};
thread_local std::vector<CUcontext> stack;
std::mutex one_call;

CUcontext current() { return stack.empty() ? nullptr : stack.back(); }

int setting(const char *name, int usual) { return std::getenv(name) ? std::atoi(std::getenv(name)) : usual; }

size_t rounded(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

bool is_allocated(CUdeviceptr start, size_t bytes) {
    auto after = current()->allocations.upper_bound(start);
    return after != current()->allocations.begin() && (--after, start + bytes <= after->first + after->second);
}

CUresult finish(CUstream stream) {
    if (stream->captured) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    const Work work = std::move(stream->waiting);
    for (const auto &item : work)
        if (!item()) return CUDA_ERROR_LAUNCH_FAILED;
    return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<bool()> item) {
    (stream->captured ? stream->captured->work : stream->waiting).push_back(item);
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
CUresult cuDeviceGetCount(int *count) { GIVE(count, std::size(cards) - setting("EMULATED_FIRST_CARD", 0)); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { GIVE(device, ordinal + setting("EMULATED_FIRST_CARD", 0)); }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { GIVE(bytes, cards[device].total); }
CUresult cuCtxPushCurrent(CUcontext context) { return stack.push_back(context), CUDA_SUCCESS; }

// EMULATED_REFUSAL is the error that the first card gives, as one does that is full or is another process's alone.
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (const int error = setting("EMULATED_REFUSAL", 0); error && device == setting("EMULATED_FIRST_CARD", 0))
        return (CUresult)error;
    GIVE(context, &cards[device]);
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
    return std::snprintf(name, size, "%s", cards[device].name), CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
    *major = cards[device].major;
    GIVE(minor, cards[device].minor);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, NOT_SUPPORTED);
    GIVE(value, 6);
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
    mprotect(start, size, PROT_READ | PROT_WRITE);
    std::memset(start, 0xFF, size);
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
    return enqueue(stream, [=, staged = std::string((const char *)from, bytes)] { return std::memcpy((void *)to, staged.data(), bytes); });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    OWN(stream);
    REQUIRE(is_allocated(from, bytes) && !stream->captured, INVALID_VALUE);
    emulated_counts.bytes_down += bytes;
    return enqueue(stream, [=] { return std::memcpy(to, (void *)from, bytes); });
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned, CUjit_option *, void **) {
    IN_CONTEXT;
    void *library = dlopen((const char *)image, RTLD_NOW);
    REQUIRE(library, INVALID_IMAGE);
    const int architecture = *(int *)dlsym(library, "architecture");
    REQUIRE(architecture / 10 == current()->major && architecture % 10 <= current()->minor, NO_BINARY_FOR_GPU);
    GIVE(module, (new CUmod_st{current(), library}));
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    OWN(module);
    const Entry *entry = (Entry *)dlsym(module->library, (std::string(name) + "_entry").c_str());
    REQUIRE(entry, NOT_FOUND);
    GIVE(function, (new CUfunc_st{current(), *entry}));
}

// pycuda calls this before each launch, which then gives the shape again.
CUresult cuFuncSetBlockShape(CUfunction function, int, int, int) {
    IN_CONTEXT;
    OWN(function);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned groups, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream, void **, void **extra) {
    IN_CONTEXT;
    OWN(function);
    OWN(stream);
    REQUIRE(groups > 0 && groups < 1u << 31 && threads == function->entry.threads, INVALID_VALUE);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1, NOT_SUPPORTED);
    REQUIRE(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE, INVALID_VALUE);
    REQUIRE(*(size_t *)extra[3] == function->entry.argument_bytes, LAUNCH_OUT_OF_RESOURCES);
    const std::vector<char> packed((char *)extra[1], (char *)extra[1] + function->entry.argument_bytes);
    emulated_counts.kernel_launches++;
    return enqueue(stream, [=] { return run_grid(function->entry, groups, packed.data()); });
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
    REQUIRE(start->is_recorded && end->is_recorded, INVALID_HANDLE);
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
