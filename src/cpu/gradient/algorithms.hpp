// The CPU's kernels of the backward pass, on any instruction set.
#pragma once

#include <vector>

#include "cpu/microkernels/contract.hpp"
#include "plan/gradient.hpp"

namespace tilefold::cpu::gradient {

WeightGradientOffer plan_direct(const Problem& problem, const Microkernels& isa, const Target& target);
WeightGradientOffer plan_mirrored(const Problem& problem, const Microkernels& isa, const Target& target);
WeightGradientOffer plan_depthwise(const Problem& problem, const Microkernels& isa, const Target& target);
WeightGradientOffer plan_planar(const Problem& problem, const Microkernels& isa, const Target& target);
WeightGradientOffer plan_winograd(const Problem& problem, const Microkernels& isa, const Target& target);

/// Not for float64.
std::unique_ptr<const SlopeKernel> plan_slope(const Slope& slope, const Microkernels& isa);

/// All but the reference.
std::vector<WeightGradientAlgorithm> algorithms_on(const Microkernels& isa);

}  // namespace tilefold::cpu::gradient
