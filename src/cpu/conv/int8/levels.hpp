// Rounds floats to the 256 levels of a quantised layer's input, in one pass.
#pragma once

#include <cstdint>

#include "tilefold/context.hpp"

namespace tilefold::cpu::int8 {

/// to = clamp(from * factor + offset, 0, 255), truncated. A NaN gives 0. Returns whether there was one.
bool to_levels(const float* from, int64_t count, float factor, float offset, uint8_t* to, Executor& executor);

}  // namespace tilefold::cpu::int8
