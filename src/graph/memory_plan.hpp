// When a schedule takes and gives back its memory.
//
// A GPU's allocator keeps what it is given back. So there memory comes in blocks, each taken just before its first use
// and given back after its last, and a run's peak is that of its busiest step. A block serves one buffer after another
// wherever keeping it in between does not raise that peak, which spares most calls of the allocator.
//
// On the CPU a fresh page costs more than filling it does. So there all but the inputs and outputs lie in one arena,
// unless there is a limit to keep. What a tile keeps to itself does on either device.
#pragma once

#include "graph/schedule.hpp"

namespace tilefold::graph {

struct MemoryPlan {
  static constexpr int kArena = -1;
  struct Spot {
    int block = kArena;
    int64_t offset = 0;
  };
  struct Turn {
    std::vector<int> taken, returned;  ///< blocks, before and after the step; inputs are returned too
    Spot scratch;
  };
  /// The first blocks are the inputs and the outputs, as the buffers are.
  std::vector<int64_t> block_bytes;
  std::vector<Spot> buffers;
  std::vector<Turn> turns;
  int64_t arena_bytes = 0;
  int64_t peak_bytes = 0;  ///< with the outputs, and less the inputs that have come free
};

enum class Pool { blocks, arena };

/// `scratch_bytes` has an entry for each step. `released`, unless it is empty, has for each input the bytes that come
/// free when it is given back.
MemoryPlan plan_memory(const Schedule& schedule, std::span<const int64_t> scratch_bytes, Pool pool,
                       std::span<const int64_t> released = {});

}  // namespace tilefold::graph
