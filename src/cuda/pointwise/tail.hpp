// Writes a convolution's tail as the macros of tail.cuh.
#pragma once

#include "graph/step.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cuda {

struct TailSource {
  std::string macros;
  /// The first is the distance in bytes from y to the second output, and the vectors' addresses follow. Those are left
  /// to each run.
  TailSlots slots;
};

/// For results of this type. Nothing if it is so long that a pass of its own is better.
std::optional<TailSource> write_tail(const graph::Tail& tail, DType dtype);

}  // namespace tilefold::cuda
