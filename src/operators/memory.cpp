#include "operators/memory.hpp"

#include <cstring>
#include <new>

#include "cuda/device.hpp"

namespace tilefold {

Memory::Memory(Device device, size_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
  if (device.kind == DeviceKind::cuda) {
    data_ = {cuda::allocate(device.index, bytes), [device](void* data) { cuda::release(device.index, data); }};
    return;
  }
  constexpr std::align_val_t kAlignment{kBufferAlignment};
  data_ = {operator new(bytes, kAlignment, std::nothrow), [](void* data) { operator delete(data, kAlignment); }};
  if (!data_) fail(ErrorCode::out_of_memory, "could not allocate ", bytes, " bytes on the CPU");
}

Memory Memory::scratch(Device device, size_t bytes, const Context& context) {
  if (device.kind != DeviceKind::cuda || bytes == 0) return {device, bytes};
  Memory memory;
  memory.data_ = {
      cuda::allocate_on_stream(device.index, bytes, context.stream),
      [device, stream = context.stream](void* data) { cuda::release_on_stream(device.index, data, stream); }};
  memory.bytes_ = bytes;
  return memory;
}

void copy_memory(Device device, void* to, const void* from, size_t bytes, const Context& context) {
  if (bytes == 0) return;
  if (device.kind == DeviceKind::cuda) {
    cuda::copy_and_wait(device.index, to, from, bytes, context.stream);
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace tilefold
