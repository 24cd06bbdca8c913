// The part of a quantised layer's validation that needs the values of its tensors, on either device.
#pragma once

#include "core/problem.hpp"

namespace tilefold {

/// Throws if a channel's int32 bias or zero point lets its sum pass int32. On CUDA it waits to read those that could.
/// A stream that is being captured cannot be waited for: there the worst zero points count, and the bias does not.
void check_sums(const Quantized& quant, const ConvTensors& tensors, const Context& context);

}  // namespace tilefold
