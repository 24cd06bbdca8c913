// Prefetching from within the loop of a product.
#pragma once

#include "cpu/microkernels/vector.hpp"

namespace tilefold::cpu::kernels {

/// Deals a Lookahead out evenly to the register blocks of one call. Each step of a block asks for at most one line,
/// which keeps the requests below what the memory system can have in flight.
template <class Isa>
class Prefetcher {
 public:
  Prefetcher(const Lookahead& ahead, int64_t blocks)
      : weights_(ahead.weights), lines_(ahead.lines), lines_left_(ahead.line_count) {
    if (ahead.weight_bytes > 0) weights_per_block_ = (ahead.weight_bytes / kLineBytes + blocks - 1) / blocks;
    if (lines_left_ > 0) lines_per_block_ = (lines_left_ + blocks - 1) / blocks;
  }

  /// Calls `step(steps[k])` for k in [0, depth).
  template <class Step>
  TILEFOLD_INLINE void run(const int64_t* steps, int64_t depth, Step step) {
    const int64_t listed = Isa::least(Isa::least(lines_per_block_, lines_left_), depth);
    const int64_t streamed = Isa::least(weights_per_block_, depth - listed);
    const char* const* line = lines_;
    const char* weights = weights_;
    lines_ += listed;
    lines_left_ -= listed;
    weights_ += streamed * kLineBytes;
    const int64_t* const end = steps + depth;
    for (const int64_t* stop = steps + listed; steps != stop; ++steps, ++line) {
      __builtin_prefetch(*line, 0, 2);
      step(*steps);
    }
    for (const int64_t* stop = steps + streamed; steps != stop; ++steps, weights += kLineBytes) {
      __builtin_prefetch(weights, 0, 2);
      step(*steps);
    }
    for (; steps != end; ++steps) step(*steps);
  }

 private:
  const char* weights_;
  const char* const* lines_;
  int64_t lines_left_, weights_per_block_ = 0, lines_per_block_ = 0;
};

}  // namespace tilefold::cpu::kernels
