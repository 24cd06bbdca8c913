// The host's side of norm.cu. It serves converted PyTorch models alone, whose own group norm and instance norm
// would take a channels-last tensor back to channels-first between two convolutions.
#pragma once

#include "cuda/norm/norm_arguments.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {

/// x is dense [batch][pixels][channels]. It, y and their gradients are aligned to 16 bytes.
struct NormProblem {
  int device = 0;
  int64_t batch = 1, pixels = 1, channels = 1, groups = 1;
  float eps = 0;
  DType x_dtype = DType::float32, y_dtype = DType::float32, parameter_dtype = DType::float32;
};

class Norm {
 public:
  /// Of batch * channels, which keeps the sums' indices in 32 bits.
  static constexpr int64_t kMostPlanes = int64_t{1} << 26;

  Norm(const NormProblem& problem, const Target& target);

  [[nodiscard]] size_t workspace_bytes() const;
  [[nodiscard]] Program program(bool backward) const;
  void compile(bool backward) const { module(backward); }
  /// The pass is backward if `dy` is given. The workspace is aligned to 16 bytes.
  void run(const NormTensors& tensors, void* workspace, const Context& context) const;

 private:
  const Module& module(bool backward) const;  // NOLINT(modernize-use-nodiscard)
  [[nodiscard]] int64_t sum_count() const;

  NormProblem problem_;
  Target target_;
  int64_t vector_;
  NormArguments arguments_{};
  std::array<LazyModule, 2> modules_;
};

}  // namespace tilefold::cuda
