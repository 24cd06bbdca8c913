// Moves between layouts on either device, and blocked tensors in a convolution.
#pragma once

#include "core/problem.hpp"
#include "layout/move.hpp"

namespace tilefold {

void run_moves(const layout::Moves& moves, const void* from, void* to, Device device, const Context& context);

/// On a GPU, for addresses that are aligned as these are.
void compile_move(const layout::Move& move, const void* from, const void* to, Device device);

/// What a Plan does around its kernel where tensors are blocked, the same for every algorithm and device. Blocked
/// weights are unblocked into the end of the packed buffer, and packed from there. y's padding is zeroed after a run.
class BlockedSteps {
 public:
  /// `info` is the kernel's own.
  BlockedSteps(const Problem& problem, const ConvTensors& tensors, const ConvOptions& options, AlgorithmInfo info);

  /// With room for the unblocked weights.
  [[nodiscard]] const AlgorithmInfo& info() const { return info_; }
  void compile() const;
  /// Gives the weights to pack. `packed` is aligned as kernels need it.
  const void* unblock(const void* w, void* packed, const Context& context) const;
  void clear_padding(void* y, const Context& context) const;

 private:
  AlgorithmInfo info_;
  Device device_;
  layout::Moves unblocking_, clearing_;
  size_t unblocked_offset_ = 0;
  const void *planned_w_, *planned_y_;  // for their alignment
};

}  // namespace tilefold
