// One case's backward pass on one device, in guarded memory. The verdict is that of the same pass in float64 on the
// CPU, where only the reference kernels run.
#pragma once

#include "support/trial.hpp"
#include "tilefold/backward.hpp"

namespace tilefold::testing {

struct Wanted {
  bool dx = true;
  bool dw = true;
};

/// dy lies as the case's y does, dx as x and dw as w. The case's bias and residual ask for dbias and dresidual, and
/// `float32_bias` makes dbias and dw float32. An in-place residual makes dresidual dy itself.
class BackwardTrial {
 public:
  explicit BackwardTrial(const Case& c, Device device = kCpu, Wanted wanted = {});

  [[nodiscard]] const BackwardTensors& tensors() const { return tensors_; }
  /// Poisons the gradients, and runs in a guarded workspace of just the size that the plan asks for.
  [[nodiscard]] ::testing::AssertionResult run(const BackwardPlan& plan, const Context& context = {}) const;
  [[nodiscard]] ::testing::AssertionResult run(size_t workspace_bytes, const std::function<void(Buffer)>& pass) const;
  [[nodiscard]] ::testing::AssertionResult verify() const;
  /// All gradients' elements after a run, for comparing runs.
  [[nodiscard]] std::vector<double> values() const;

 private:
  void fill_dy() const;

  Case case_;
  Device device_;
  Edge edge_;
  BackwardTensors tensors_;
  std::optional<GuardedTensor> x_, w_, dy_, saved_;
  std::array<std::optional<GuardedTensor>, 4> gradients_;  // dx, dw, dbias, dresidual
  mutable std::array<std::vector<double>, 4> expected_;    // worked out by the first `verify`
};

/// The case with no bias, residual, scale or activation, so that only the kernels of dx and dw run.
Case without_epilogue(Case c);

/// Runs and verifies the backward pass, with the algorithm that the case's options pin, or else the default ones.
::testing::AssertionResult backward_passes(const Case& c, Device device = kCpu, Wanted wanted = {},
                                           const Context& context = {});

}  // namespace tilefold::testing
