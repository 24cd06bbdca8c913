// A stand-in for NVIDIA's driver, which describes an H100 with 1 GiB and keeps its memory on the host.
//
// A cubin loads, and its kernels do nothing: that serves to show plans, and to test the handling of faults. PTX, which
// compiler.cpp makes NVRTC give, is run by the emulator. Work is done when it is queued, or when its graph is launched.
#include "cuda/runtime/driver.hpp"

#include <chrono>
#include <cstdio>
#include <cstring>

#include "fake_driver/machine.hpp"

using namespace tilefold::cuda;

namespace {

constexpr Result kInvalidValue = 1, kInvalidImage = 200, kLaunchFailed = 719;
constexpr int kSharedBytes = 227 << 10;

using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<void()>>;

struct Stream {
  std::unique_ptr<Graph> capture;
};

struct Library {
  std::string ptx;
  std::deque<emulator::Kernel> kernels;
};

thread_local std::string last_fault;
thread_local std::vector<Handle> contexts;

Result attempt(const std::function<void()>& work) {
  try {
    work();
    return 0;
  } catch (const std::exception& fault) {
    last_fault = fault.what();
    return kLaunchFailed;
  }
}

// Handles below 3 are the default streams.
Graph* capture_of(Handle stream) {
  return reinterpret_cast<uintptr_t>(stream) < 3 ? nullptr : static_cast<Stream*>(stream)->capture.get();
}

Result enqueue(Handle stream, const std::function<void()>& work) {
  if (Graph* graph = capture_of(stream)) return graph->push_back(work), 0;
  return attempt(work);
}

}  // namespace

extern "C" {

Result cuDriverGetVersion(int* version) { return *version = 13000, 0; }
Result cuDeviceGetCount(int* count) { return *count = 1, 0; }
Result cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "Stand-in GPU"), 0; }
Result cuDevicePrimaryCtxRetain(Handle* context, int) { return *context = context, 0; }
Result cuCtxGetCurrent(Handle* context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }
Result cuCtxPushCurrent_v2(Handle context) { return contexts.push_back(context), 0; }
Result cuCtxPopCurrent_v2(Handle* context) { return *context = contexts.back(), contexts.pop_back(), 0; }
Result cuCtxCreate_v2(Handle* context, unsigned, int) { return cuCtxPushCurrent_v2(*context = context); }
Result cuCtxDestroy_v2(Handle context) { return std::erase(contexts, context), 0; }

Result cuGetErrorString(Result result, const char** text) {
  *text = result == kLaunchFailed ? last_fault.c_str() : result == kOutOfMemory ? "out of memory" : "invalid value";
  return 0;
}

Result cuDeviceGetAttribute(int* value, int which, int) {
  *value = which == kAttributeMultiprocessors ? 132
           : which == kAttributeMajor         ? 9
           : which == kAttributeSharedOptIn   ? kSharedBytes
                                              : 0;
  return 0;
}

Result cuLibraryLoadData(Handle* library, const void* image, int*, void**, unsigned, int*, void**, unsigned) {
  const auto* text = static_cast<const char*>(image);
  *library = std::strncmp(text, "//", 2) == 0 ? new Library{text, {}} : nullptr;
  return *library != nullptr || std::strncmp(text, "\177ELF", 4) == 0 ? 0 : kInvalidImage;
}

Result cuLibraryGetKernel(Handle* kernel, Handle library, const char* name) {
  *kernel = nullptr;
  auto* own = static_cast<Library*>(library);
  return own == nullptr ? 0 : attempt([&] { *kernel = &own->kernels.emplace_back(own->ptx, name); });
}

Result cuKernelGetAttribute(int* value, int which, Handle kernel, int) {
  const bool knows = kernel != nullptr && which == kFunctionStaticShared;
  *value = knows ? static_cast<int>(static_cast<emulator::Kernel*>(kernel)->code().static_shared_bytes) : 0;
  return 0;
}

Result cuLaunchKernelEx(const LaunchConfig* config, Handle handle, void** arguments, void**) {
  const auto* kernel = static_cast<emulator::Kernel*>(handle);
  if (kernel == nullptr) return 0;
  emulator::Launch launch{config->grid[0], config->grid[1], config->block[0], config->shared_bytes, {}};
  if (launch.blocks_x == 0 || launch.blocks_y - 1 >= 65535 || launch.threads - 1 >= kernel->code().most_threads ||
      launch.shared_bytes + kernel->code().static_shared_bytes > kSharedBytes) {
    return kInvalidValue;
  }
  for (const auto& [offset, bytes] : kernel->code().parameters) {
    launch.parameters.resize(offset + bytes);
    std::memcpy(&launch.parameters[offset], *arguments++, bytes);
  }
  return enqueue(config->stream, [=] { kernel->run(launch); });
}

Result cuMemAlloc_v2(void** data, size_t bytes) {
  *data = bytes <= size_t{1} << 30 ? emulator::allocate(bytes) : nullptr;
  return *data != nullptr ? 0 : kOutOfMemory;
}
Result cuMemFree_v2(void* data) { return emulator::release(data), 0; }
Result cuMemAllocFromPoolAsync(void** data, size_t bytes, Handle, Handle) { return cuMemAlloc_v2(data, bytes); }

// A graph keeps its memory for as long as it lives.
Result cuMemFreeAsync(void* data, Handle stream) {
  return enqueue(stream, [owned = std::shared_ptr<void>(data, emulator::release)] {});
}
Result cuMemcpyAsync(void* to, const void* from, size_t bytes, Handle stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}
Result cuMemsetD8Async(void* data, unsigned char value, size_t bytes, Handle stream) {
  return enqueue(stream, [=] { std::memset(data, value, bytes); });
}

Result cuStreamCreate(Handle* stream, unsigned) { return *stream = new Stream, 0; }
Result cuStreamDestroy_v2(Handle stream) { return delete static_cast<Stream*>(stream), 0; }
Result cuStreamIsCapturing(Handle stream, int* capturing) { return *capturing = capture_of(stream) != nullptr, 0; }
Result cuStreamBeginCapture_v2(Handle stream, int) {
  return static_cast<Stream*>(stream)->capture = std::make_unique<Graph>(), 0;
}
Result cuStreamEndCapture(Handle stream, Handle* graph) {
  return *graph = static_cast<Stream*>(stream)->capture.release(), 0;
}
Result cuGraphInstantiateWithFlags(Handle* executable, Handle graph, unsigned long long) {
  return *executable = new Graph(*static_cast<Graph*>(graph)), 0;
}
Result cuGraphLaunch(Handle graph, Handle stream) {
  return enqueue(stream, [steps = *static_cast<Graph*>(graph)] {
    for (const auto& step : steps) step();
  });
}
Result cuGraphDestroy(Handle graph) { return delete static_cast<Graph*>(graph), 0; }
Result cuGraphExecDestroy(Handle graph) { return cuGraphDestroy(graph); }

Result cuEventCreate(Handle* event, unsigned) { return *event = new Clock::time_point, 0; }
Result cuEventDestroy_v2(Handle event) { return delete static_cast<Clock::time_point*>(event), 0; }
Result cuEventRecord(Handle event, Handle) { return *static_cast<Clock::time_point*>(event) = Clock::now(), 0; }
Result cuEventElapsedTime(float* milliseconds, Handle start, Handle end) {
  const auto time = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
  return *milliseconds = std::chrono::duration<float, std::milli>(time).count(), 0;
}

// Refuses what the driver's manual does.
Result cuTensorMapEncodeTiled(TensorMap* map, int type, uint32_t rank, const void* data, const uint64_t* extents,
                              const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int, int swizzle,
                              int, int) {
  emulator::Tiling tiling{};
  tiling.data = static_cast<const char*>(data);
  tiling.rank = static_cast<uint8_t>(rank);
  tiling.swizzle_bytes = static_cast<uint8_t>(16 << swizzle);
  tiling.rounds_to_tf32 = type == kMapTFloat32;
  const uint64_t size = type == kMapBytes ? 1 : type == kMapFloat16 || type == kMapBFloat16 ? 2 : 4;
  bool valid = reinterpret_cast<uintptr_t>(data) % 16 == 0 && box[0] * size % 16 == 0 &&
               (swizzle == 0 || box[0] * size <= tiling.swizzle_bytes);
  for (uint32_t i = 0; i < rank; ++i) {
    tiling.strides[i] = i == 0 ? size : strides[i - 1];
    tiling.extents[i] = static_cast<uint32_t>(extents[i]);
    tiling.box[i] = box[i];
    tiling.steps[i] = static_cast<uint8_t>(i == 0 ? 1 : steps[i]);
    valid = valid && extents[i] - 1 < UINT32_MAX && box[i] - 1 < 256 && steps[i] - 1 < 8 &&
            (i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] >> 40 == 0));
  }
  static_assert(sizeof tiling <= sizeof *map);
  std::memcpy(map, &tiling, sizeof tiling);
  return valid ? 0 : kInvalidValue;
}
}
