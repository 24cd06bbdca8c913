// What the three stages of a Winograd task share: where things lie in scratch memory, and the task's own state.
//
// A task transforms the input of its tiles once, into [point][tile][piece][channel]. Then, for each block of output
// channels, it runs a matrix product per point into [point][tile][column] and transforms that back, row by row, on its
// way to y. Transforms along z and y work in place on whole rows; only those along x see single tiles.
#pragma once

#include "cpu/conv/winograd/arithmetic.hpp"
#include "cpu/conv/winograd/tiling.hpp"
#include "cpu/conv/winograd/weights.hpp"

namespace tilefold::cpu::winograd {

/// What the products of one PointProducts look up.
struct Tables {
  int64_t tile_pitch, plane;  ///< floats of transformed input, per tile and per point
  std::vector<int64_t> rows, steps;
  std::vector<int64_t> first_step;  ///< of each point
};

/// The same for every task of a kernel.
struct Arrangement {
  /// For tasks of up to `tiles` tiles.
  Arrangement(const Arithmetic& arithmetic, Tiling tiling, int64_t tiles);

  const Arithmetic& arithmetic;
  const Problem& problem;
  const Microkernels& isa;
  Tiling tiling;
  const Lowering& lowering;
  WeightLayout layout;
  std::vector<Tables> tables;  ///< of each product
  int64_t row_floats;          ///< of a staged row
  ScratchLayout scratch;
  ScratchLayout::Part<const char*> lines;
  ScratchLayout::Part<float> staged, inputs, sums;
};

struct Column {
  int64_t group, unit, block;
};

struct Work {
  const RunArgs& args;
  TensorIo io;
  char* scratch;
  LineQueue queue;
  int64_t first_bundle, bundles;
};

/// Applies a transform in place to `sets` of runs, the runs of a set `point_step` apart.
inline void in_place(Transform transform, int points, float* data, int64_t point_step, TransformArgs::Loop sets,
                     int64_t floats) {
  TransformArgs args{{}, {}, {1, 0, 0}, sets, floats};
  for (int p = 0; p < points; ++p) args.from[p] = args.to[p] = data + p * point_step;
  transform(args);
}

/// From x to the transformed inputs of the column's unit.
void transform_inputs(const Arrangement& arrangement, Work& work, const Column& column);
/// Lists the lines of x that another task will start with.
void expect_inputs(const Arrangement& arrangement, Work& work, const Column& column, const Box& task);

/// From sums that are transformed along z and y already to y. `bias` is the start of the column's packed weights.
void transform_outputs(const Arrangement& arrangement, Work& work, const Column& column, const float* bias);
void expect_outputs(const Arrangement& arrangement, Work& work, const Column& column);

/// The kernel that follows a tiling, which must have been made for this very arithmetic's problem.
Offer make_kernel(std::unique_ptr<const Arithmetic> arithmetic, Tiling tiling, const Target& target);

}  // namespace tilefold::cpu::winograd
