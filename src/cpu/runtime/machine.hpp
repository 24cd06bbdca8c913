// Which microkernels this processor runs.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/microkernels/contract.hpp"

namespace tilefold::cpu {

/// The instruction sets that it runs, best first. The last is the portable one.
std::vector<const Microkernels*> supported_isas();

/// The best of them that is no better than `cap`, which is TILEFOLD_ISA's value. An empty one caps nothing.
const Microkernels& capped_isa(std::string_view cap);

/// The products of every number format that it runs and that go with `cap` or a lesser set, best first.
std::vector<const ProductKernels*> supported_products(const Microkernels& cap);

/// Whether the system lets this process run these. The first question about AMX asks it for the tile state, which makes
/// every signal's frame larger, so only a layer that could use them asks.
bool is_granted(const ProductKernels& products);
constexpr const char* kNotGranted = "needs AMX's tile state, which the system refused";

}  // namespace tilefold::cpu
