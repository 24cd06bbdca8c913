// The host's side of fingerprint.cuh.
#pragma once

#include <initializer_list>

#include "cuda/device/arguments.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {

/// `PackArgs::fingerprint` has room for two gates: that of `pack`, and that of one kernel before or after it.
enum class GatedStep { pack, other };

/// The step's records within `fingerprint`, or null if that is.
u32* records_of(void* fingerprint, GatedStep step);

struct SampledAxis {
  int64_t extent, stride;
};

/// A tensor of at most six axes, in any order, with strides in elements. `data` may be null.
Sampled sampled(const void* data, DType dtype, std::initializer_list<SampledAxis> axes);

Gate gate_of(const Problem& problem, const PackArgs& args);

/// For a kernel whose threads stride over work for this many.
Grid gated_grid(const Gate& gate, int64_t threads);

}  // namespace tilefold::cuda
