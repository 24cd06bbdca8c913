// The CUDA back end's part of the backward pass.
#pragma once

#include "plan/gradient.hpp"

namespace tilefold::cuda {

std::span<const WeightGradientAlgorithm> weight_gradient_algorithms();

std::unique_ptr<const SlopeKernel> plan_slope(const Slope& slope, const Target& target);

}  // namespace tilefold::cuda
