// The CUDA driver, loaded at run time. The declarations follow the Driver API's binary interface, so building needs no
// toolkit; tests/cuda/driver_abi_test.cpp holds them against cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tilefold::cuda {

using Result = int;
using Handle = void*;  ///< a context, library, kernel, stream, event, graph or pool

constexpr Result kOutOfMemory = 2, kNotInitialized = 3;
constexpr int kAttributeMultiprocessors = 16, kAttributeMajor = 75, kAttributeMinor = 76, kAttributeSharedOptIn = 97;
constexpr int kFunctionStaticShared = 1, kFunctionMaxDynamicShared = 8;
constexpr int kCaptureThreadLocal = 1, kCaptureRelaxed = 2;
constexpr unsigned kStreamNonBlocking = 1;
constexpr int kLaunchProgrammaticSerialization = 6;
constexpr int kMapBytes = 0, kMapFloat16 = 6, kMapFloat32 = 7, kMapBFloat16 = 9, kMapTFloat32 = 11, kMapPromote128 = 2;
constexpr int kMapSwizzle32 = 1, kMapSwizzle64 = 2, kMapSwizzle128 = 3;
constexpr int kPoolReleaseThreshold = 4;

struct alignas(8) LaunchAttribute {
  int id;
  int padding;
  unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct PoolProperties {
  int allocation_type = 1;  ///< pinned
  int handle_types = 0;
  int location_type = 1;  ///< a device
  int device = 0;
  void* security = nullptr;
  unsigned char reserved[64] = {};
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// X(member, exported name, parameters)
#define TILEFOLD_DRIVER_FUNCTIONS(X)                                                                                  \
  X(init, cuInit, (unsigned))                                                                                         \
  X(version, cuDriverGetVersion, (int*))                                                                              \
  X(error_string, cuGetErrorString, (Result, const char**))                                                           \
  X(device_count, cuDeviceGetCount, (int*))                                                                           \
  X(device_get, cuDeviceGet, (int*, int))                                                                             \
  X(device_name, cuDeviceGetName, (char*, int, int))                                                                  \
  X(device_attribute, cuDeviceGetAttribute, (int*, int, int))                                                         \
  X(primary_context, cuDevicePrimaryCtxRetain, (Handle*, int))                                                        \
  X(current_context, cuCtxGetCurrent, (Handle*))                                                                      \
  X(push_context, cuCtxPushCurrent_v2, (Handle))                                                                      \
  X(pop_context, cuCtxPopCurrent_v2, (Handle*))                                                                       \
  X(context_device, cuCtxGetDevice, (int*))                                                                           \
  X(synchronize_context, cuCtxSynchronize, ())                                                                        \
  X(load_library, cuLibraryLoadData, (Handle*, const void*, int*, void**, unsigned, int*, void**, unsigned))          \
  X(unload_library, cuLibraryUnload, (Handle))                                                                        \
  X(get_kernel, cuLibraryGetKernel, (Handle*, Handle, const char*))                                                   \
  X(get_function, cuKernelGetFunction, (Handle*, Handle))                                                             \
  X(kernel_attribute, cuKernelGetAttribute, (int*, int, Handle, int))                                                 \
  X(set_kernel_attribute, cuKernelSetAttribute, (int, int, Handle, int))                                              \
  X(launch, cuLaunchKernelEx, (const LaunchConfig*, Handle, void**, void**))                                          \
  X(allocate, cuMemAlloc_v2, (void**, size_t))                                                                        \
  X(free, cuMemFree_v2, (void*))                                                                                      \
  X(create_pool, cuMemPoolCreate, (Handle*, const PoolProperties*))                                                   \
  X(set_pool_attribute, cuMemPoolSetAttribute, (Handle, int, void*))                                                  \
  X(allocate_async, cuMemAllocFromPoolAsync, (void**, size_t, Handle, Handle))                                        \
  X(free_async, cuMemFreeAsync, (void*, Handle))                                                                      \
  X(copy_async, cuMemcpyAsync, (void*, const void*, size_t, Handle))                                                  \
  X(fill_async, cuMemsetD8Async, (void*, unsigned char, size_t, Handle))                                              \
  X(create_stream, cuStreamCreate, (Handle*, unsigned))                                                               \
  X(destroy_stream, cuStreamDestroy_v2, (Handle))                                                                     \
  X(synchronize_stream, cuStreamSynchronize, (Handle))                                                                \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int*))                                                 \
  X(is_capturing, cuStreamIsCapturing, (Handle, int*))                                                                \
  X(begin_capture, cuStreamBeginCapture_v2, (Handle, int))                                                            \
  X(end_capture, cuStreamEndCapture, (Handle, Handle*))                                                               \
  X(instantiate_graph, cuGraphInstantiateWithFlags, (Handle*, Handle, unsigned long long))                            \
  X(launch_graph, cuGraphLaunch, (Handle, Handle))                                                                    \
  X(destroy_graph, cuGraphDestroy, (Handle))                                                                          \
  X(destroy_executable, cuGraphExecDestroy, (Handle))                                                                 \
  X(create_event, cuEventCreate, (Handle*, unsigned))                                                                 \
  X(record_event, cuEventRecord, (Handle, Handle))                                                                    \
  X(elapsed_milliseconds, cuEventElapsedTime, (float*, Handle, Handle))                                               \
  X(destroy_event, cuEventDestroy_v2, (Handle))                                                                       \
  X(encode_tensor_map, cuTensorMapEncodeTiled,                                                                        \
    (TensorMap*, int, uint32_t, const void*, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*, int, \
     int, int, int))

struct Driver {
#define TILEFOLD_DECLARE(member, name, parameters) \
  Result(*member) parameters = nullptr;  // NOLINT(bugprone-macro-parentheses)
  TILEFOLD_DRIVER_FUNCTIONS(TILEFOLD_DECLARE)
#undef TILEFOLD_DECLARE
};

/// Why CUDA cannot be used in this process, or an empty string if it can.
const std::string& unavailable_reason();

/// Throws in a child that was forked after this library started the driver, which is of no use to the child.
void check_not_forked();

/// Throws a `device` error for either of those reasons.
const Driver& driver();

/// The CUDA version that the driver supports, as 1000 * major + 10 * minor; 0 if there is no driver.
int driver_version();

/// Throws unless `result` is success. `action` completes "CUDA could not ...".
void check(Result result, const char* action);

}  // namespace tilefold::cuda
