// A stand-in for NVIDIA's driver that describes an H100 with 1 GiB, keeps its memory on the host, and runs no kernel.
// It lets the handling of faults be tested where there is no GPU.
#include <cstring>
#include <new>

#include "cuda/runtime/driver.hpp"

using namespace tilefold::cuda;

constexpr std::align_val_t kAlignment{256};

extern "C" {

Result cuDriverGetVersion(int* version) { return *version = 13000, 0; }
Result cuDeviceGetCount(int* count) { return *count = 1, 0; }
Result cuDevicePrimaryCtxRetain(Handle* context, int) { return *context = context, 0; }
Result cuLibraryGetKernel(Handle* kernel, Handle, const char*) { return *kernel = kernel, 0; }
Result cuLibraryLoadData(Handle*, const void* image, int*, void**, unsigned, int*, void**, unsigned) {
  return std::memcmp(image, "\177ELF", 4) == 0 ? 0 : 200;
}

Result cuDeviceGetAttribute(int* value, int which, int) {
  *value = which == kAttributeMultiprocessors ? 132
           : which == kAttributeMajor         ? 9
           : which == kAttributeSharedOptIn   ? 227 << 10
                                              : 0;
  return 0;
}

Result cuMemAlloc_v2(void** data, size_t bytes) {
  *data = bytes <= size_t{1} << 30 ? operator new(bytes, kAlignment, std::nothrow) : nullptr;
  return *data != nullptr ? 0 : kOutOfMemory;
}
Result cuMemFree_v2(void* data) { return operator delete(data, kAlignment), 0; }
Result cuMemAllocFromPoolAsync(void** data, size_t bytes, Handle, Handle) { return cuMemAlloc_v2(data, bytes); }
Result cuMemFreeAsync(void* data, Handle) { return cuMemFree_v2(data); }
Result cuMemcpyAsync(void* to, const void* from, size_t bytes, Handle) { return std::memcpy(to, from, bytes), 0; }
}
