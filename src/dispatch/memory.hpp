// Owned memory on either device.
#pragma once

#include <functional>
#include <memory>

#include "tilefold/context.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

class Memory {
 public:
  static constexpr size_t kMostLentBytes = 64 << 20, kMostOfferedBytes = 512 << 20;

  Memory() = default;
  /// Memory that any thread or stream may use.
  Memory(Device device, size_t bytes);
  /// Another allocator's memory, which `release` gives back.
  Memory(Buffer buffer, std::function<void(void*)> release)
      : data_(buffer.data, std::move(release)), bytes_(buffer.bytes) {}
  /// Memory for what many calls will read. On the CPU, a large block asks for huge pages.
  static Memory lasting(Device device, size_t bytes);
  /// Memory for one call. On CUDA it is allocated and freed in the order of the context's stream, without waiting. On
  /// the CPU, each thread keeps one lasting block of up to `kMostLentBytes` to lend, until it ends. It keeps one of up
  /// to `kMostOfferedBytes` only for as long as the system has no other use for the pages.
  static Memory scratch(Device device, size_t bytes, const Context& context);

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] Buffer buffer() const { return {data_.get(), bytes_}; }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  size_t bytes_ = 0;
};

/// A caller's source of memory. On CUDA, what it gives is valid in the order of the stream of the call that asks.
using Allocator = std::function<Memory(Device device, size_t bytes)>;

/// Copies within `device` or between it and the host, after the work on the context's stream, and waits for the copy.
void copy_memory(Device device, void* to, const void* from, size_t bytes, const Context& context = {});

}  // namespace tilefold
