// Moves between plain and blocked tensors, on either device.
#pragma once

#include "layout/move.hpp"

namespace tilefold {

void run_moves(const layout::Moves& moves, const void* from, void* to, Device device, const Context& context);

}  // namespace tilefold
