// Writes a pass as the macros of pass.cu. Extents, strides and constants go into slots, and not into the text.
#pragma once

#include "cuda/runtime/program.hpp"
#include "graph/pass.hpp"

namespace tilefold::cuda {

/// The slots that a kernel's 4 KiB of arguments have room for. Further numbers are written into the text.
constexpr int kMostPassSlots = 448;

struct PassSlots {
  std::vector<int64_t> values;
  /// The slot and the buffer of each address, which is known only when the pass runs.
  std::vector<std::pair<int, int>> addresses;
};

/// A thread has `vector` neighbouring lanes at a time.
PassSlots write_pass(const graph::Pass& pass, int64_t vector, Program& program);

/// The elements of a vector that one instruction moves.
int64_t piece_of(const graph::Pass& pass, const graph::Access& access, int64_t vector);

}  // namespace tilefold::cuda
