// Times many tilings of each layer on a GPU, and lets fit.py fit the halo kernels' cost models to those times. The
// same for the CPU, with fit_cpu.py.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/process.hpp"
#include "cuda/conv/halo/plan.hpp"
#include "cuda/gradient/halo/halo_plan.hpp"
#include "measure/job.hpp"
#include "plan/backward.hpp"

namespace tilefold::calibrate {

/// What is planned for where there is no GPU: an H100, under TILEFOLD_ARCH.
inline const Target kH100 = cuda::capped_target({132, 90, 227 << 10}, environment("TILEFOLD_ARCH"));

struct NamedWorkload {
  std::string name;  ///< the layer's and the mode's
  Workload workload;
  Problem problem;  ///< of the weight gradient, if that is what the algorithm computes
};

/// Up to `count` kernels of one algorithm: those with the lowest estimates, and others that differ from them widely.
std::vector<std::unique_ptr<const cuda::DeviceKernel>> candidates(const Problem& problem, const Target& target,
                                                                  const std::string& algorithm, size_t count);

std::vector<std::unique_ptr<const cuda::WeightKernel>> gradient_candidates(const Problem& problem, const Target& target,
                                                                           const std::string& algorithm, size_t count);

/// Prints a line for each candidate: name, microseconds, estimate, microseconds to pack, detail.
void measure(const std::vector<NamedWorkload>& workloads, const std::string& algorithm, size_t count);

/// Compiles each layer's first candidate with no GPU, prints its resources, and writes its cubin into `folder`.
void inspect(const std::vector<NamedWorkload>& workloads, const std::string& algorithm, const std::string& folder);

/// `times` is a file of the lines of `measure`. Prints three lines of numbers: the present rates, and each time's layer
/// and its cycles. Then, for each line of rates on standard input, prints the cycles that the model estimates.
void serve_model(const std::vector<NamedWorkload>& workloads, const std::string& algorithm, const std::string& times);

/// Prints the rates, which are this processor's unless given. Then a line for each plan, with tabs between its layer,
/// its detail, its seconds and their estimate, the rates that led to it, and the estimate's slope by each.
void measure_cpu(const std::vector<NamedWorkload>& workloads, const std::vector<double>& given);

}  // namespace tilefold::calibrate
