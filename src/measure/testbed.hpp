// Checks and times the plans of one layer on random data of its own. Benchmarks and tuning both measure with this.
//
// Each input repeats one random block of prime length. So a tensor of any size is filled by a few copies on its device,
// the reference needs only the block, and no wrong stride lands on equal values.
#pragma once

#include <span>
#include <vector>

#include "operators/memory.hpp"
#include "reference/check.hpp"

namespace tilefold {

/// A call without its data: the addresses are null, no stride is negative, and the weights are not blocked.
struct Workload {
  Operator op = Operator::conv;
  ConvTensors tensors{};
  ConvOptions options{};
};

/// A plan for each algorithm that can run the workload. The reference is among them only if it is the only one.
std::vector<Plan> usable_plans(const Workload& workload, const Context& context = {});

/// Runs the tasks on all of the host's cores, and drops what they throw.
void try_side_by_side(size_t count, const std::function<void(size_t)>& task);

/// Compiles the plans on all of the host's cores. A plan that fails here fails again, and is reported, when it is used.
void compile_together(std::span<const Plan> plans);

struct Measurement {
  reference::Deviation deviation;
  double seconds = 0;  ///< the median run, with the weights packed beforehand
  double pack_seconds = 0;
};

class Testbed {
 public:
  /// How long each plan is timed for, unless one run takes longer. A GPU's timings are the steadier.
  static double default_seconds(Device device) { return device.kind == DeviceKind::cuda ? 0.02 : 0.1; }
  static constexpr double kMostSeconds = 3600;

  /// Uses the context's executor, but streams of its own.
  explicit Testbed(const Workload& workload, const Context& context = {});

  /// Runs the plan into a poisoned output, holds samples of that against the reference, and then times it, unless the
  /// budget is 0. On CUDA the runs are replayed from a graph, and take turns over sets of tensors that together exceed
  /// the L2 cache.
  /// Throws if the result is wrong.
  [[nodiscard]] Measurement measure(const Plan& plan, double budget_seconds) const;
  /// The same for a kernel of `problem()` that no algorithm offered, such as a tiling that a cost model is fitted to.
  [[nodiscard]] Measurement measure(const Kernel& kernel, double budget_seconds) const;

  [[nodiscard]] const Problem& problem() const { return problem_; }

 private:
  using Step = std::function<void(const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context)>;

  [[nodiscard]] Measurement measure_steps(size_t packed_bytes, size_t workspace_bytes, const Step& pack_step,
                                          const Step& run_step, double budget_seconds) const;
  [[nodiscard]] ConvTensors tensors_of_set(int64_t set) const;
  [[nodiscard]] reference::Deviation deviation() const;

  ConvTensors tensors_;  // of the first set
  Problem problem_;
  Context context_;
  int64_t sets_ = 1;
  size_t held_bytes_ = 0;
  Memory x_, w_, y_, bias_, residual_, w_scale_, w_zero_point_;
  std::vector<reference::Sample> samples_;
};

}  // namespace tilefold
