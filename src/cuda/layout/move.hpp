// Runs a Move on a GPU: the host's side of move.cu.
#pragma once

#include "cuda/runtime/program.hpp"
#include "layout/move.hpp"

namespace tilefold::cuda {

/// Addresses count only for their alignment. No extent is compiled in.
Program move_program(const layout::Move& move, const void* from, const void* to, const Target& target);

void move_on_device(const layout::Move& move, const void* from, void* to, int device, const Context& context);

}  // namespace tilefold::cuda
