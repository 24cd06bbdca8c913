// The plans whose CUDA kernels graphs have compiled, so that a graph of another size seldom waits for the compiler.
//
// Several tilings of a layer are about as fast, and a small change of extents often changes the winner. Those that add
// in the same order give the same bits, so no result depends on what ran before.
#pragma once

#include <string>
#include <vector>

#include "tilefold/plan.hpp"

namespace tilefold {

/// `layer` names all that is the same at any size.
struct SizedLayer {
  std::string layer;
  int64_t elements;
};

/// Those of the layer at sizes of the same order.
std::vector<Plan> known_plans(const SizedLayer& wanted);

void remember_plan(const SizedLayer& sized, const Plan& plan);

}  // namespace tilefold
