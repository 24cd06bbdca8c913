// From a suite's layer to its tensors and its job.
#pragma once

#include "measure/job.hpp"
#include "suite.hpp"

namespace tilefold::cli {

/// What a suite leaves to its user.
struct Form {
  Device device{};
  DType dtype = DType::float32;
  MemoryFormat layout = MemoryFormat::channels_last;
  std::optional<int64_t> c0{};  ///< set where activations are blocked; 0 for 32 bytes
};

/// The type of the tensors that take this precision as their own.
DType dtype_of(Precision precision);

/// Why the layer's operator has no such pass or form; empty if it has.
std::string reason_to_skip(const SuiteLayer& layer, const Form& form);

/// A convolution's, with a bias. An 8-bit one has that type in and out, and int8 weights with a scale per channel.
Workload workload_of(const SuiteLayer& layer, const Form& form);

struct DescribedJob {
  std::unique_ptr<Job> job;
  std::vector<std::pair<const char*, Dims>> shapes;  ///< of its large tensors, by name
};

/// Throws for a fault in the layer's geometry.
DescribedJob job_of(const SuiteLayer& layer, const Form& form);

}  // namespace tilefold::cli
