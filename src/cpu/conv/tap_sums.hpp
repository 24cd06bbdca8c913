// Sums the taps of an upsampling layer's weights on the host.
#pragma once

#include "core/upsampling.hpp"

namespace tilefold::cpu {

void sum_taps(const TapSums& sums, const void* w, void* summed, Executor& executor);

}  // namespace tilefold::cpu
