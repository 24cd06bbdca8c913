// One case on one device: seeded inputs and a poisoned output in guarded memory, and the verdict of the reference.
#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "cuda/runtime/driver.hpp"
#include "support/cases.hpp"
#include "support/guarded.hpp"

#define TILEFOLD_SKIP_WITHOUT_GPU() \
  if (!::tilefold::cuda::unavailable_reason().empty()) GTEST_SKIP() << ::tilefold::cuda::unavailable_reason()

namespace tilefold::testing {

constexpr Device kCpu{}, kGpu{DeviceKind::cuda, 0};

/// Claims any number of threads, and runs their jobs on the caller's, last first.
class PretendThreads final : public Executor {
 public:
  explicit PretendThreads(int count) : count_(count) {}
  [[nodiscard]] int concurrency() const override { return count_; }
  void run(int count, Job job, void* state) override {
    for (int i = count - 1; i >= 0; --i) job(state, i);
  }

 private:
  int count_;
};

class Trial {
 public:
  explicit Trial(const Case& c, Device device = kCpu);

  [[nodiscard]] const ConvTensors& tensors() const { return tensors_; }
  [[nodiscard]] const GuardedTensor& x() const { return *x_; }
  [[nodiscard]] const GuardedTensor& w() const { return *w_; }
  [[nodiscard]] const GuardedTensor& y() const { return *y_; }

  /// Poisons the output or, if it is the residual too, refills it.
  void reset() const;
  /// Resets, then packs and runs in guarded buffers of just the sizes that the plan asks for. Checks that the
  /// padding of a blocked output is 0. That of blocked inputs is NaN.
  [[nodiscard]] ::testing::AssertionResult run(const Plan& plan, const Context& context = {}) const;
  /// Fetches the output and holds it against the reference: all of it, or `samples` elements.
  [[nodiscard]] ::testing::AssertionResult verify(int64_t samples = std::numeric_limits<int64_t>::max()) const;

 private:
  void fill_quantized();
  void block_inputs(const TensorDesc& w);
  [[nodiscard]] int64_t out_channels() const;

  Case case_;
  Device device_;
  Edge edge_;
  ConvTensors tensors_;
  std::optional<GuardedTensor> x_, w_, y_, bias_, residual_, w_scale_, w_zero_point_, blocked_w_;
};

/// Runs and verifies the case with the algorithm that its options pin, or else the default one.
::testing::AssertionResult passes(const Case& c, Device device = kCpu, const Context& context = {});

}  // namespace tilefold::testing
