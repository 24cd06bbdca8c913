// Nearest upsampling in a convolution.
#pragma once

#include <optional>

#include "core/upsampling.hpp"
#include "layout/move.hpp"

namespace tilefold {

/// What a Plan does around its kernel where x is upsampled. It sums the taps into the end of the packed buffer or,
/// where they cannot be summed, repeats x into the end of the workspace.
class UpsamplingSteps {
 public:
  /// `info` is the kernel's own.
  UpsamplingSteps(const ConvTensors& tensors, const ConvOptions& options, AlgorithmInfo info);

  /// With room for the summed weights or the upsampled copy.
  [[nodiscard]] const AlgorithmInfo& info() const { return info_; }
  void compile() const;
  /// Gives the weights to pack. `packed` is aligned, and the context complete, as kernels need them.
  const void* sum_taps(const void* w, void* packed, void* fingerprint, const Context& context) const;
  /// Gives the input to read. `workspace` is aligned too.
  const void* repeat(const void* x, void* workspace, const Context& context) const;

 private:
  AlgorithmInfo info_;
  Device device_;
  std::optional<TapSums> sums_;
  std::optional<layout::Move> repeat_;  // of one copy along z
  int64_t z_copies_ = 0, z_step_ = 0;
  size_t offset_ = 0;      // in the packed buffer, or in the workspace
  const void* planned_x_;  // for its alignment
};

}  // namespace tilefold
