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
/// On the first of these products that the system grants.
WeightGradientOffer plan_bfloat16(const Problem& problem, const Microkernels& isa, const Target& target,
                                  const std::vector<const ProductKernels*>& products);

/// Not for float64.
std::unique_ptr<const SlopeKernel> plan_slope(const Slope& slope, const Microkernels& isa);

/// All but the reference.
std::vector<WeightGradientAlgorithm> algorithms_on(const Microkernels& isa);
/// Beyond those, for products of bfloat16.
WeightGradientAlgorithm bfloat16_algorithm(const Microkernels& isa, std::vector<const ProductKernels*> products);

}  // namespace tilefold::cpu::gradient
