#include "dispatch/memory.hpp"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "core/process.hpp"
#include "cuda/runtime/device.hpp"

namespace tilefold {
namespace {

// Kernels stream through packed weights and scatter over their workspace. On huge pages neither misses the TLB, and the
// workspace covers the second-level cache evenly.
constexpr size_t kLeastHugeBytes = kHugePageBytes / 2;
constexpr size_t kLeastLentBytes = 256 << 10;

size_t whole_pages(size_t bytes) { return (bytes + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes; }

// The calling thread's block while it is not lent, or null once the thread's destructors have taken it.
Memory* spare_block() {
  thread_local bool ended = false;
  thread_local struct Spare {
    ~Spare() { ended = true; }
    Memory memory;
  } spare;
  return ended ? nullptr : &spare.memory;
}

}  // namespace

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

Memory Memory::lasting(Device device, size_t bytes) {
  if (device.kind == DeviceKind::cuda || bytes < kLeastHugeBytes) return {device, bytes};
  Memory memory;
  // The last page is a huge one only if the block fills enough of it.
  memory.data_ = map_huge_pages(bytes, (bytes + kHugePageBytes - kLeastHugeBytes) / kHugePageBytes * kHugePageBytes);
  if (!memory.data_) return {device, bytes};
  memory.bytes_ = bytes;
  return memory;
}

Memory Memory::scratch(Device device, size_t bytes, const Context& context) {
  if (bytes == 0) return {};
  Memory memory;
  if (device.kind == DeviceKind::cpu) {
    Memory* spare = spare_block();
    if (spare == nullptr || bytes < kLeastLentBytes || bytes > kMostOfferedBytes) return lasting(device, bytes);
    // The block leaves its place while it is lent, since an executor may start another call on this thread meanwhile.
    const auto block = std::make_shared<Memory>(std::exchange(*spare, {}));
    if (block->bytes_ < bytes) {
      *block = {};
      *block = lasting(device, whole_pages(bytes));
    }
    memory.data_ = {block->data(), [block, bytes](void*) {
                      Memory* place = spare_block();
                      if (place == nullptr || place->bytes_ >= block->bytes_) return;
                      // An earlier call has offered whatever this one did not use.
                      const size_t used = std::max(whole_pages(bytes), kMostLentBytes) - kMostLentBytes;
                      if (used == 0 || offer_pages(static_cast<char*>(block->data()) + kMostLentBytes, used))
                        *place = std::move(*block);
                    }};
    memory.bytes_ = bytes;
    return memory;
  }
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
