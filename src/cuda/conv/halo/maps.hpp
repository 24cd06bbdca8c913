// The maps by which halo.cu copies boxes of its input, and blocks of weights that were never packed.
#pragma once

#include "cuda/conv/halo/hopper.hpp"
#include "cuda/conv/halo/plan.hpp"

namespace tilefold::cuda {

/// Of a blocked x, in blocks.
inline int64_t blocks_between_images(const Problem& problem) { return problem.x.batch_stride / problem.x.block_stride; }

/// `tensors` has the extents of x, or of the slab that has been copied.
MapShape input_map(const Problem& problem, const HaloPlan& plan, const Tensors& tensors);

/// Whether the program can take its weights as they are given. That does not depend on how they lie, so that a kernel
/// which was compiled ahead of time serves any.
bool may_read_given_weights(const Problem& problem, const HaloPlan& plan);

/// TMA can copy a block from weights that have their input channels innermost, in the order of `permuted` in
/// columns.cuh.
struct GivenWeights {
  MapShape map;
  int tap_stride;
};
std::optional<GivenWeights> given_weights(const Problem& problem, const HaloPlan& plan);

}  // namespace tilefold::cuda
