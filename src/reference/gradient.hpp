// The weight gradient and the slopes of the activations as plain loops in double.
#pragma once

#include "plan/gradient.hpp"

namespace tilefold::reference {

/// gradient * activation'(saved), by the rules of `Slope`.
double through_slope(const Activation& activation, bool saved_is_output, double saved, double gradient);

/// One element of the weight gradient. `out` and `in` count within the group, and `period` is as in `Inputs`.
double weight_gradient_at(const Problem& problem, const void* x, const void* y, int64_t period, int64_t group,
                          int64_t out, int64_t in, const Index3& tap);

WeightGradientAlgorithm weight_gradient_algorithm();

std::unique_ptr<const SlopeKernel> plan_slope(const Slope& slope);

}  // namespace tilefold::reference
