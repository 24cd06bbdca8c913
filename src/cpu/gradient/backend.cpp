#include "cpu/gradient/backend.hpp"

#include <vector>

#include "reference/gradient.hpp"

namespace tilefold::cpu {

std::span<const WeightGradientAlgorithm> weight_gradient_algorithms() {
  // Never destroyed: other threads may still run at exit.
  static const auto& list = *new std::vector{reference::weight_gradient_algorithm()};
  return list;
}

std::unique_ptr<const SlopeKernel> plan_slope(const Slope& slope, const Target&) {
  return reference::plan_slope(slope);
}

}  // namespace tilefold::cpu
