// Trades a layer's speed for smaller packed weights, which no tile of its tensors can shrink.
#pragma once

#include "tilefold/plan.hpp"

namespace tilefold {

/// `plan` if it packs into `most_bytes`, and else the fastest that does. Where none does, the fastest of those that
/// pack into about the least.
Plan with_packed_within(size_t most_bytes, Plan plan, Operator op, const ConvTensors& tensors, ConvOptions options,
                        const Context& context);

}  // namespace tilefold
