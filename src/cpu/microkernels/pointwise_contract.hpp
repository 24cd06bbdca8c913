// The vector primitives that a graph's passes are interpreted with. They work on tiles of float32, [row][lane] with no
// gaps, behind which there is room for one more vector.
#pragma once

#include "graph/function.hpp"

namespace tilefold::cpu {

/// An argument of `apply`: a tile, or one vector that serves all of it.
struct TileOperand {
  const float* data;
  bool uniform;
};

/// Rows of a tensor: lane l of row r is the element `starts[r] + l * lane_stride` from `base`.
struct RowAccess {
  DType dtype;
  void* base;
  const int64_t* starts;
  const int64_t* guards;  ///< null, or 0 for each row that a load must give as zeros, and not touch
  int64_t rows, lanes, lane_stride;
};

struct PointwiseKernels {
  void (*load)(const RowAccess& from, float* tile);
  void (*store)(const RowAccess& to, const float* tile);
  /// `dtype` is what `Function::round` rounds to. `to` may be an argument.
  void (*apply)(const graph::Pointwise& pointwise, DType dtype, const TileOperand* args, float* to, int64_t count);
  void (*row_means)(const float* tile, int64_t rows, int64_t lanes, float* means);
  /// Fills each row with its entry of `values`, which lie `step` apart.
  void (*spread)(const float* values, int64_t step, int64_t rows, int64_t lanes, float* tile);
  /// Adds each element's distance from `shifts` to `sums`, and its square to `squares`.
  void (*add_deviations)(const float* tile, const float* shifts, float* sums, float* squares, int64_t count);
};

}  // namespace tilefold::cpu
