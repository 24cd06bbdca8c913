// A graph as a list of steps over buffers: calls of convolution kernels, and passes between them.
#pragma once

#include "graph/step.hpp"

namespace tilefold::graph {

struct Schedule {
  int inputs = 0;
  /// Output i is the whole of buffer `inputs + i`.
  std::vector<Place> outputs;
  /// Of the inputs (as 0), the outputs, and then the buffers that the steps keep to themselves.
  std::vector<int64_t> buffer_bytes;
  std::vector<Step> steps;
};

/// Needs no device.
Schedule make_schedule(Graph graph, std::span<const Output> outputs);

}  // namespace tilefold::graph
