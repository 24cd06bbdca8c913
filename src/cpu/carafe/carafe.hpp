// CARAFE on the CPU.
#pragma once

#include "cpu/microkernels/contract.hpp"
#include "plan/carafe.hpp"

namespace tilefold::cpu {

/// All three passes, over the planner's blocks.
CarafeAlgorithm carafe_algorithm(const Microkernels& isa);

}  // namespace tilefold::cpu
