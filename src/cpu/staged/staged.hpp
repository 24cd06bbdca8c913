// The planner of the staged algorithm.
#pragma once

#include "cpu/microkernels/contract.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cpu {

Offer plan_staged(const Problem& problem, const Microkernels& isa, const Target& target);

}  // namespace tilefold::cpu
