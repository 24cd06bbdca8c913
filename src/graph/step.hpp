// One step of a schedule: a call of a convolution kernel, or a pass.
#pragma once

#include <string>

#include "graph/pass.hpp"

namespace tilefold::graph {

/// A tensor within a buffer.
struct Place {
  int buffer;
  DType dtype;
  Dims shape, strides;
  int64_t offset = 0;  ///< in elements
  int alignment = 16;  ///< of the buffer, in bytes
};

void* address_of(const Place& place, uintptr_t buffer);
/// For planning: the tensor as it would be if its buffer began at the address `Place::alignment`.
TensorView stand_in(const Place& place, Device device);

struct ConvStep {
  Operator op;
  ConvOptions options;
  Place x, w, y;
  std::optional<Place> bias, scale, residual;
};

using Step = std::variant<ConvStep, Pass>;

/// What a block does besides its convolution, or what a pass does, as a few words with commas between them.
std::string describe(const Step& step);

/// Those that the step reads or writes.
std::vector<int> buffers_of(const Step& step);

}  // namespace tilefold::graph
