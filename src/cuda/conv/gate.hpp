// The host's side of fingerprint.cuh.
#pragma once

#include <initializer_list>

#include "cuda/device/arguments.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {

/// `PackArgs::fingerprint` has a gate for `pack`, and for each kernel that may run before or after it.
enum class GatedStep { pack, tap_sums, columns, bias };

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
