// The part of a quantised layer's validation that needs the values of its tensors, on either device.
#pragma once

#include "core/problem.hpp"

namespace tilefold {

/// Throws if a channel's zero point, or on the CPU its int32 bias, lets its sum pass int32. CUDA's kernels add the bias
/// in more bits. There it waits only for the zero points of a sum so long that some could wrap it; a stream that is
/// being captured cannot be waited for, so the worst ones count.
void check_sums(const Quantized& quant, const ConvTensors& tensors, const Context& context);

}  // namespace tilefold
