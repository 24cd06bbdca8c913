// What the three stages of a Winograd task share: where things lie in scratch memory, and the task's own state.
//
// A task transforms the input of its tiles once, into [point][tile][piece][channel]. Then, for each block of output
// channels, it runs a matrix product per point into [point][tile][column] and transforms that back, row by row, on its
// way to y. Transforms along z and y work in place on whole rows; only those along x see single tiles.
//
// Where many threads have the same tiles and other channels, they first transform those inputs together, and share
// them.
//
// A Guard watches the first stage. The bundles that it marks as plain are left out of the other two, and then take a
// turn of their own through all three with no transform.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/conv/winograd/arithmetic.hpp"
#include "cpu/conv/winograd/tiling.hpp"
#include "cpu/conv/winograd/weights.hpp"

namespace tilefold::cpu::winograd {

/// The rows and the terms of one plain product: enough to repay reading the weights, few enough to stay in the cache.
constexpr int64_t kPlainRows = 192, kPlainDepth = 512;

/// The magnitudes whose squares can be summed in float.
constexpr float kLeastSquarable = 1e-15F, kMostSquarable = 1e15F;

struct Positions {
  int64_t first, end;
  [[nodiscard]] bool has(int64_t position) const { return position >= first && position < end; }
};

/// On which tiles a layer's filters can be trusted to the transforms: see limits.cpp.
struct Limits {
  float ratio;         ///< of a tile's largest magnitude to that of any of its windows
  float sparse_ratio;  ///< replaces it for a tile that keeps `norm_ratio`; below 1 if no tile is safe
  float norm_ratio;    ///< of the largest Euclidean norm of a pixel's channels, to the same
  float largest;       ///< magnitude at which no transform overflows

  /// Whether pixels' norms may save enough tiles to repay measuring them.
  [[nodiscard]] bool wants_norms() const {
    constexpr float kAmpleRatio = 8;
    return ratio < kAmpleRatio && ratio < sparse_ratio;
  }
  [[nodiscard]] bool allow(Peak tile, Peak window) const {
    const auto peak = std::bit_cast<float>(tile);
    return peak <= largest && peak <= ratio * std::bit_cast<float>(window);
  }
  [[nodiscard]] bool allow_sparse(Peak tile, Peak squared_norm, Peak window) const {
    const auto peak = std::bit_cast<float>(tile), quiet = std::bit_cast<float>(window);
    return peak <= largest && peak <= sparse_ratio * quiet && quiet >= kLeastSquarable &&
           std::sqrt(std::bit_cast<float>(squared_norm)) <= norm_ratio * quiet;
  }
};

/// What the products of one PointProducts look up.
struct Tables {
  int64_t tile_pitch, plane;  ///< floats of transformed input, per tile and per point
  std::vector<int64_t> steps;
  std::vector<int64_t> first_step;      ///< of each point
  std::vector<int64_t> taps;            ///< where each tap of a plain tile's first output finds its input
  std::vector<float> tap_gains;         ///< [tap][corner]: see Cover::worst_gain
  std::vector<int64_t> x_taps;          ///< the staged pixel of each tap along x
  std::array<Positions, kAxes> wanted;  ///< those that may have an output in y
};

/// The same for every task of a kernel.
struct Arrangement {
  /// For tasks of up to `tiles` tiles.
  Arrangement(const Arithmetic& arithmetic, Tiling tiling, int64_t tiles);

  const Arithmetic& arithmetic;
  const Problem& problem;
  const Microkernels& isa;
  const ProductKernels& dot;
  Tiling tiling;
  const Lowering& lowering;
  WeightLayout layout;
  std::vector<Tables> tables;  ///< of each product
  int64_t row_floats;          ///< of a staged row
  ScratchLayout scratch;
  ScratchLayout::Part<const char*> lines, plane_lines;
  ScratchLayout::Part<float> staged, inputs, sums, plain_sums, late_weights;
  ScratchLayout::Part<int64_t> rows, plain_rows;
  ScratchLayout::Part<Peak> peaks;
  ScratchLayout::Part<bool> plain;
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
  Limits limits;
  float* inputs;           ///< the transformed ones
  bool* plain;             ///< for each bundle
  int64_t first_tile = 0;  ///< among `inputs`, where a task transforms a part of them
  int64_t plain_bundles = 0;
  bool plain_turn = false;  ///< which bundles the stages work on
  int64_t tiles = 0;        ///< of those

  void take_turn(bool of_plain, int64_t interleaved) {
    plain_turn = of_plain;
    tiles = (of_plain ? plain_bundles : bundles - plain_bundles) * interleaved;
  }
};

/// Calls `visit(run, first sum)` for each run of the bundles whose turn it is. Their tiles' sums follow each other.
template <class Visit>
void for_each_run(const Tiling& tiling, const Work& work, Visit visit) {
  const Scheme::Axis& along_x = tiling.scheme.axes[2];
  int64_t done = 0;
  tiling.for_each_strip(work.first_bundle, work.bundles, [&](const Strip& strip) {
    if (work.plain_bundles == 0) return visit(strip, strip.first_tile);
    const bool *start = work.plain + strip.first_tile / tiling.interleaved, *end = start + strip.bundles;
    for (const bool* first = start; (first = std::find(first, end, work.plain_turn)) != end;) {
      Strip run = strip;
      run.bundles = std::find(first, end, !work.plain_turn) - first;
      run.position[2] += (first - start) * along_x.outputs * along_x.gap;
      run.first_tile += (first - start) * tiling.interleaved;
      visit(run, done);
      done += run.bundles * tiling.interleaved;
      first += run.bundles;
    }
  });
}

/// Applies a transform in place to `sets` of runs, the runs of a set `point_step` apart.
inline void in_place(Transform transform, int points, float* data, int64_t point_step, TransformArgs::Loop sets,
                     int64_t floats) {
  TransformArgs args{{}, {}, {1, 0, 0}, sets, floats};
  for (int p = 0; p < points; ++p) args.from[p] = args.to[p] = data + p * point_step;
  transform(args);
}

/// Those that suit every filter, from the packed untransformed weights. Overwrites the places of the bias there.
Limits find_limits(const Arrangement& arrangement, const PackArgs& args);

/// From x to the transformed inputs of the column's unit. Decides which bundles are plain.
void transform_inputs(const Arrangement& arrangement, Work& work, const Column& column);
/// Lists the lines of x that another task will start with.
void expect_inputs(const Arrangement& arrangement, Work& work, const Column& column, const Box& task);

/// One product's sums for the plain bundles, from its untransformed weights.
void multiply_plainly(const Arrangement& arrangement, Work& work, int64_t product, const float* inputs,
                      const float* weights, int64_t columns, float* sums);

/// One product's sums at every point, from its untransformed weights. `call` has the rows, and the first point's inputs
/// and sums.
void multiply_late(const Arrangement& arrangement, Work& work, int64_t product, const ProductArgs& call,
                   const float* weights, int64_t columns);

/// From sums that are transformed along z and y already to y. `bias` is the start of the column's packed weights.
void transform_outputs(const Arrangement& arrangement, Work& work, const Column& column, const float* bias);
void expect_outputs(const Arrangement& arrangement, Work& work, const Column& column);

/// The kernel that follows a tiling, which must have been made for this very arithmetic's problem.
Offer make_kernel(std::unique_ptr<const Arithmetic> arithmetic, Tiling tiling, const Target& target);

}  // namespace tilefold::cpu::winograd
