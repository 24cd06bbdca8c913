// One step of a schedule: a call of a convolution kernel, a pass, or a sweep over tiles.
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
/// For planning: the tensor at an address with the least alignment that it can have.
TensorView stand_in(const Place& place, Device device);

/// Pointwise work on each of a convolution's results, beyond what its options can say. See merging/tail.hpp.
struct Tail {
  std::vector<Value> values;  ///< a load is of the vector `source` or, if that is kNone, the convolution's result
  int result;
  std::vector<Place> vectors;   ///< of y's shape, with one value for each channel or one for all
  std::optional<Place> beside;  ///< takes the result and has y's strides; without it, the result is y
};

struct ConvStep {
  Operator op;
  ConvOptions options;
  Place x, w, y;
  std::optional<Place> bias, scale, residual;
  std::shared_ptr<const Levels> levels{};
  Weights weights = Weights::changing;
  std::optional<Tail> tail{};
  bool x_in_fp8 = false;
};

struct TileKind;

/// How the tiles of a sweep run.
enum class Tiles {
  share_packed,  ///< one after the other, and the first of each kind packs the weights for all
  pack_each,     ///< the same in less memory
  side_by_side,  ///< each on one thread of a CPU, with that thread's own packed weights
};

/// A loop over tiles, each of which runs steps of its own on windows of these buffers. See tiling/sweep.hpp.
struct Sweep {
  std::vector<int> buffers{};
  std::shared_ptr<const std::vector<TileKind>> kinds{};
  int64_t tiles = 0;
  Tiles how;
};

using Step = std::variant<ConvStep, Pass, Sweep>;

/// What a block does besides its convolution, or what a pass does, as a few words with commas between them.
std::string describe(const Step& step);

/// Those that the step reads or writes.
std::vector<int> buffers_of(const Step& step);

/// Buffer i becomes `numbers[i]`. Not for a sweep.
void renumber(Step& step, std::span<const int> numbers);

}  // namespace tilefold::graph
