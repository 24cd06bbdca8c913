// The tiles of a sweep. Those that differ only in where they lie share one schedule.
#pragma once

#include "graph/schedule.hpp"

namespace tilefold::graph {

struct TileKind {
  /// Its inputs and outputs are windows of whole tensors, with the strides of those.
  Schedule schedule;
  /// For each of its inputs and then each of its outputs, the buffer of the sweep's schedule that it lies in.
  std::vector<int> buffers;
  /// For each tile, where each of those windows begins, in bytes.
  std::vector<std::vector<int64_t>> offsets;
};

}  // namespace tilefold::graph
