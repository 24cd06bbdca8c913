// The planners of the CPU's algorithms, one per source file.
#pragma once

#include <vector>

#include "cpu/microkernels.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cpu {

Offer plan_direct(const Problem& problem, const Microkernels& isa, const Target& target);
Offer plan_pointwise(const Problem& problem, const Microkernels& isa, const Target& target);
Offer plan_planar(const Problem& problem, const Microkernels& isa, const Target& target);
Offer plan_depthwise(const Problem& problem, const Microkernels& isa, const Target& target);
/// With tiles of `outputs` positions along x.
Offer plan_winograd(const Problem& problem, const Microkernels& isa, const Target& target, int outputs);

/// The built-in algorithms on one instruction set, most specialised first, without the reference.
std::vector<Algorithm> algorithms_on(const Microkernels& isa);

}  // namespace tilefold::cpu
