// Winograd's algorithm for the weight gradient, in plain numbers: how each axis is covered, and at what cost.
//
// dw[j] = sum over o of x[o + j] * y[o] is a convolution of x with y as its filter. So F(taps, pixels) gives `taps`
// weights from `pixels` of y with taps + pixels - 1 products, which are summed over all cells of y before the one
// transform back. A stride deals the taps into pieces, and a dilation spreads out the pixels of a cell.
#pragma once

#include <optional>

#include "cpu/gradient/reduction.hpp"

namespace tilefold::cpu::gradient {

struct Cover {
  Cover() = default;
  /// With 1 pixel nothing is transformed, and each tap is a piece.
  Cover(const Axis& axis, int pixels);

  [[nodiscard]] int64_t first_tap(int64_t piece) const {
    return piece % remainders + piece / remainders * taps * tap_step;
  }
  /// Cells that follow each other within one of the `gap` combs are neighbours in y.
  [[nodiscard]] int64_t first_pixel(int64_t cell) const { return cell % comb_cells * pixels * gap + cell / comb_cells; }

  int pixels = 1, taps = 1, points = 1;
  int64_t gap = 1;       ///< between the pixels of a cell
  int64_t tap_step = 1;  ///< between the taps of a piece, the last of which may lie past the kernel
  int64_t remainders = 1, pieces = 1;
  int64_t comb_cells = 1, cells = 1;
};

struct Covering {
  static constexpr int64_t kMostStripPixels = 128;

  std::array<Cover, kAxes> axes;
  int64_t inputs = 0, outputs = 0;  ///< of a block
  int64_t depth = 0;                ///< cells in a tile
  Work work;
  double expected_error = 0;

  [[nodiscard]] int64_t points() const { return int64_t{axes[0].points} * axes[1].points * axes[2].points; }
  [[nodiscard]] int64_t pieces() const { return axes[0].pieces * axes[1].pieces * axes[2].pieces; }
  [[nodiscard]] Index3 piece_counts() const { return {axes[0].pieces, axes[1].pieces, axes[2].pieces}; }
  /// Those of the piece that lie within the kernel.
  [[nodiscard]] Index3 taps_of(const Problem& problem, const Index3& piece) const;
  [[nodiscard]] int64_t cells() const { return axes[0].cells * axes[1].cells * axes[2].cells; }
  /// Neighbouring cells along x that are loaded and transformed together, so that they stay in the first-level cache.
  [[nodiscard]] int64_t strip_cells() const;
};

/// The cheapest that keeps to the error bound and the scratch memory, if any does.
std::optional<Covering> best_covering(const Problem& problem, const Microkernels& isa, size_t workspace_limit);

}  // namespace tilefold::cpu::gradient
