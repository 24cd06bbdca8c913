// Layers at the sizes where 16-bit grids and 32-bit offsets fail, and the layers that broke other libraries. Inputs
// repeat a random block and outputs are sampled, the last element included, so the host never holds a GPU's tensor.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "core/text.hpp"
#include "core/views.hpp"
#include "measure/job.hpp"
#include "support/cases.hpp"

namespace tilefold::testing {

/// Past the 65535 blocks of a CUDA grid's second and third axes, with room for samples beyond.
constexpr int64_t kLongAxis = 70001;

/// The quick tier runs in CI. The slow one has gigabytes of tensors or teraflops of work.
enum class Tier { quick, slow };

/// One test, which becomes CpuQuick.name, GpuSlow.name and so on.
struct Check {
  Tier tier;
  std::string name;
  size_t bytes;                                      ///< about what it allocates on its device
  std::function<void()> run;                         ///< may throw
  std::vector<std::function<void()>> compiles = {};  ///< done for all tests ahead of the first, on every core
};
using Checks = std::vector<Check>;

void add_edge_cases(Checks& checks, Device device);
void add_convolutions(Checks& checks, Device device);
void add_gradients(Checks& checks, Device device);
void add_carafe(Checks& checks, Device device);
void add_layouts(Checks& checks, Device device);

/// The case with all its activations in one layout and type. 8-bit layers get 8-bit outputs and a scale per channel.
Case recast(Case c, DType dtype, Layout layout);
inline const char* name_of(Layout layout) { return layout == Layout::channels_last ? "last" : "first"; }
inline size_t bytes_of(const TensorDesc& tensor) { return byte_range(tensor).end; }
inline int64_t offset_of(const TensorDesc& tensor, const Dims& at) {
  return std::inner_product(at.begin(), at.end(), tensor.strides.begin(), int64_t{0});
}

/// Checks the job with each of these algorithms; an empty name pins nothing.
Check job_check(Tier tier, std::string name, const std::shared_ptr<const Job>& job,
                const std::vector<std::string>& algorithms);
/// Checks the case's forward pass with each of these algorithms.
Check convolution_check(Tier tier, std::string name, const Case& c, Device device,
                        const std::vector<std::string>& algorithms);
/// Checks the case's backward pass with each of these pins in turn.
Check gradient_check(Tier tier, std::string name, const Case& c, Device device, const std::vector<std::string>& pins);

/// Layers that pass one limit in different ways, so that every algorithm takes at least one.
struct Family {
  Tier tier;
  std::string name;
  std::vector<std::pair<std::string, Case>> layers;
  std::vector<std::pair<DType, Layout>> forms;  ///< each layer runs in all of these
};
std::vector<Family> families(Device device);

}  // namespace tilefold::testing
