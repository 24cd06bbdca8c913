// The host's side of hopper.cuh: the spelling of wgmma, and tensor maps.
#pragma once

#include <algorithm>

#include "cuda/device/formats.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/program.hpp"

namespace tilefold::cuda {

/// What a tensor map allows: a box's extent, the step within it, and a stride in elements.
constexpr int64_t kLargestBox = 256, kLargestTmaStep = 8, kLargestTmaStride = int64_t{1} << 37;

/// One wgmma of 64 rows and 32 bytes of depth, with both operands in shared memory.
inline double shared_cycles_of(int64_t columns) { return 16 + static_cast<double>(columns) / 4; }
inline double tensor_cycles_of(int64_t columns) {
  return std::max(static_cast<double>(columns) / 2, shared_cycles_of(columns));
}

/// The reason for declining a chip without kWgmma.
std::string lacks_wgmma(const Target& target);

/// With `transposed`, both operands have the reduction as their outer axis, which only 16-bit types can.
void define_wgmma(Program& program, const Problem& problem, int columns, bool transposed = false);

/// All of a tensor map of five axes but its address.
class MapShape {
 public:
  /// `swizzle_bytes` is the width of a row in shared memory, or 0 for no swizzle.
  MapShape(Type type, int64_t swizzle_bytes);

  /// A load takes `box` elements along the axis, `step` apart. Place 0 is the innermost, and is dense.
  void set(int place, int64_t extent, int64_t stride_bytes, int64_t box, int64_t step);
  [[nodiscard]] TensorMap at(const void* address) const;

 private:
  int type_, swizzle_;
  std::array<uint64_t, 5> extents_{};
  std::array<uint64_t, 4> strides_{};
  std::array<uint32_t, 5> box_{}, steps_{};
};

}  // namespace tilefold::cuda
