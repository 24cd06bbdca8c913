// One validated pass of group norm, as plain numbers. Instance norm is the case of one channel to a group.
//
// With a group's mean m and r = 1 / sqrt(variance + eps), over its channels and pixels in one sample, and h = (x - m)
// r:
//   y = h * weight + bias
//   dx = r * (g - mean(g) - h * mean(g * h)), where g = dy * weight
//   dweight = the sum of dy * h, and dbias that of dy, over the samples and the pixels
#pragma once

#include "tilefold/tensor.hpp"

namespace tilefold {

/// x, y and their gradients are dense [batch][pixels][channels], and aligned to 16 bytes.
struct NormProblem {
  /// Of batch * channels, which keeps the sums' indices in 32 bits.
  static constexpr int64_t kMostPlanes = int64_t{1} << 26;

  bool backward = false;
  Device device{};
  int64_t batch = 1, pixels = 1, channels = 1, groups = 1;
  float eps = 0;
  DType x_dtype = DType::float32, y_dtype = DType::float32, parameter_dtype = DType::float32;

  [[nodiscard]] int64_t elements() const { return batch * pixels * channels; }
  [[nodiscard]] double flops() const;
  /// Each large tensor read or written once.
  [[nodiscard]] double least_bytes() const;
  bool operator==(const NormProblem&) const = default;
};

/// The forward pass. Reads the shape, type and device of x, but not its strides.
NormProblem make_norm_problem(const TensorDesc& x, DType y_dtype, DType parameter_dtype, int64_t groups, float eps);

}  // namespace tilefold
