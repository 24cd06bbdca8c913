// One pass of one layer without its data, in the one form that explaining, timing, tuning and compiling work on.
#pragma once

#include "measure/scenes.hpp"
#include "plan/tuning_file.hpp"

namespace tilefold {

class Job {
 public:
  struct Facts {
    Device device;
    Precision precision;
    double flops, least_bytes;
  };

  virtual ~Job() = default;
  [[nodiscard]] virtual Facts facts() const = 0;
  [[nodiscard]] virtual Scene scene() const = 0;
  /// Every algorithm's answer, in the order of its list.
  [[nodiscard]] virtual std::vector<AlgorithmInfo> explain() const = 0;
  /// The algorithm of this name or, without one, the one that a call gets. Throws if it cannot run the job.
  [[nodiscard]] virtual Entrant enter(const std::string& algorithm) const = 0;
  /// The algorithm that a call gets if nothing is tuned.
  [[nodiscard]] virtual std::string untuned() const = 0;
  [[nodiscard]] virtual TuningKey key() const = 0;
  [[nodiscard]] virtual int tilings(const std::string& algorithm) const = 0;

  /// Each algorithm that can run the job, in each of its tilings. The reference is among them only if it is the only
  /// one.
  [[nodiscard]] std::vector<Entrant> usable() const;
};

/// A convolution without its data: the addresses are null, no stride is negative, and the weights are not blocked.
struct Workload {
  Operator op = Operator::conv;
  ConvTensors tensors{};
  ConvOptions options{};
};

/// Each of these validates its call. The context's executor must outlive the job.
std::unique_ptr<Job> forward_job(const Workload& workload, const Context& context = {});

/// The gradients of the workload's layer without its prologue and epilogue. Each lies as its tensor does. A run of the
/// input gradient includes its packing, as it does in training.
std::unique_ptr<Job> input_gradient_job(const Workload& workload, const Context& context = {});
std::unique_ptr<Job> weight_gradient_job(const Workload& workload, const Context& context = {});

/// Dense tensors without data, all in one format.
CarafeTensors describe_carafe(const TensorDesc& x, const CarafeOptions& options, MemoryFormat format);
std::unique_ptr<Job> carafe_job(CarafePass pass, const CarafeTensors& tensors, const CarafeOptions& options);

std::unique_ptr<Job> norm_job(const NormProblem& problem, const std::string& pinned = {});

}  // namespace tilefold
