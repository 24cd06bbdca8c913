// Memory that shows stray accesses. Every byte starts as 0xff, which is NaN in each floating-point type.
// On the host, the memory touches a protected page at its start or its end. On a GPU it lies between poisoned bands.
#pragma once

#include <functional>
#include <vector>

#include "dispatch/memory.hpp"

namespace tilefold::testing {

enum class Edge { start, end };

class GuardedBytes {
 public:
  GuardedBytes(Device device, size_t bytes, Edge edge);
  ~GuardedBytes();
  GuardedBytes(const GuardedBytes&) = delete;
  GuardedBytes& operator=(const GuardedBytes&) = delete;

  [[nodiscard]] char* host() const { return host_; }
  /// On the device, where it is aligned as `host()` is, up to 16 bytes.
  [[nodiscard]] Buffer buffer() const { return {data_, bytes_}; }
  void upload() const;
  /// Copies back from a GPU. Returns false if anything around the memory was written.
  [[nodiscard]] bool download() const;

 private:
  Device device_;
  size_t bytes_, inner_bytes_;
  char *mapping_, *inner_, *host_, *data_;
  Memory remote_;
};

class GuardedTensor {
 public:
  GuardedTensor(const TensorDesc& desc, Edge edge);

  [[nodiscard]] void* host() const { return memory_.host() + origin_; }
  [[nodiscard]] TensorView view() const { return {static_cast<char*>(memory_.buffer().data) + origin_, desc_}; }
  /// Sets the elements in row-major order of the shape, and uploads them.
  void fill(const std::function<double()>& next) const;
  void upload() const { memory_.upload(); }
  /// Downloads. Returns false if anything but the tensor's elements was written.
  [[nodiscard]] bool fetch() const;
  /// The host's elements, in row-major order of the shape.
  [[nodiscard]] std::vector<double> values() const;

 private:
  TensorDesc desc_;
  int64_t origin_;
  GuardedBytes memory_;
};

}  // namespace tilefold::testing
