// Checks and times weight-gradient kernels on random data of its own, as `Testbed` does the forward ones.
#pragma once

#include "measure/testbed.hpp"
#include "operators/backward.hpp"

namespace tilefold {

class WeightGradientTestbed {
 public:
  /// The weight gradient of the workload's layer without its epilogue: dy lies as its y does, and dw as its w.
  explicit WeightGradientTestbed(const Workload& workload, const Context& context = {});

  /// What to ask an algorithm.
  [[nodiscard]] const Request& request() const { return request_; }

  /// Throws if the result is wrong.
  [[nodiscard]] Measurement measure(const WeightGradientKernel& kernel, double budget_seconds) const;

 private:
  Request request_;
  Context context_;
  ConstTensorView x_, y_;  // the problem's, of the first set
  TensorView w_;
  int64_t sets_ = 1;
  Memory x_memory_, y_memory_, w_memory_;
  std::vector<reference::Sample> samples_;
};

}  // namespace tilefold
