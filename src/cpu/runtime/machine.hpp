// What the CPU back end asks of the processor and the operating system.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "cpu/microkernels/contract.hpp"

namespace tilefold::cpu {

/// The instruction sets that this processor runs, best first. The last is the portable one.
std::vector<const Microkernels*> supported_isas();

/// The best of them that is no better than `cap`, which is TILEFOLD_ISA's value. An empty one caps nothing.
const Microkernels& capped_isa(std::string_view cap);

/// The second-level cache of one core.
int64_t l2_cache_bytes();

}  // namespace tilefold::cpu
