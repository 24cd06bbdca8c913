// Nearest upsampling in a convolution.
#pragma once

#include "core/upsampling.hpp"

namespace tilefold {

/// What a Plan does before its kernel packs, where x is upsampled: it sums the taps into the end of the packed buffer.
class UpsamplingSteps {
 public:
  /// `info` is the kernel's own.
  UpsamplingSteps(const ConvTensors& tensors, const ConvOptions& options, AlgorithmInfo info);

  /// With room for the summed weights.
  [[nodiscard]] const AlgorithmInfo& info() const { return info_; }
  void compile() const;
  /// Gives the weights to pack. `packed` is aligned, and the context complete, as kernels need them.
  const void* sum_taps(const void* w, void* packed, void* fingerprint, const Context& context) const;

 private:
  AlgorithmInfo info_;
  Device device_;
  TapSums sums_;
  size_t summed_offset_;
};

}  // namespace tilefold
