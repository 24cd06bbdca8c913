// How Winograd tiles are grouped into tasks, what a task keeps in scratch memory, and what it costs.
//
// Tiles are numbered image by image and row by row, and a task takes any run of them, so work splits evenly whatever
// the extents. Along x, up to kMostInterleaved dilated tiles form a bundle, which is moved as contiguous pixels.
#pragma once

#include <memory>

#include "cpu/conv/winograd/scheme.hpp"
#include "cpu/runtime/cost.hpp"

namespace tilefold::cpu::winograd {

/// Neighbouring bundles of one row.
struct Strip {
  int64_t image;
  Index3 position;  ///< of the first tile's first output
  int64_t bundles;
  int64_t interleaved;  ///< the tiles of each bundle that exist
  int64_t first_tile;   ///< within the task
};

class Tiling {
 public:
  /// `grid.cycles` is kDoesNotFit if the scheme is too large or too inexact for this problem. If its arithmetic alone
  /// takes `cycles_to_beat`, the grid has that figure and no parts.
  Tiling(const Problem& problem, const ProductKernels& dot, std::shared_ptr<const Lowering> lowering,
         const Scheme& scheme, Pieces blocks, bool late, double cycles_to_beat);

  /// Only the axes kColumns, which counts (group, unit, block), and kX, which counts bundles, are used.
  /// With `shared`, the threads first transform all inputs together.
  [[nodiscard]] Grid search(int workers, bool shared = false) const;
  /// How many different transformed inputs the units of all groups read.
  [[nodiscard]] int64_t stagings() const;

  /// Whether two units read the same transformed input.
  [[nodiscard]] bool same_input(const Unit& a, const Unit& b) const;
  /// The staged pixels of a strip's row.
  [[nodiscard]] int64_t row_pixels(int64_t bundles) const { return (bundles - 1) * bundle_step + reach * interleaved; }

  /// The lines of outputs that a strip has.
  [[nodiscard]] int64_t output_rows() const { return int64_t{scheme.axes[0].outputs} * scheme.axes[1].outputs; }

  template <class Visit>
  void for_each_strip(int64_t first, int64_t count, Visit visit) const {
    for (int64_t done = 0; done < count;) {
      const Strip strip = strip_at(first + done, count - done, done);
      visit(strip);
      done += strip.bundles;
    }
  }

  std::shared_ptr<const Lowering> lowering;
  Scheme scheme;
  Pieces blocks;
  Pieces chunks;  ///< of input channels, staged and transformed together
  bool late;      ///< whether each task transforms the weights for itself: see late.cpp
  Grid grid;
  double packed_floats = 0;   ///< about, and as if the layer kept its untransformed weights
  int64_t late_floats = 0;    ///< of scratch memory for transforming late weights
  int64_t depth = 0;          ///< terms in a block of a sum
  int64_t interleaved = 1;    ///< tiles in a bundle
  int64_t strip_bundles = 1;  ///< the most in a strip
  int64_t bundle_step = 0;    ///< staged pixels between bundles
  int64_t reach = 0;          ///< staged pixels that one tile spans, without those interleaved
  int64_t piece_pitch = 0;    ///< floats of one piece's transformed input channels
  /// The largest over all units, per tile: transformed inputs, and sums.
  int64_t input_floats = 0, sum_floats = 0;
  int64_t most_points = 0;  ///< of a unit's products together
  int64_t staged_rows = 0;
  /// Whether the transforms can read x, and write y, themselves.
  bool reads_plainly = false, writes_plainly = false;
  /// If they read a blocked x, a block at a time: the microkernels whose vectors fit its blocks.
  const ProductKernels* block_reader = nullptr;

 private:
  // What the mean unit takes. Rows are per strip, the others per tile.
  struct Load {
    double staged_rows = 0, transformed_rows = 0, input_points = 0;
    double panels = 0, vectors = 0, terms = 0, output_vectors = 0;
    double tap_vectors = 0;  // of untransformed weights
    double stagings = 0;     // 1 if every unit has an input of its own
  };

  void measure();
  [[nodiscard]] Strip strip_at(int64_t bundle, int64_t left, int64_t done) const;
  [[nodiscard]] double task_cycles(const Index5& size, bool shared) const;

  const Problem* problem_;
  const ProductKernels* dot_;
  Index3 remainders_{};  // by the gap that have any position; along x, in bundles
  Load load_;
  bool fits_ = true;
  double bundle_input_cycles_ = 0, bundle_output_cycles_ = 0;
};

}  // namespace tilefold::cpu::winograd
