// Checks and times the kernels of one pass of CARAFE, in the way that Testbed does a convolution's.
#pragma once

#include "measure/testbed.hpp"
#include "operators/carafe.hpp"

namespace tilefold {

/// Dense tensors without data, all in one format.
CarafeTensors describe_carafe(const TensorDesc& x, const CarafeOptions& options, MemoryFormat format);

class CarafeTestbed {
 public:
  /// The tensors' addresses are null, and no stride is negative.
  CarafeTestbed(CarafePass pass, const CarafeTensors& tensors, const CarafeOptions& options);

  [[nodiscard]] const CarafeProblem& problem() const { return problem_; }
  /// Throws if the result is wrong. With a budget of 0 it only checks.
  [[nodiscard]] Measurement measure(const CarafeKernel& kernel, double budget_seconds) const;

 private:
  CarafeTensors tensors_;  // of the first set
  CarafeProblem problem_;
  int64_t sets_ = 1;
  std::array<Memory, 4> memory_;
  std::vector<reference::Sample> samples_;
};

}  // namespace tilefold
