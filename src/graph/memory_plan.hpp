// When a schedule takes and gives back its memory.
//
// Memory comes from the caller's allocator in blocks, each taken just before its first use and given back after its
// last, so that a run's peak is that of its busiest step. A block serves one buffer after another wherever keeping it
// in between does not raise that peak, which spares most calls of the allocator and most page faults.
#pragma once

#include "graph/schedule.hpp"

namespace tilefold::graph {

struct MemoryPlan {
  struct Turn {
    std::vector<int> taken, returned;  ///< blocks, before and after the step; inputs are returned too
    int scratch = kNone;               ///< the block that holds the step's scratch memory
  };
  /// The first blocks are the inputs and the outputs, as the buffers are.
  std::vector<int64_t> block_bytes;
  std::vector<int> block_of_buffer;
  std::vector<Turn> turns;
  int64_t peak_bytes = 0;  ///< with the outputs, and without the inputs
};

/// `scratch_bytes` has an entry for each step.
MemoryPlan plan_memory(const Schedule& schedule, std::span<const int64_t> scratch_bytes);

}  // namespace tilefold::graph
